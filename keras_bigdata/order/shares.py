"""Turning shares into whole numbers of rows."""

from collections.abc import Iterable, Sequence
from fractions import Fraction
from itertools import pairwise

import numpy as np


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
