import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from keras_bigdata.order.balance import Balance


@given(
    st.lists(st.tuples(st.integers(1, 25), st.integers(0, 40)), min_size=1, max_size=4), st.integers(0, 99)
)
def test_no_row_comes_again_before_its_whole_class_has_come(classes, seed):
    sizes, draws = zip(*classes, strict=True)
    labels = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    balance = Balance(range(100, 100 + len(labels)), labels, draws)
    passes = [balance.rows(seed, number) - 100 for number in range(6)]
    for label, size in enumerate(sizes):
        own = [rows[labels[rows] == label] for rows in passes]
        assert {len(rows) for rows in own} == {draws[label]}
        for run in [*own, np.concatenate(own)]:
            for start in range(0, len(run), size):
                lap = run[start : start + size]
                assert len(set(lap)) == len(lap)


def test_classes_are_mixed_anew_in_each_pass():
    labels = np.repeat([0, 1], [9900, 100])
    balance = Balance(range(10_000), labels, [5000, 5000])
    first, second = labels[balance.rows(0, 0)], labels[balance.rows(0, 1)]
    assert 0.45 < np.mean(first == second) < 0.55
    assert np.abs(first.reshape(-1, 200).mean(axis=1) - 0.5).max() < 0.15


def test_the_description_tells_other_labels_and_shares_apart():
    def describe(labels, draws):
        return Balance(range(4), np.array(labels), draws).describe()

    assert describe([0, 0, 0, 1], [2, 2]) == describe([0, 0, 0, 1], [2, 2])
    assert describe([0, 0, 0, 1], [2, 2]) != describe([0, 0, 1, 0], [2, 2])
    assert describe([0, 0, 0, 1], [2, 2]) != describe([0, 0, 0, 1], [3, 1])


def test_the_order_that_a_seed_gives_never_changes():
    balance = Balance(range(10), np.repeat([0, 1], [8, 2]), [5, 5])
    assert [balance.rows(3, number).tolist() for number in (0, 1)] == [
        [5, 8, 9, 0, 1, 8, 9, 8, 3, 6],
        [7, 2, 9, 8, 4, 3, 9, 8, 9, 1],
    ]
