"""Tables of row numbers, built a slab at a time so that they cost a few bytes a row."""

from collections.abc import Iterator

import numpy as np

from keras_bigdata.order.permutation import permute

Rows = range | np.ndarray

SLAB = 1 << 16


def smallest_type(largest: int) -> np.dtype:
    """The narrowest signed integer that holds `largest`. Unsigned ones turn to floats beside int64."""
    return np.min_scalar_type(-largest - 1)


def slices(count: int, size: int = SLAB) -> Iterator[slice]:
    """Cut `count` items into runs of at most `size`."""
    return (slice(start, min(start + size, count)) for start in range(0, count, size))


def at(rows: Rows, places: slice | np.ndarray) -> np.ndarray:
    """`rows[places]` as int64, whichever form `rows` has."""
    if not isinstance(rows, range):
        return rows[places].astype(np.int64)
    if isinstance(places, slice):
        run = rows[places]
        return np.arange(run.start, run.stop, run.step, dtype=np.int64)
    return rows.start + rows.step * places.astype(np.int64)


def shuffled(run: slice, count: int, key: int) -> np.ndarray:
    """One run of the permutation of `count` items that `key` gives."""
    return permute(np.arange(run.start, run.stop, dtype=np.int64), count, key)


def ascending(rows: Rows) -> Rows:
    """The same rows in file order."""
    if isinstance(rows, range):
        return rows if rows.step > 0 else rows[::-1]
    return rows if np.all(rows[1:] >= rows[:-1]) else np.sort(rows)


def select(rows: Rows, chosen: np.ndarray) -> Rows:
    """Those of the ascending, distinct `rows` that a mask marks: a `range` if they are contiguous."""
    count = int(np.count_nonzero(chosen))
    if count == 0:
        return range(0)
    first, last = int(rows[int(chosen.argmax())]), int(rows[-1 - int(chosen[::-1].argmax())])
    if last - first + 1 == count:
        return range(first, last + 1)
    table, filled = np.empty(count, smallest_type(last)), 0
    for run in slices(len(rows)):
        kept = at(rows, run)[chosen[run]]
        table[filled : filled + len(kept)] = kept
        filled += len(kept)
    return table


def count_codes(codes: np.ndarray) -> np.ndarray:
    """`np.bincount`, without its int64 copy of the input."""
    counts = np.zeros(int(codes.max(initial=-1)) + 1, np.int64)
    for run in slices(len(codes)):
        np.add.at(counts, codes[run], 1)
    return counts


def take_turns(codes: np.ndarray, seen: np.ndarray) -> np.ndarray:
    """For each item, how many with its code came before it. `seen` carries the counts between slabs."""
    order = np.argsort(codes, kind="stable")
    ordered = codes[order]
    turns = np.empty(len(codes), np.int64)
    turns[order] = seen[ordered] + np.arange(len(codes)) - np.searchsorted(ordered, ordered)
    np.add.at(seen, codes, 1)
    return turns
