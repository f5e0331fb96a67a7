import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from keras_bigdata.order.plans import FullShuffle, InOrder, Point, Schedule
from keras_bigdata.order.window_shuffle import WindowShuffle, block_edges


def batches(order, number=0):
    plan = order.schedule
    return [
        order.rows(number, at, min(at + plan.global_batch_size, plan.rows))
        for at in range(0, plan.end_from(0), plan.global_batch_size)
    ]


@st.composite
def layouts(draw):
    sizes = draw(st.lists(st.integers(0, 60), min_size=1, max_size=6).filter(sum))
    grains = np.array([draw(st.integers(1, 9)) for _ in sizes])
    edges = block_edges(np.cumsum([0, *sizes]), grains, draw(st.integers(1, 12)))
    total = sum(sizes)
    some = st.lists(st.integers(0, total - 1), min_size=1, max_size=80).map(
        lambda rows: np.array(rows, np.int16)
    )
    return edges, draw(
        st.sampled_from([range(total), range(total // 3, total, 2), range(total)[::-1]]) | some
    )


@settings(max_examples=300)
@given(layouts(), st.integers(1, 9), st.integers(1, 5), st.booleans(), st.integers(0, 3), st.integers(1, 7))
def test_the_ranks_together_serve_every_row_once(layout, batch_size, ranks, drop, kind, width):
    edges, rows = layout
    assume(not drop or len(rows) >= batch_size * ranks)
    served = []
    for rank in range(ranks):
        plan = Schedule(len(rows), batch_size, drop, rank, ranks)
        order = [
            InOrder(rows, plan),
            FullShuffle(rows, plan, 3),
            WindowShuffle(rows, plan, 3, edges, width),
            WindowShuffle(rows, plan, 3, edges, width, exact=True),
        ][kind]
        served.append(batches(order, 2))
        assert np.array_equal(np.concatenate(served[-1]), order.rows(2, 0, plan.end_from(0)))
    assert len({tuple(map(len, own)) for own in served}) == 1
    assert min(map(len, served[0])) > 0
    got = np.bincount(np.concatenate([rows for own in served for rows in own]), minlength=edges[-1])
    extra = got - np.bincount(np.array(rows), minlength=edges[-1])
    if drop:
        assert extra.max() <= 0 and -extra.sum() == len(rows) % (batch_size * ranks)
    else:
        assert extra.min() >= 0 and extra.sum() == -len(rows) % ranks


@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 5))
def test_ranks_side_by_side_are_one_big_batch(rows, batch_size, ranks):
    whole = batches(FullShuffle(range(rows), Schedule(rows, batch_size * ranks), 1))
    shards = [
        batches(FullShuffle(range(rows), Schedule(rows, batch_size, False, r, ranks), 1))
        for r in range(ranks)
    ]
    for big, *parts in zip(whole, *shards, strict=True):
        assert np.array_equal(np.concatenate(parts)[: len(big)], big)


@given(st.integers(5, 50), st.integers(1, 5), st.booleans(), st.integers(0, 60))
def test_a_jump_equals_counting_batch_by_batch(rows, batch_size, drop, steps):
    number = offset = samples = 0
    for _ in range(steps):
        size = min(batch_size, rows - offset)
        offset, samples = offset + size, samples + size
        if rows - offset < (batch_size if drop else 1):
            number, offset = number + 1, 0
    assert Schedule(rows, batch_size, drop).advance(Point(), steps) == (number, offset, samples)


def test_ten_billion_rows_on_a_thousand_ranks_need_no_table():
    plan = Schedule(10**10, 32, False, 1000, 1024)
    rows = FullShuffle(range(10**10), plan, 0).rows(5, 0, plan.global_batch_size)
    assert len(set(rows.tolist())) == 32 and rows.max() > 2**32


@pytest.mark.parametrize("ranks", [2, 5])
def test_a_rank_touches_only_its_share_of_the_blocks(ranks):
    for rank in range(ranks):
        order = WindowShuffle(
            range(10_000), Schedule(10_000, 8, False, rank, ranks), 0, np.arange(101) * 100, 10
        )
        assert len(np.unique(np.concatenate(batches(order)) // 100)) <= 100 // ranks + 1


def test_the_order_that_a_seed_gives_never_changes():
    plan, edges = Schedule(12, 12), np.arange(7) * 2
    assert FullShuffle(range(12), plan, 0).rows(0, 0, 12).tolist() == [1, 10, 2, 11, 8, 0, 7, 4, 3, 6, 9, 5]
    assert FullShuffle(range(12), plan, 7).rows(3, 0, 12).tolist() == [9, 7, 10, 5, 8, 0, 3, 1, 11, 4, 2, 6]
    assert FullShuffle(range(10**10), Schedule(10**10, 3), 0).rows(0, 0, 3).tolist() == [
        4228980991,
        3908831774,
        5699423797,
    ]
    assert WindowShuffle(range(12), plan, 0, edges, 4).rows(0, 0, 12).tolist() == [
        2,
        11,
        6,
        7,
        10,
        3,
        8,
        0,
        9,
        4,
        1,
        5,
    ]
    assert WindowShuffle(range(12), plan, 0, edges, 4, exact=True).rows(1, 0, 12).tolist() == [
        6,
        4,
        8,
        1,
        9,
        5,
        0,
        7,
        10,
        11,
        2,
        3,
    ]
    second = Schedule(12, 6, False, 1, 2)
    assert WindowShuffle(range(12), second, 0, edges, 2).rows(0, 0, 12).tolist() == [10, 11, 9, 5, 4, 8]
