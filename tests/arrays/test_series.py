import pickle

import h5py
import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import keras_bigdata as kbd
from keras_bigdata.storage.stats import io_stats
from tests.loading.rows import save_parts


def by_hand(parts, length, stride, horizon):
    starts = [(part, first) for part in parts for first in range(0, len(part) - length - horizon + 1, stride)]
    x = np.array([part[first : first + length] for part, first in starts])
    return x, np.array([part[first + length - 1 + horizon] for part, first in starts])


def store(folder, parts, layout):
    paths = [folder / f"part_{number}" for number in range(len(parts))]
    for path, part in zip(paths, parts, strict=True):
        if layout in ("gzip", "row chunks"):
            with h5py.File(path, "w") as file:
                chunks = (4 if layout == "gzip" else 1, 2)
                file.create_dataset("s", data=part, chunks=chunks, maxshape=(None, 2), compression="gzip")
            continue
        if layout == "field":
            table = np.zeros(len(part), [("time", "i8"), ("s", "f4", (2,))])
            table["s"] = part
        with path.open("wb") as stream:
            np.save(stream, table if layout == "field" else part.astype(">f4" if layout == "big" else "f4"))
    return kbd.open_array(paths, "s" if layout == "field" else None)


def touched(loader):
    """The rows of the series that a loader's windows and targets hold."""
    return {int(value) for batch in loader for item in batch for value in item.ravel()}


def test_files_of_7_12_and_3_rows_give_9_windows(tmp_path):
    paths = save_parts(tmp_path, [7, 12, 3])
    x, y = kbd.windows(paths, 5)
    assert x.shape == (9, 5)
    assert y[:].tolist() == [5, 6, *range(12, 19)]
    assert x.locate(2) == (paths[1], 0)


@pytest.mark.parametrize("layout", ["npy", "big", "field", "gzip", "row chunks"])
@settings(max_examples=12)
@given(
    st.lists(st.integers(0, 30), min_size=1, max_size=3),
    st.integers(1, 7),
    st.integers(1, 9),
    st.integers(0, 3),
)
def test_windows_equal_slices_of_each_file(tmp_path_factory, layout, sizes, length, stride, horizon):
    assume(max(sizes) >= length + horizon)
    rng = np.random.default_rng(0)
    parts = [rng.random((size, 2), np.float32) for size in sizes]
    lazy = kbd.windows(
        store(tmp_path_factory.mktemp("s"), parts, layout), length, stride=stride, horizon=horizon
    )
    expected = by_hand(parts, length, stride, horizon)
    rows = rng.integers(0, len(expected[0]), 20)
    for array, values in zip(pickle.loads(pickle.dumps(lazy)), expected, strict=True):
        np.testing.assert_array_equal(array[:], values)
        np.testing.assert_array_equal(array[rows], values[rows])
    with kbd.Loader(*lazy, batch_size=8) as loader:
        for number in range(len(loader)):
            for got, values in zip(loader[number], expected, strict=True):
                np.testing.assert_array_equal(got, values[loader.indices(number)])


@pytest.mark.parametrize("form", ["memory", "files"])
def test_targets_may_be_one_array_or_partner_files(tmp_path, form):
    series, targets = save_parts(tmp_path / "x", [7, 12, 3]), save_parts(tmp_path / "y", [7, 12, 3])[::-1]
    x, y = kbd.windows(series, 3, stride=2, horizon=2, targets=np.arange(22) if form == "memory" else targets)
    ((windows, answers),) = kbd.Loader(x, y)
    assert sorted(answers) == [4, 6, 11, 13, 15, 17]
    np.testing.assert_array_equal(windows[:, -1] + 2, answers)


@pytest.mark.parametrize(("stride", "horizon"), [(1, 1), (3, 4)])
def test_one_file_equals_keras(stride, horizon):
    import keras

    series = np.random.default_rng(0).random((50, 2), np.float32)
    dataset = keras.utils.timeseries_dataset_from_array(
        series[:-horizon], series[4 + horizon :], 5, sequence_stride=stride, batch_size=8
    )
    loader = kbd.Loader(*kbd.windows(series, 5, stride=stride, horizon=horizon), batch_size=8, shuffle=False)
    for ours, theirs in zip(loader, dataset.as_numpy_iterator(), strict=True):
        np.testing.assert_array_equal(ours[0], theirs[0])
        np.testing.assert_array_equal(ours[1], theirs[1])


