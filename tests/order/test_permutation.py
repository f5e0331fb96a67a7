import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from keras_bigdata.order.permutation import derive, permutation, permute
from keras_bigdata.storage import native


@given(st.integers(1, 100_000), st.integers(0, 2**64 - 1))
def test_it_is_a_permutation(n, key):
    assert np.array_equal(np.sort(permutation(n, key)), np.arange(n))


@pytest.mark.skipif(native.module is None, reason="built without the C module")
@pytest.mark.parametrize("n", [1, 2, 3, 17, 65_536, 65_537, 10**10, 2**62 + 3])
def test_c_and_numpy_agree(n, monkeypatch):
    places = np.random.default_rng(0).integers(0, n, 20_000)
    from_c = permute(places, n, derive(n))
    monkeypatch.setattr(native, "module", None)
    assert np.array_equal(from_c, permute(places, n, derive(n)))


@pytest.mark.parametrize("n", [3, 5, 10, 1000, 100_000])
def test_neighbours_land_independently(n):
    cells = min(n, 10)
    pairs = np.array([permute(np.arange(2), n, derive("test", key)) for key in range(3000)]) * cells // n
    counts = np.bincount(pairs[:, 0] * cells + pairs[:, 1], minlength=cells**2).reshape(cells, cells)
    possible = counts[~np.eye(cells, dtype=bool)] if n == cells else counts.ravel()
    assert stats.chisquare(possible).pvalue > 1e-3


def test_a_seed_does_not_replay_the_next_seed_one_pass_later():
    assert len({derive("full", seed, number) for seed in range(30) for number in range(30)}) == 900


def test_a_place_past_the_end_is_refused():
    with pytest.raises(IndexError):
        permute(np.array([10]), 10, 0)
