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


#: Groups that are compared with one another at a time.
_HAND = 128
#: Hands that one deal may look at; with so many groups, chance has done most of the work.
_HANDS = 32
#: Deals are tried until they add up to this many groups, since few groups have many local optima.
_TRIED_GROUPS = 512


def groups_in_order(groups: np.ndarray, shares: Sequence[Fraction]) -> np.ndarray:
    """The part of each row, with groups taken as they first appear and cut at the nearest border."""
    sizes = count_codes(groups)
    firsts = np.full(len(sizes), len(groups))
    for run in slices(len(groups)):
        np.minimum.at(firsts, groups[run], np.arange(run.start, run.stop))
    order = np.argsort(firsts)
    edges = np.concatenate([[0], np.cumsum(sizes[order])])
    cuts = [0]
    for part, end in enumerate(np.cumsum(apportion(len(groups), shares))):
        nearest, last = int(np.abs(edges - end).argmin()), len(sizes) - (len(shares) - 1 - part)
        cuts.append(min(max(nearest, cuts[-1] + 1), last))
    cuts[-1] = len(sizes)
    owners = np.empty(len(sizes), smallest_type(len(shares)))
    owners[order] = np.repeat(np.arange(len(shares)), np.diff(cuts))
    return owners[groups]


def groups_at_random(
    groups: np.ndarray, classes: np.ndarray | None, shares: Sequence[Fraction], seed: int
) -> np.ndarray:
    """The part of each row. No part is empty, given at least as many groups as parts."""
    search = _Search(groups, classes, shares, seed)
    best, lowest = None, 0
    for attempt in range(max(_TRIED_GROUPS // len(search.sizes), 1)):
        owners, cost = search.run(derive("groups", seed, attempt))
        if best is None or cost < lowest:
            best, lowest = owners, cost
        if lowest == 0:
            break
    assert best is not None
    return best[groups]


class _Search:
    """Each group is a vector: its weighted count of every class, and then its size.

    The cost of a split is the squared distance of the parts' sums from their targets. Lowering it is number
    partitioning, so it is searched: groups are dealt at random, which keeps the parts unbiased, and then a few
    are moved or swapped while that helps. Only integers are used, so that every machine finds the same answer.
    """

    def __init__(
        self, groups: np.ndarray, classes: np.ndarray | None, shares: Sequence[Fraction], seed: int
    ) -> None:
        self.sizes = count_codes(groups)
        count = len(self.sizes)
        self.ends = np.cumsum(apportion(len(groups), shares))
        self.targets = np.diff(self.ends, prepend=0)[:, None]
        # The vectors are sparse: entry i is `amount[i]` in `column[i]` of group `group[i]`.
        self.group, self.column, self.amount = np.arange(count), np.zeros(count, np.int64), self.sizes
        self.main_class = np.zeros(count, np.int64)
        if classes is not None:
            self._add_classes(groups, classes, shares, seed)

    def _add_classes(
        self, groups: np.ndarray, classes: np.ndarray, shares: Sequence[Fraction], seed: int
    ) -> None:
        totals = count_codes(classes)
        found = [
            np.unique(groups[run].astype(np.int64) * len(totals) + classes[run], return_counts=True)
            for run in slices(len(groups))
        ]
        pairs, which = np.unique(np.concatenate([pair for pair, _ in found]), return_inverse=True)
        counts = np.zeros(len(pairs), np.int64)
        np.add.at(counts, which, np.concatenate([count for _, count in found]))
        group, label = np.divmod(pairs, len(totals))
        # A tenth too much of any class costs the same, and of all classes as much as a tenth too many rows.
        weights = np.ceil(len(groups) / (totals * np.sqrt(len(totals)))).astype(np.int64)
        amount = counts * weights[label]
        ranked = np.lexsort((-amount, group))
        self.main_class = label[ranked[np.searchsorted(group, np.arange(len(self.sizes)))]]
        wanted = quotas(totals, shares, permutation(len(totals), derive("ties", seed)))
        self.targets = np.hstack([self.targets, wanted.T * weights])
        self.group = np.concatenate([self.group, group])
        self.column = np.concatenate([self.column, label + 1])
        self.amount = np.concatenate([self.amount, amount])

    def run(self, key: int) -> tuple[np.ndarray, int]:
        """Deal and improve: the part of each group, and the cost."""
        order = permutation(len(self.sizes), key)
        owners = self._deal(order, key)
        excess = -self.targets
        np.add.at(excess, (owners[self.group], self.column), self.amount)
        for run in slices(min(len(order), _HAND * _HANDS), _HAND):
            if excess.any():
                self._improve(np.sort(order[run]), owners, excess)
        return owners, int((excess * excess).sum())

    def _deal(self, order: np.ndarray, key: int) -> np.ndarray:
        """Lay each class's groups round a circle that the parts divide, starting at a random point."""
        order = order[np.argsort(self.main_class[order], kind="stable")]
        sizes, labels, total = self.sizes[order], self.main_class[order], self.ends[-1]
        edges = np.concatenate([[0], np.cumsum(sizes)])
        first, last = (edges[np.searchsorted(labels, labels, side)] for side in ("left", "right"))
        turns = np.array([derive(key, label) % int(total) for label in range(labels[-1] + 1)])
        middles = (2 * (edges[:-1] - first) + sizes) * total // (2 * (last - first))
        owners = np.empty(len(order), smallest_type(len(self.ends)))
        owners[order] = np.searchsorted(self.ends, (middles + turns[labels]) % total, side="right")
        for part in np.setdiff1d(np.arange(len(self.ends)), owners):
            spare = order[np.bincount(owners)[owners[order]] > 1]
            owners[spare[self.sizes[spare].argmin()]] = part
        return owners

    def _improve(self, hand: np.ndarray, owners: np.ndarray, excess: np.ndarray) -> None:
        """Make the best move or swap among the groups in `hand` until none helps."""
        held = np.isin(self.group, hand)
        columns, which = np.unique(self.column[held], return_inverse=True)
        vectors = np.zeros((len(hand), len(columns)), np.int64)
        vectors[np.searchsorted(hand, self.group[held]), which] = self.amount[held]
        products = vectors @ vectors.T
        members = np.bincount(owners)
        while True:
            parts = owners[hand]
            pull = vectors @ excess[:, columns].T
            # Half the change in cost when group i goes to part p, and when groups i and j trade places.
            moves = pull - pull[np.arange(len(hand)), parts][:, None] + products.diagonal()[:, None]
            swaps = moves[:, parts] + moves[:, parts].T - 2 * products
            moves[members[parts] == 1] = 0
            if min(moves.min(), swaps.min()) >= 0:
                return
            if moves.min() <= swaps.min():
                steps = [divmod(int(moves.argmin()), len(members))]
            else:
                one, other = divmod(int(swaps.argmin()), len(hand))
                steps = [(one, parts[other]), (other, parts[one])]
            for index, part in steps:
                excess[parts[index], columns] -= vectors[index]
                excess[part, columns] += vectors[index]
                members[parts[index]] -= 1
                members[part] += 1
                owners[hand[index]] = part