def test_a_pickle_does_not_hold_the_windows():
    series = np.zeros((1000, 8))
    assert len(pickle.dumps(kbd.windows(series, 100))) < 1.2 * series.nbytes


def test_a_compressed_series_larger_than_memory_is_read_about_twice_a_pass(tmp_path):
    with h5py.File(tmp_path / "s.h5", "w") as file:
        series = np.random.default_rng(0).random((64_000, 16))
        file.create_dataset("s", data=series, chunks=(64, 16), compression="gzip", compression_opts=1)
    loader = kbd.Loader(
        *kbd.windows(tmp_path / "s.h5", 32, stride=4), batch_size=512, memory="6MB", workers=0
    )
    before = io_stats().bytes_read
    assert sum(len(x) for x, _ in loader) == 15_992
    assert 0.9 < (io_stats().bytes_read - before) / (tmp_path / "s.h5").stat().st_size < 3.2


@pytest.mark.parametrize(("stride", "gap"), [(1, 0), (2, 0), (1, 4)])
def test_a_chronological_split_drops_just_the_overlap(stride, gap):
    loader = kbd.Loader(*kbd.windows(np.arange(200), 10, stride=stride, horizon=2))
    train, val, test = map(touched, loader.split([0.6, 0.2, 0.2], shuffle=False, gap=gap))
    assert min(val) - max(train) == min(test) - max(val) == 1 + gap * stride


def test_a_cut_between_files_drops_nothing(tmp_path):
    parts = kbd.Loader(*kbd.windows(save_parts(tmp_path, [20, 20]), 5)).split([0.5, 0.5], shuffle=False)
    assert [touched(part) for part in parts] == [set(range(20)), set(range(20, 40))]


def test_shuffled_splits_and_folds_keep_each_series_whole(tmp_path):
    x, y = kbd.windows(save_parts(tmp_path, [20, 3, 25, 20, 30]), 5)
    loader, owners = kbd.Loader(x, y), np.repeat([0, 1, 1, 2], [15, 20, 15, 25])
    pairs = [loader.split([0.7, 0.3], groups="file"), *loader.folds(3, groups="file")]
    for train, val in [*pairs, loader.split([0.7, 0.3], groups=owners)]:
        assert touched(train).isdisjoint(touched(val))
        assert len(touched(train) | touched(val)) == 95


def test_a_split_that_would_leak_is_refused(tmp_path):
    x, y = kbd.windows(save_parts(tmp_path, [25, 25]), 5)
    loader = kbd.Loader({"extra": np.zeros(40), "past": x}, y)
    for leak in (
        lambda: loader.split([0.5, 0.5]),
        lambda: loader.subset(range(30)).split([0.5, 0.5]),
        lambda: loader.folds(2),
        lambda: loader.split([0.5, 0.5], groups=np.arange(40) // 5),
    ):
        with pytest.raises(ValueError, match='groups="file"'):
            leak()
    loader = kbd.Loader(x, y)
    kbd.save_split(tmp_path / "s.csv", train=loader.subset(range(10)), val=loader.subset(range(12, 40)))
    with pytest.raises(ValueError, match="overlap"):
        loader.split_by(tmp_path / "s.csv")


def test_windows_that_share_no_row_may_be_shuffled():
    train, val = kbd.Loader(*kbd.windows(np.arange(60), 5, stride=6)).split([0.5, 0.5])
    assert touched(train) == set(range(60)) - touched(val)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"length": 0}, "length=0"),
        ({"length": 2.5}, "length=2.5"),
        ({"length": 3, "stride": 0}, "stride=0"),
        ({"length": 3, "horizon": -1}, "horizon=-1"),
        ({"length": 10}, "has 10 rows.*needs 11"),
        ({"length": 3, "targets": np.arange(9)}, "9 rows"),
    ],
)
def test_windows_that_cannot_be_made(options, message):
    with pytest.raises(ValueError, match=message):
        kbd.windows(np.arange(10), **options)
