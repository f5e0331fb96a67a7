"""How the script has set the model up, in a form that can be stored, and what differs from a checkpoint's."""

import json
import warnings
from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import Any
from weakref import WeakKeyDictionary

import keras

# These differ between two runs of one script, or say nothing about what is computed.
_NOISE = {"name", "seed", "module", "registered_name", "shared_object_id", "build_config", "device_name"}
# Those of an inner model hold names that Keras numbers, and the size of whichever batch came first.
_NOISE |= {"input_layers", "output_layers", "build_input_shape"}

_HOLDERS = (keras.Optimizer, keras.Model, dict, list, tuple)

# For each optimizer: its learning rates as the script set them, and as a fit was last seen to have them.
_rates: WeakKeyDictionary[Any, tuple[list[float], list[float]]] = WeakKeyDictionary()


def optimizers(model: Any) -> dict[str, Any]:
    """By path. A model with its own train step may hold several, also in dicts, lists and inner models."""
    found = {key: value for key, value in vars(model).items() if isinstance(value, keras.Optimizer)}
    seen = {id(model), *map(id, found.values())}
    # Keras's own step never uses the optimizer that an inner model was once compiled with.
    own_step = type(model).train_step is not keras.Model.train_step

    def search(path: str, holder: Any) -> None:
        for key, value in _members(holder):
            if isinstance(value, _HOLDERS) and id(value) not in seen:
                seen.add(id(value))
                if isinstance(value, keras.Optimizer):
                    found[f"{path}{key}"] = value
                elif own_step or not isinstance(value, keras.Model):
                    search(f"{path}{key}.", value)

    search("", model)
    return found


def _members(holder: Any) -> Iterable[tuple[Any, Any]]:
    if isinstance(holder, keras.Model):
        # Public names first, since the backends list the same objects again under private ones.
        return sorted(vars(holder).items(), key=lambda item: item[0].startswith("_"))
    return holder.items() if isinstance(holder, dict) else enumerate(holder)


def rate_variables(optimizer: Any) -> list[Any]:
    return [variable for variable in optimizer.variables if variable.name == "learning_rate"]


def _current_rates(optimizer: Any) -> list[float]:
    return [float(variable.numpy()) for variable in rate_variables(optimizer)]


def note_rates(model: Any) -> None:
    """Put the present learning rates down to the run, so that a later fit does not take them for an edit."""
    for optimizer in optimizers(model).values():
        if optimizer in _rates:
            _rates[optimizer] = (_rates[optimizer][0], _current_rates(optimizer))


def _scripted_rates(optimizer: Any) -> list[float]:
    current = _current_rates(optimizer)
    scripted, seen = _rates.get(optimizer, (current, current))
    _rates[optimizer] = (scripted if seen == current else current, current)
    return _rates[optimizer][0]


def training_settings(model: Any) -> dict[str, Any]:
    """What `compile` was given. Take it before fit's callbacks can change a learning rate."""
    described = {}
    for key, optimizer in optimizers(model).items():
        config = dict(_flat(_plain(optimizer), key))
        # A rate that is a variable moves during the run, so it is compared as the script set it.
        config = {k: v for k, v in config.items() if not (k.endswith(".learning_rate") and type(v) is float)}
        described[key] = {"config": config, "rates": _scripted_rates(optimizer)}
    with warnings.catch_warnings(action="ignore"):
        try:
            weights = model.get_compile_config().get("loss_weights")
        except (NotImplementedError, TypeError):
            weights = None
    loss = {"loss": getattr(model, "loss", None), "loss_weights": weights}
    return {"optimizers": described, "loss": dict(_flat(_plain(loss), ""))}


def layer_settings(model: Any) -> list[dict[str, Any]]:
    """Each layer's class and those of its arguments that are plain values."""
    described = []
    for layer in model.layers:
        # An input that Keras adds by itself has the shape of whichever batch came first.
        if isinstance(layer, keras.layers.InputLayer):
            continue
        config = {key: value for key, value in _config(layer).items() if key not in _NOISE and _simple(value)}
        config.update(_flat({"class": type(layer).__name__, "dtype": layer.dtype_policy.name}, ""))
        described.append({"name": layer.name, "config": json.loads(json.dumps(config))})
        if isinstance(layer, keras.Model):
            described += layer_settings(layer)
    return described


