"""Which part of a split each row goes to.

Every function answers with one small integer a row: its part, or `LEFT_OUT`. Classes and groups
come as codes 0, 1, 2 ... with none unused.
"""

from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np

from keras_bigdata.order.permutation import derive, permutation
from keras_bigdata.order.shares import apportion, quotas
from keras_bigdata.base.rows import Rows, at, count_codes, shuffled, slices, smallest_type, take_turns

LEFT_OUT = -1


def in_order(count: int, shares: Sequence[Fraction]) -> np.ndarray:
    """The first rows to the first part, and so on."""
    return np.repeat(np.arange(len(shares), dtype=smallest_type(len(shares))), apportion(count, shares))


def at_random(count: int, shares: Sequence[Fraction], seed: int) -> np.ndarray:
    """Parts of the same sizes, with rows drawn from everywhere."""
    ends, key = np.cumsum(apportion(count, shares)), derive("split", seed)
    parts = np.empty(count, smallest_type(len(shares)))
    for run in slices(count):
        parts[run] = np.searchsorted(ends, shuffled(run, count, key), side="right")
    return parts


def stratified(classes: np.ndarray, shares: Sequence[Fraction], seed: int, *, shuffle: bool) -> np.ndarray:
    """Parts of the same sizes, each with its share of every class."""
    counts = count_codes(classes)
    ends = np.cumsum(quotas(counts, shares, permutation(len(counts), derive("ties", seed))))
    # Rows are dealt into one line, class after class; within a class, each part owns a stretch.
    seen, key = np.cumsum(counts) - counts, derive("split", seed)
    parts = np.empty(len(classes), smallest_type(len(shares)))
    for run in slices(len(classes)):
        places = shuffled(run, len(classes), key) if shuffle else run
        parts[places] = np.searchsorted(ends, take_turns(classes[places], seen), side="right") % len(shares)
    return parts


def borders(
    rows: Rows, parts: np.ndarray, reach: int, starts: np.ndarray | None
) -> Iterator[tuple[int, int]]:
    """The places of neighbours that are in different parts and at most `reach` rows apart.

    With `starts`, the first row of each series, only neighbours in one series count.
    """
    places = np.flatnonzero(parts != LEFT_OUT) if LEFT_OUT in parts else range(len(parts))
    for run in slices(len(places) - 1):
        here = at(places, slice(run.start, run.stop + 1))
        numbers = at(rows, here)
        near = (np.diff(parts[here]) != 0) & (np.diff(numbers) <= reach)
        if starts is not None:
            near &= np.diff(np.searchsorted(starts, numbers, side="right")) == 0
        yield from zip(here[:-1][near].tolist(), here[1:][near].tolist(), strict=True)


def keep_apart(rows: Rows, parts: np.ndarray, reach: int, starts: np.ndarray | None = None) -> np.ndarray:
    """Leave out each row within `reach` rows of one in a later part. `starts` is as for `borders`."""
    kept = parts.copy()
    for before, after in borders(rows, parts, reach, starts):
        for own, run in ((after, slice(max(after - reach, 0), after)), (before, slice(after, after + reach))):
            row, numbers = int(rows[own]), at(rows, run)
            near = (np.abs(numbers - row) <= reach) & (parts[run] < parts[own])
            if starts is not None:
                near &= np.searchsorted(starts, numbers, side="right") == np.searchsorted(
                    starts, row, "right"
                )
            kept[run][near] = LEFT_OUT
    return kept
