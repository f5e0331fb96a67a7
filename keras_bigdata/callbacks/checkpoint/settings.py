"""How the script has set the model up, in a form that can be stored and compared with another run's."""

import json
import warnings
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

import keras

# These differ between two runs of one script, or say nothing about what is computed.
_NOISE = {"name", "seed", "module", "registered_name", "shared_object_id", "build_config", "device_name"}
# Those of an inner model hold names that Keras numbers, and the size of whichever batch came first.
_NOISE |= {"input_layers", "output_layers", "build_input_shape"}

# For each optimizer: its learning rates as the script set them, and as a fit was last seen to have them.
_rates: WeakKeyDictionary[Any, tuple[list[float], list[float]]] = WeakKeyDictionary()


def optimizers(model: Any) -> dict[str, Any]:
    """By attribute, since a model with its own train step may hold several."""
    return {key: value for key, value in vars(model).items() if isinstance(value, keras.Optimizer)}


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