def _simple(value: Any) -> bool:
    if isinstance(value, list | tuple):
        return all(map(_simple, value))
    return value is None or isinstance(value, str | int | float)


def _config(thing: Any) -> dict[str, Any]:
    try:
        # Keras warns that a lambda is unsafe to load, which is not what this is for.
        with warnings.catch_warnings(action="ignore"):
            return dict(thing.get_config())
    except Exception:
        # A class of the user's own need not be serializable to be trained.
        return {key: value for key, value in vars(thing).items() if key[0] != "_" and _scalar(value, key)}


def _scalar(value: Any, key: str) -> bool:
    return isinstance(value, str | int | float) and key not in ("built", "training")


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        if value.get("class_name") == "__lambda__":
            return "<lambda>"
        if "class_name" in value and isinstance(value.get("config"), dict):
            value = {"class": value["class_name"], **value["config"]}
        return {str(key): _plain(item) for key, item in value.items() if key not in _NOISE}
    if isinstance(value, list | tuple):
        return {str(place): _plain(item) for place, item in enumerate(value)}
    if _simple(value):
        return value
    if hasattr(value, "get_config") and not isinstance(value, type):
        return _plain({"class": type(value).__name__, **_config(value)})
    return getattr(value, "__name__", type(value).__name__)


def _flat(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(value, dict):
        yield path, value
        return
    for key, item in value.items():
        yield from _flat(item, f"{path}.{key}".lstrip("."))


def _differences(saved: dict[str, Any], now: dict[str, Any], *, shared_only: bool = False) -> list[str]:
    keys = [key for key in {**saved, **now} if not shared_only or (key in saved and key in now)]
    return [
        f"{key} was {saved.get(key)!r} and is now {now.get(key)!r}"
        for key in keys
        # As text, so that NaN equals itself.
        if saved.get(key) != now.get(key) and repr(saved.get(key)) != repr(now.get(key))
    ]


def of_layers(saved: list[dict[str, Any]], now: list[dict[str, Any]]) -> str | None:
    for before, after in zip_longest(saved, now):
        if before is None:
            return f"layer {after['name']} ({after['config']['class']}) is new"
        if after is None:
            return f"layer {before['name']} ({before['config']['class']}) is gone"
        old, new = before["config"], after["config"]
        if old["class"] != new["class"]:
            return f"layer {after['name']} is a {new['class']} where the checkpoint has a {old['class']}"
        # Another version of Keras may know other arguments.
        if found := _differences(old, new, shared_only=True):
            return f"in layer {after['name']}, {', '.join(found)}"
    return None


def of_variables(saved: list[dict[str, Any]], variables: list[Any]) -> str | None:
    """Variables pair by their order: Keras numbers their names by what else the process has built."""
    for before, after in zip_longest(saved, variables):
        if before is None:
            return f"variable {after.path} is new"
        if after is None:
            return f"variable {before['path']} is gone"
        old = {"shape": before["value"].shape, "trainable": before["trainable"]}
        new = {"shape": tuple(after.shape), "trainable": after.trainable}
        # Counters and seeds have another integer type on each backend.
        if keras.backend.is_float_dtype(after.dtype) or before["value"].dtype.kind not in "iu":
            old["dtype"], new["dtype"] = before["value"].dtype.name, after.dtype
        if found := _differences(old, new):
            return f"of variable {after.path}, {', '.join(found)}"
    return None


def of_optimizer_kinds(saved: dict[str, Any], now: dict[str, Any]) -> str | None:
    """A change after which the saved slots would mean something else."""

    def kinds(settings: dict[str, Any]) -> dict[str, Any]:
        configs = (optimizer["config"] for optimizer in settings["optimizers"].values())
        entries = (entry for config in configs for entry in config.items())
        return {
            key: value for key, value in entries if key.endswith(".class") and ".learning_rate" not in key
        }

    return ", ".join(_differences(kinds(saved), kinds(now), shared_only=True)) or None


def edits(saved: dict[str, Any], now: dict[str, Any]) -> list[str]:
    """The changes with which a run can go on."""
    found = _differences(saved["loss"], now["loss"])
    for key, after in now["optimizers"].items():
        before = saved["optimizers"].get(key, after)
        found += _differences(before["config"], after["config"], shared_only=True)
        found += [
            f"the learning rate of {key} was {old:.6g} and is now {new:.6g}"
            for old, new in zip(before["rates"], after["rates"], strict=False)
            if old != new
        ]
    return found
