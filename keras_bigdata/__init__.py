"""Train on arrays far larger than RAM, from the files that you already have."""

from importlib import import_module
from typing import Any

from keras_bigdata.storage.errors import DataError

__version__ = "0.1.0"

_ON_FIRST_USE = {
    "DiskArray": "arrays.disk_array",
    "open_array": "arrays.opening",
    "windows": "arrays.series",
    "Loader": "loading.loader",
    "per_sample": "loading.functions",
    "statistics": "loading.statistics",
    "save_split": "loading.split_files",
    "ArraySequence": "training.sequences",
    "MemmapSequence": "training.sequences",
    "NpySequence": "training.sequences",
    "HDF5Sequence": "training.sequences",
    "GradientAccumulation": "training.accumulation",
    "predict_to": "training.prediction",
}

__all__ = ["DataError"]


def __getattr__(name: str) -> Any:
    if name in ("callbacks", "image"):
        return import_module(f"{__name__}.{name}")
    if name in _ON_FIRST_USE:
        return getattr(import_module(f"{__name__}.{_ON_FIRST_USE[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
