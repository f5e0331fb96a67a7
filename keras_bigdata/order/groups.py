"""Which part of a split each whole group of rows goes to.

This is number partitioning, so it is searched: groups are dealt at random, which keeps the parts
unbiased, and then a few are moved or swapped while that brings the parts nearer their targets.
The search uses integers only, so that every machine finds the same answer.
"""

from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from keras_bigdata.base.rows import count_codes, slices, smallest_type
from keras_bigdata.order.permutation import derive, permutation
from keras_bigdata.order.splits import apportion, quotas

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

    The cost of a split is the squared distance of the parts' sums from their targets.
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
