"""Naming what differs between the script and its checkpoint."""

from itertools import zip_longest
from typing import Any

import keras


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
