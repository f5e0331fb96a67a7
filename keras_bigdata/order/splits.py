"""Which part of a split each row goes to.

Every function answers with one small integer a row: its part, or `LEFT_OUT`. Classes and groups
come as codes 0, 1, 2 ... with none unused.
"""

from collections.abc import Iterable, Iterator, Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np

from keras_bigdata.base.rows import Rows, at, count_codes, slices, smallest_type, take_turns
from keras_bigdata.order.permutation import derive, permutation, shuffled


def exact_shares(weights: Iterable[float]) -> list[Fraction]:
    """The ratios that the floats stand for, scaled to sum to 1: 0.1 is a tenth, and ties are true ties."""
    ratios = [
        Fraction(float(weight)).limit_denominator(10**7) or Fraction(float(weight)) for weight in weights
    ]
    total = sum(ratios)
    return [ratio / total for ratio in ratios]


def apportion(total: int, shares: Sequence[Fraction]) -> list[int]:
    """Divide `total` by largest remainder. Of equal remainders, the earlier wins."""
    sizes = [int(share * total) for share in shares]
    by_remainder = sorted(range(len(shares)), key=lambda part: sizes[part] - shares[part] * total)
    for part in by_remainder[: total - sum(sizes)]:
        sizes[part] += 1
    return sizes


def quotas(counts: np.ndarray, shares: Sequence[Fraction], ties: np.ndarray) -> np.ndarray:
    """How many rows of each class go to each part, as a table of classes by parts.

    Each class is divided by largest remainder. Rows then move, where that hurts least, until the
    parts have the sizes that `apportion` gives. `ties` ranks the classes for equal cases.
    """
    distinct, which = np.unique(counts, return_inverse=True)
    table = np.array([apportion(count, shares) for count in distinct.tolist()])[which]
    ideal = np.array([[float(share * count) for share in shares] for count in distinct.tolist()])[which]
    sizes = apportion(int(counts.sum()), shares)
    while (surplus := table.sum(axis=0) - sizes).any():
        error = table - ideal
        route, moved = _route(error, surplus)
        for giver, taker in pairwise(route):
            unfit = (error[:, giver] <= 0) | (error[:, taker] >= 0)
            best = np.lexsort((ties, error[:, taker] - error[:, giver], unfit, table[:, giver] == 0))[:moved]
            table[best, giver] -= 1
            table[best, taker] += 1
    return table


def _route(error: np.ndarray, surplus: np.ndarray) -> tuple[list[int], int]:
    """A chain of parts from a full one to a short one, and how many rows can pass along it.

    Each link has classes that were rounded up on one side and down on the other, so that
    no class ends a whole row away from its share.
    """
    capacity = (error > 0).T.astype(np.int64) @ (error < 0).astype(np.int64)
    start = int(surplus.argmax())
    routes, reached = [([start], int(surplus[start]))], {start}
    for route, room in routes:
        end = route[-1]
        if surplus[end] < 0:
            return route, min(room, -int(surplus[end]))
        for part in np.flatnonzero(capacity[end]).tolist():
            if part not in reached:
                reached.add(part)
                routes.append(([*route, part], min(room, int(capacity[end, part]))))
    return [start, int(surplus.argmin())], 1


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
