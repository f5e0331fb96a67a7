import itertools
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from keras_bigdata.base.rows import SLAB, select
from keras_bigdata.order import splits
from keras_bigdata.order.splits import apportion, exact_shares, groups_at_random, groups_in_order

shares = st.lists(st.integers(1, 9), min_size=2, max_size=5).map(exact_shares)
seeds = st.integers(0, 1000)
USUAL = exact_shares([0.8, 0.1, 0.1])


def codes(counts, seed=0):
    return np.random.default_rng(seed).permutation(np.repeat(np.arange(len(counts)), counts))


def crosstab(classes, parts):
    table = np.zeros((classes.max() + 1, parts.max() + 1), int)
    np.add.at(table, (classes, parts), 1)
    return table


@pytest.mark.parametrize(
    ("total", "weights", "sizes"),
    [
        (7390, [0.8, 0.1, 0.1], [5912, 739, 739]),
        (17, [0.8, 0.1, 0.1], [13, 2, 2]),
        (15, [0.7, 0.2, 0.1], [11, 3, 1]),
        (100, [0.29, 0.71], [29, 71]),
        (10, [1 / 3] * 3, [4, 3, 3]),
    ],
)
def test_sizes_go_by_largest_remainder(total, weights, sizes):
    assert apportion(total, exact_shares(weights)) == sizes


@given(st.lists(st.integers(1, 30), min_size=1, max_size=25), shares, seeds, st.booleans())
def test_stratified_parts_have_exact_sizes_and_each_class_is_within_a_row(counts, shares, seed, shuffle):
    classes = codes(counts)
    parts = splits.stratified(classes, shares, seed, shuffle=shuffle)
    assert np.bincount(parts, minlength=len(shares)).tolist() == apportion(len(classes), shares)
    for label, count in enumerate(counts):
        got = np.bincount(parts[classes == label], minlength=len(shares))
        assert np.abs(got - np.array(shares, float) * count).max() <= 1
        assert shuffle or np.all(np.diff(parts[classes == label]) >= 0)


def test_classes_are_counted_across_slabs():
    classes = codes([2 * SLAB, 1000, 10])
    table = crosstab(classes, splits.stratified(classes, USUAL, 0, shuffle=True))
    assert table[1:].tolist() == [[800, 100, 100], [8, 1, 1]]


def test_each_row_is_equally_likely_to_be_held_out():
    classes = np.repeat(np.arange(8), 5)
    for split in (
        lambda seed: splits.at_random(40, USUAL, seed),
        lambda seed: splits.stratified(classes, USUAL, seed, shuffle=True),
        lambda seed: groups_at_random(np.arange(40) // 2, None, USUAL, seed),
    ):
        held_out = np.mean([split(seed) == 2 for seed in range(400)], axis=0)
        assert np.abs(held_out - 0.1).max() < 0.06


@given(st.lists(st.integers(1, 200), min_size=3, max_size=7), seeds)
def test_few_groups_come_as_near_as_trying_every_assignment(sizes, seed):
    groups, wanted = codes(sizes), np.array(apportion(sum(sizes), USUAL))
    parts = groups_at_random(groups, None, USUAL, seed)
    every = np.array(list(itertools.product(range(3), repeat=len(sizes))))
    totals = (every[:, None, :] == np.arange(3)[:, None]) @ np.array(sizes)
    best = ((totals[totals.min(axis=1) > 0] - wanted) ** 2).sum(axis=1).min()
    assert ((np.bincount(parts) - wanted) ** 2).sum() == best
    assert np.all((crosstab(groups, parts) > 0).sum(axis=1) == 1)


@pytest.mark.parametrize("pure", [True, False])
@pytest.mark.parametrize("count", [120, 3000])
def test_groups_and_classes_together(count, pure):
    rng = np.random.default_rng(1)
    groups = codes(rng.integers(1, 20, count))
    classes = np.searchsorted([0.6, 0.85], groups / count if pure else rng.random(len(groups)))
    parts = groups_at_random(groups, classes, USUAL, 0)
    table = crosstab(classes, parts)
    assert np.all((crosstab(groups, parts) > 0).sum(axis=1) == 1)
    assert np.abs(table / table.sum(axis=1, keepdims=True) - [0.8, 0.1, 0.1]).max() < 0.015


def test_groups_in_order_are_cut_at_the_nearest_border_and_leave_no_part_empty():
    groups = np.repeat([3, 0, 2, 1], [40, 35, 15, 10])
    assert np.bincount(groups_in_order(groups, exact_shares([0.8, 0.2]))).tolist() == [75, 25]
    assert groups_in_order(np.repeat([0, 1, 2], [1, 1, 98]), USUAL)[:3].tolist() == [0, 1, 2]


@given(st.dictionaries(st.integers(0, 60), st.integers(0, 2), min_size=1), st.integers(1, 8), st.booleans())
def test_keep_apart_drops_exactly_the_rows_near_a_later_part(owners, reach, by_series):
    rows = np.array(sorted(owners), np.int8)
    parts, starts = np.array([owners[row] for row in rows.tolist()]), np.array([0, 20, 40, 61])

    def near(row, other):
        return abs(row - other) <= reach and (not by_series or min(row // 20, 2) == min(other // 20, 2))

    expected = [
        -1 if any(near(row, other) and owners[other] > owners[row] for other in owners) else owners[row]
        for row in rows.tolist()
    ]
    assert splits.keep_apart(rows, parts, reach, starts if by_series else None).tolist() == expected


def test_row_tables_are_ranges_or_the_smallest_integers():
    rows = np.arange(40_000)
    assert select(range(10, 40_010), (rows >= 5) & (rows < 9)) == range(15, 19)
    assert select(range(128), rows[:128] % 2 == 1).dtype == np.int8
    assert select(range(129), rows[:129] % 2 == 0).dtype == np.int16
    assert select(rows, rows % 2 == 0).dtype == np.int32


def test_the_split_that_a_seed_gives_never_changes():
    thirds, classes, groups = [Fraction(1, 3)] * 3, np.arange(18) // 6, np.arange(18) // 2

    def text(parts):
        return "".join(map(str, parts))

    assert text(splits.at_random(18, thirds, 7)) == "101000210220211212"
    assert text(splits.stratified(classes, thirds, 7, shuffle=True)) == "121002102102122100"
    assert text(groups_at_random(groups, None, thirds, 7)) == "111100222200001122"
    assert text(groups_at_random(groups, classes, thirds, 7)) == "221100220011220011"
