"""The public names as plain data, and what counts as a break between two such descriptions."""

import inspect
import io
from contextlib import redirect_stdout

import keras
import numpy as np
import pandas as pd

import keras_bigdata as kbd

_PROTOCOLS = {
    f"__{name}__" for name in ("array", "call", "copy", "enter", "exit", "getitem", "iter", "len", "next")
}


def _is_ours(kind):
    return kind.__module__.partition(".")[0] == "keras_bigdata"


def public_names():
    modules = {"": kbd, "callbacks.": kbd.callbacks, "image.": kbd.image}
    found = {
        prefix + name: getattr(module, name) for prefix, module in modules.items() for name in module.__all__
    }
    return {name: value for name, value in found.items() if not inspect.ismodule(value)}


def parameters(function):
    """A signature's parameters as Python writes them, without annotations: ["x", "*", "seed=0"]."""
    words = []
    for parameter in inspect.signature(function).parameters.values():
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        word = str(parameter.replace(annotation=parameter.empty))
        words.append(f"{word} (by position only)" if parameter.kind is parameter.POSITIONAL_ONLY else word)
    return words


def _split(words):
    """The parameters that can be given by position, those that need a keyword, and what takes the rest."""
    star = next((place for place, word in enumerate(words) if word.startswith("*")), len(words))
    rest = {
        word[:2] if word.startswith("**") else "*" for word in words if word.startswith("*") and word != "*"
    }
    return words[:star], {word for word in words[star:] if not word.startswith("*")}, rest


def accepts_every_call(old, new):
    """Whether `new` differs from `old` only by keyword-only options with defaults, and by new defaults."""
    (places, keywords, rest), (new_places, new_keywords, new_rest) = _split(old), _split(new)
    optional = all("=" in word for word in new_keywords - keywords)
    same = len(places) == len(new_places) and all(
        was in (now, now.partition("=")[0]) for was, now in zip(places, new_places, strict=True)
    )
    return same and keywords <= new_keywords and optional and rest <= new_rest


def _examples(root):
    """An object of each class, since many attributes exist only on objects."""
    images, generator = np.zeros((2, 2, 2, 3), "uint8"), kbd.image.ImageDataGenerator()
    (root / "cat").mkdir()
    kbd.image.save_img(root / "cat" / "a.png", images[0])
    np.save(root / "x.npy", images)
    table = pd.DataFrame({"filename": ["a.png"], "class": ["cat"]})
    loader = kbd.Loader(images)
    with redirect_stdout(io.StringIO()):
        return {
            "DiskArray": kbd.open_array(root / "x.npy"),
            "Loader": loader,
            "ArraySequence": kbd.ArraySequence(images),
            "GradientAccumulation": kbd.GradientAccumulation("sgd", 2),
            "callbacks.Checkpoint": kbd.callbacks.Checkpoint(root / "run", kbd.ArraySequence(images)),
            "callbacks.InputMonitor": kbd.callbacks.InputMonitor(kbd.ArraySequence(images)),
            "callbacks.MemoryGuard": kbd.callbacks.MemoryGuard(),
            "image.ImageDataGenerator": generator,
            "image.Iterator": kbd.image.Iterator(2, 1, True, 0),
            "image.NumpyArrayIterator": generator.flow(images, [0, 1]),
            "image.DirectoryIterator": generator.flow_from_directory(root),
            "image.DataFrameIterator": generator.flow_from_dataframe(table, root / "cat"),
            "position": loader.position,
            "statistics()": kbd.statistics(images, verbose=False),
            "to_torch()": loader.to_torch(),
        }


def _member(kind, name):
    member = inspect.getattr_static(kind, name)
    if isinstance(member, property):
        return "read-only" if member.fset is None else "attribute"
    if inspect.ismethoddescriptor(member) and hasattr(member, "__objclass__"):
        return "built in"
    if not callable(getattr(kind, name)):
        return "read-only" if issubclass(kind, tuple) else "attribute"
    return parameters(getattr(kind, name))[inspect.isfunction(member) :]


def _class(kind, example, public, inherited):
    import torch

    bases = {
        **{name: base for name, base in public.items() if inspect.isclass(base) and base is not kind},
        **{base.__name__: base for base in (ValueError, tuple, torch.utils.data.DataLoader)},
        "Sequence": keras.utils.Sequence,
        "Callback": keras.callbacks.Callback,
        "Optimizer": keras.optimizers.Optimizer,
    }
    found = {f"is a {name}": True for name, base in bases.items() if issubclass(kind, base)}
    if issubclass(kind, tuple):
        found["fields"] = ", ".join(kind._fields)
    attributes = set(getattr(example, "__dict__", ()))
    if not inherited:
        foreign = {
            "is a Optimizer": keras.optimizers.SGD,
            "is a Callback": keras.callbacks.Callback,
            "is a DataLoader": lambda: torch.utils.data.DataLoader([0]),
        }
        attributes -= {name for base, make in foreign.items() if base in found for name in vars(make())}
    members = {name for base in kind.__mro__ if inherited or _is_ours(base) for name in vars(base)}
    for name in sorted(members | attributes):
        if name in _PROTOCOLS or not name.startswith("_"):
            found[name] = _member(kind, name) if name in members else "attribute"
    return found


def describe(root, *, inherited=False):
    """Each name's parameters or kind. `inherited` adds the members that come from Keras and torch."""
    public, examples, found = public_names(), _examples(root), {}
    for name, value in public.items():
        if value is not kbd.DataError:
            found[name] = parameters(value)
    classes = {name: value for name, value in public.items() if inspect.isclass(value)}
    for name, kind in (classes | {name: type(example) for name, example in examples.items()}).items():
        members = _class(kind, examples.get(name), public, inherited)
        found |= {f"{name}: {member}": value for member, value in members.items()}
    return found


def breaks(released, today):
    """The names that a program written against `released` could no longer use in the same way."""

    def kept(old, new):
        if isinstance(old, list) and isinstance(new, list):
            return accepts_every_call(old, new)
        return old == new or (old, new) == ("read-only", "attribute")

    return {
        name: f"was {old}, is {today.get(name, 'gone')}"
        for name, old in released.items()
        if not kept(old, today.get(name))
    }


def record(root):
    return {"signatures": describe(root)}
