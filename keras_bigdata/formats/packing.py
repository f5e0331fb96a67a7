"""Values that are stored packed: scaled to integers, or with a number that stands for "missing" (netCDF's CF rules)."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_bigdata.base.errors import DataError
from keras_bigdata.base.rows import slices
from keras_bigdata.formats.dtypes import native_dtype
from keras_bigdata.formats.shard import SLAB_BYTES, Box, Shard
from keras_bigdata.storage.cache import BlockCache

_FACTORS = ("scale_factor", "add_offset")
_FILLS = ("_FillValue", "missing_value")
ATTRIBUTES = (*_FACTORS, *_FILLS, "_Unsigned", "valid_range", "valid_min", "valid_max")


class Packing(NamedTuple):
    """The stored bits are of type `bits`, and mean `bits * scale + offset` in `dtype`, unless they are missing."""

    bits: np.dtype
    dtype: np.dtype
    scale: Any = None
    offset: Any = None
    #: The values that are missing: these, and those below `lowest` or above `highest`.
    fills: tuple[Any, ...] = ()
    lowest: Any = None
    highest: Any = None

    def applied_to(self, shard: Shard) -> Shard:
        """The values that the rows of `shard` stand for. Integers have no NaN, so they keep their fill values."""
        whole = self.dtype.kind in "iu"
        changes = self.scale is not None or self.offset is not None or (self.fills and not whole)
        if changes or self.dtype != native_dtype(shard.dtype):
            shard = UnpackedShard(shard, self)
        if whole:
            shard.fill_values = self.fills
        return shard

    def unpack(self, stored: np.ndarray) -> np.ndarray:
        """The values of `stored`, which is in this machine's byte order and may be overwritten."""
        bits = stored.view(self.bits)
        missing = [bits == fill for fill in self.fills] if self.dtype.kind == "f" else []
        if self.lowest is not None:
            missing.append(bits < self.lowest)
        if self.highest is not None:
            missing.append(bits > self.highest)
        values = bits.astype(self.dtype, copy=False)
        # Before the arithmetic, in which a fill value such as 1e36 could overflow.
        for where in missing:
            values[where] = np.nan
        if self.scale is not None:
            values *= self.scale
        if self.offset is not None:
            values += self.offset
        return values


def packing_of(attributes: Mapping[str, Any], stored: np.dtype, label: str) -> Packing | None:
    """What an array's attributes say of its values, if anything."""
    if not attributes or stored.kind not in "iuf":
        return None
    bits = stored = native_dtype(stored)
    unsigned = "".join(np.ravel(attributes.get("_Unsigned", "")).astype(str)).lower()
    if stored.kind in "iu" and unsigned in ("true", "false"):
        bits = np.dtype(f"{'u' if unsigned == 'true' else 'i'}{stored.itemsize}")
    factors = {name: _numbers(attributes[name]) for name in _FACTORS if name in attributes}
    for name, factor in factors.items():
        if len(factor) != 1 or not np.isfinite(factor[0]):
            warnings.warn(
                f"{label} has {name}={attributes[name]!s:.60}, which is not one number, so its values are read "
                "as they are stored. Scale them in a transform, and pass decode=False.",
                stacklevel=2,
            )
            return None
    found = (_as_bits(fill, stored, bits) for name in _FILLS for fill in _numbers(attributes.get(name, ())))
    fills = tuple(dict.fromkeys(fill for fill in found if fill is not None))
    if not factors:
        return Packing(bits, bits, fills=fills)
    dtype = np.result_type(np.float32, bits, *factors.values())
    scale, offset = (dtype.type(factors[name][0]) if name in factors else None for name in _FACTORS)
    return Packing(bits, dtype, scale, offset, fills, *_valid_range(attributes, stored, bits))


def _valid_range(attributes: Mapping[str, Any], stored: np.dtype, bits: np.dtype) -> list[Any]:
    """The lowest and highest valid value. A limit of another type than the stored one may be in unpacked units."""
    both = np.ravel(attributes.get("valid_range", ()))
    limits: Any = both if len(both) == 2 else (attributes.get("valid_min"), attributes.get("valid_max"))
    return [
        limit.astype(stored).view(bits)[0]
        if len(limit) == 1 and native_dtype(limit.dtype) in (stored, bits)
        else None
        for limit in map(np.ravel, limits)
    ]


def _numbers(attribute: Any) -> np.ndarray:
    """Some writers store a number as text."""
    values = np.ravel(attribute)
    try:
        return values if values.dtype.kind in "iuf" else values.astype(np.float64)
    except (TypeError, ValueError):
        return np.empty(0)


def _as_bits(fill: Any, stored: np.dtype, bits: np.dtype) -> Any:
    """A fill value, which may be of a wider type than its array, as the array would hold it; None if it cannot."""
    if np.isnan(fill):
        return None
    with np.errstate(all="ignore"):
        if stored.kind == "f":
            return fill.astype(stored)
        return next(
            (fill.astype(each).view(bits) for each in (bits, stored) if fill.astype(each) == fill), None
        )


class UnpackedShard(Shard):
    """The rows of another shard, unpacked as they are read. So a cache holds its blocks packed."""

    def __init__(self, rows: Shard, packing: Packing) -> None:
        super().__init__(rows.path, rows.shape, packing.dtype)
        self._rows, self._packing = rows, packing
        self._stored = native_dtype(rows.dtype)
        self.source, self.cacheable = rows.source, rows.cacheable
        self.block_rows, self.checkpointed = rows.block_rows, rows.checkpointed

    def as_stored(self) -> Shard:
        return self._rows

    def read_into(self, start: int, stop: int, out: np.ndarray) -> None:
        stored = self._rows.read_new(start, stop, self._stored)
        for run in self._slabs(len(stored)):
            out[run] = self._unpacked(stored[run], out.dtype)

    def read(self, rows: np.ndarray, out: np.ndarray, slots: np.ndarray, cache: BlockCache) -> None:
        stored = np.empty((len(rows), *self.shape[1:]), self._stored)
        self._rows.read(rows, stored, np.arange(len(rows)), cache)
        for run in self._slabs(len(stored)):
            out[slots[run]] = self._unpacked(stored[run], out.dtype)

    def read_box(self, box: Box, out: np.ndarray, cache: BlockCache) -> None:
        stored = np.empty(out.shape, self._stored)
        self._rows.read_box(box, stored, cache)
        out[...] = self._unpacked(stored, out.dtype)

    def _slabs(self, count: int) -> list[slice]:
        return list(slices(count, max(SLAB_BYTES // max(self.row_bytes, 1), 1)))

    def _unpacked(self, stored: np.ndarray, wanted: np.dtype) -> np.ndarray:
        values = self._packing.unpack(stored)
        if wanted.kind in "biu" and values.dtype.kind == "f" and np.isnan(values).any():
            raise DataError(
                f"{self.path} has missing values, which astype={wanted} cannot hold. Cast to a float type, or "
                "pass decode=False to get the stored values."
            )
        return values

    def close(self) -> None:
        self._rows.close()
