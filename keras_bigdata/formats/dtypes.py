"""Which shapes and dtypes a file may claim, and one dtype for values that were stored as several."""

import functools
import math
from importlib import import_module
from typing import Any

import numpy as np

MAX_AXES = 32


def is_shape(shape: object) -> bool:
    """Whether a file's claim could be an array's shape. Its byte count is the caller's to check."""
    if not isinstance(shape, tuple | list) or len(shape) > MAX_AXES:
        return False
    if not all(type(size) is int and 0 <= size < 1 << 63 for size in shape):
        return False
    # An array without elements takes no bytes, so the file's size puts no bound on its other axes.
    return all(shape) or math.prod(size for size in shape if size) < 1 << 31


def is_sound(dtype: np.dtype) -> bool:
    """Whether every field lies within its record. numpy's own check overflows, and a copy then crashes."""
    if dtype.subdtype:
        return dtype.itemsize == math.prod(dtype.shape) * dtype.base.itemsize and is_sound(dtype.base)
    fields = (dtype.fields or {}).values()
    inside = all(0 <= at <= dtype.itemsize - inner.itemsize and is_sound(inner) for inner, at, *_ in fields)
    return inside and dtype.itemsize >= 0


def as_dtype(name: Any) -> np.dtype:
    """`np.dtype(name)`. numpy knows "bfloat16" and the float8 names only once ml_dtypes is imported."""
    if isinstance(name, str) and name.startswith(("bfloat", "float8_")):
        import_module("ml_dtypes")
    return np.dtype(name)


def is_extension(dtype: np.dtype) -> bool:
    """Whether this is a number type that numpy lacks, such as bfloat16. Its `kind` and `str` do not describe it."""
    return dtype.type.__module__ == "ml_dtypes"


def is_opaque(dtype: np.dtype) -> bool:
    """Whether this is so many bytes, of no type."""
    return dtype.type is np.void and not dtype.names and not dtype.shape


def native_dtype(dtype: np.dtype) -> np.dtype:
    """`dtype` in this machine's byte order, without the notes that h5py attaches to it."""
    if is_extension(dtype):
        return dtype
    return (dtype if dtype.names else np.dtype(dtype.str)).newbyteorder("=")


def holds(wide: np.dtype, narrow: np.dtype) -> bool:
    """Whether every value of `narrow` is exact in `wide`. numpy's "safe" lets int64 become float64."""
    if wide.shape != narrow.shape:
        return False
    wide, narrow = wide.base, narrow.base
    if wide.names or narrow.names:
        return wide.names == narrow.names and all(
            holds(wide[name], narrow[name]) for name in wide.names or ()
        )
    if is_extension(wide) or is_extension(narrow):
        return wide == narrow or _holds_each_value(wide, narrow)
    if narrow.kind in "iu" and wide.kind in "fc":
        return np.iinfo(narrow).bits <= np.finfo(wide).nmant + 1
    alike = wide.kind == narrow.kind or {wide.kind, narrow.kind} <= set("biufc")
    return alike and np.can_cast(narrow, wide)


@functools.cache
def _holds_each_value(wide: np.dtype, narrow: np.dtype) -> bool:
    """ml_dtypes calls casts safe that are not, such as uint8 to float8. Types this small can be tried in full."""
    if narrow.itemsize > 2 or not all(is_extension(each) or each.kind in "biuf" for each in (wide, narrow)):
        return False
    count = 2 if narrow.kind == "b" else 256**narrow.itemsize
    with np.errstate(all="ignore"):
        values = np.arange(count, dtype=f"u{narrow.itemsize}").view(narrow).astype(np.float64)
        return np.array_equal(values.astype(wide).astype(np.float64), values, equal_nan=True)


def promoted(first: np.dtype, second: np.dtype) -> np.dtype | None:
    """The smallest dtype that holds both exactly, if there is one."""
    if native_dtype(first) == native_dtype(second):
        return native_dtype(first)
    try:
        wide = np.promote_types(first, second)
    except TypeError:
        return None
    if is_extension(wide) and not (holds(wide, first) and holds(wide, second)):
        wide = np.dtype(np.float32)
    return native_dtype(wide) if holds(wide, first) and holds(wide, second) else None
