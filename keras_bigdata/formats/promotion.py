"""One dtype for values that were stored as several, where that loses nothing."""

import numpy as np


def native(dtype: np.dtype) -> np.dtype:
    """`dtype` in this machine's byte order, without the notes that h5py attaches to it."""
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
    if narrow.kind in "iu" and wide.kind in "fc":
        return np.iinfo(narrow).bits <= np.finfo(wide).nmant + 1
    alike = wide.kind == narrow.kind or {wide.kind, narrow.kind} <= set("biufc")
    return alike and np.can_cast(narrow, wide)


def promoted(first: np.dtype, second: np.dtype) -> np.dtype | None:
    """The smallest dtype that holds both exactly, if there is one."""
    if native(first) == native(second):
        return native(first)
    try:
        wide = np.promote_types(first, second)
    except TypeError:
        return None
    return native(wide) if holds(wide, first) and holds(wide, second) else None
