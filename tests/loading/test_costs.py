"""Views whose cost shows only as they are read: long samples, balanced passes and scattered rows."""

import re
import time
import tracemalloc

import h5py
import numpy as np
import pytest

import keras_bigdata as kbd
from keras_bigdata.loading.pipeline import pipeline_of
from keras_bigdata.order.balance import Balance
from tests.loading.rows import numbered, served

ROWS = 8000


@pytest.mark.parametrize("options", [{}, {"transform": lambda x, y: (x, y)}, {"shuffle": "window"}])
def test_long_samples_late_in_a_pass_stay_within_memory(options):
    lengths = [20_000 if row > ROWS // 2 and row % 32 == 0 else 2 for row in range(ROWS)]
    samples, ones = np.empty(ROWS, object), np.ones(20_000, "float32")
    samples[:] = [ones[:length] for length in lengths]
    loader = kbd.Loader(
        samples, np.arange(ROWS), pad_to="longest", memory="20MB", **{"shuffle": False, **options}
    )
    tracemalloc.start()
    try:
        found = [pair for x, y in loader for pair in zip(y.tolist(), x.sum(axis=1).tolist(), strict=True)]
        assert tracemalloc.get_traced_memory()[1] < 40e6
    finally:
        tracemalloc.stop()
    assert sorted(found) == list(enumerate(lengths))


def test_padded_batches_beside_an_array_that_is_read_in_windows(compressed):
    samples = np.empty(ROWS, object)
    samples[:] = [np.ones(1 + row % 5) for row in range(ROWS)]
    loader = kbd.Loader(compressed, samples, pad_to="longest", memory="1MB", batch_size=7)
    rows = [(x[:, 0], y.sum(axis=1)) for x, y in loader]
    numbers, lengths = np.concatenate(rows, axis=1)
    assert sorted(numbers) == list(range(ROWS)) and (lengths == 1 + numbers % 5).all()


def test_the_readers_share_one_table_for_a_balanced_pass(monkeypatch):
    built, rows = [], Balance.rows

    def slowly(balance, seed, pass_number):
        built.append(pass_number)
        time.sleep(0.1)
        return rows(balance, seed, pass_number)

    labels = np.arange(2000) % 10 == 0
    expected = served(numbered(labels, workers=0).balanced())
    monkeypatch.setattr(Balance, "rows", slowly)
    assert served(numbered(labels, workers=8).balanced()).tolist() == expected.tolist()
    assert built == [0]


@pytest.fixture(scope="module")
def compressed(tmp_path_factory):
    """2 MB, in which each row starts with its number."""
    path = tmp_path_factory.mktemp("costs") / "x.h5"
    with h5py.File(path, "w") as file:
        values = np.arange(ROWS, dtype="int32")[:, None].repeat(64, axis=1)
        file.create_dataset("x", data=values, chunks=(50, 64), compression="gzip", compression_opts=0)
    return path


def times_read(view, path):
    served(view)
    return pipeline_of(view).stats.bytes_read / path.stat().st_size


JUMBLED = np.random.default_rng(0).permutation(ROWS)


@pytest.mark.parametrize(
    ("view", "memory"),
    [
        (lambda loader: loader.balanced(), "2.1MB"),
        (lambda loader: loader.with_options(shuffle=False).subset(JUMBLED[:2000]), "1MB"),
        (lambda loader: loader.subset(JUMBLED).split([0.8, 0.2], shuffle=False)[1], "1MB"),
    ],
)
def test_rows_that_each_cost_a_block_get_a_warning_whose_advice_works(compressed, view, memory):
    with pytest.warns(UserWarning, match=r"x\.h5.*block of 50 rows") as caught:
        view(kbd.Loader(compressed, np.arange(ROWS) % 2, memory=memory))
    advised = re.search(r'memory to "(\w+)"', str(caught[0].message))[1]
    assert times_read(view(kbd.Loader(compressed, np.arange(ROWS) % 2, memory=advised)), compressed) < 1.5


@pytest.mark.parametrize(
    "rows",
    [
        np.sort(JUMBLED[:2000]),
        np.arange(ROWS)[::-1],
        np.arange(ROWS).reshape(4, -1).T.ravel(),
        JUMBLED[JUMBLED < 1000],
    ],
)
def test_orders_that_decode_each_block_once_get_none(compressed, rows):
    assert times_read(kbd.Loader(compressed, memory="1MB", shuffle=False).subset(rows), compressed) < 1.5
