"""What is held at once, and how often a block is read."""

import gc
import threading
import tracemalloc
import weakref
from itertools import islice

import h5py
import numpy as np
import psutil
import pytest

import keras_bigdata as kbd
from keras_bigdata.formats import strided
from keras_bigdata.loading.pipeline import pipeline_of
from keras_bigdata.loading.row_cache import RowBuffer
from keras_bigdata.order import window_shuffle
from keras_bigdata.storage import decoded
from tests.loading.samples import flat, ids, table, write_gzip, write_shards

ROWS, MEMORY = 32_000, 400_000


@pytest.fixture(scope="module")
def gzip(tmp_path_factory):
    return write_gzip(tmp_path_factory.mktemp("budget") / "data.h5", ROWS, 16, 64)


def windowed(path, **options):
    return kbd.Loader(kbd.open_array(path, "x"), np.arange(ROWS) * 10, memory=MEMORY, **options)


def stored_bytes(path):
    with h5py.File(path) as file:
        return file["x"].id.get_storage_size()


def bytes_read(loader):
    return pipeline_of(loader).stats.bytes_read


@pytest.fixture
def held_bytes(monkeypatch):
    """At each load, the size of all the windows that are alive and have been loaded into."""
    sizes, alive, read = [], weakref.WeakSet(), RowBuffer._read
    counting = threading.Lock()

    def watched(held, ranges):
        with counting:
            alive.add(held)
            sizes.append(sum(each.values.nbytes for each in alive))
        read(held, ranges)

    monkeypatch.setattr(RowBuffer, "_read", watched)
    return sizes


def peak_bytes(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("options", [{}, {"workers": 4, "transform": lambda x, y: (x, y)}])
def test_a_batch_that_spans_many_windows_holds_few_of_them(gzip, held_bytes, options):
    sparse = windowed(gzip, batch_size=150, **options).subset(range(0, ROWS, 64))
    assert sorted(flat(sparse)) == list(range(0, ROWS, 64))
    assert max(held_bytes) <= MEMORY * 3 // 4
    assert bytes_read(sparse) == stored_bytes(gzip)


@pytest.mark.parametrize("options", [{}, {"workers": 4, "transform": lambda x, y: (x, y)}])
def test_files_that_fill_the_memory_are_freed_before_the_next_are_loaded(tmp_path, held_bytes, options):
    x, _ = write_shards(tmp_path, [1001] * 8, 64)
    loader = kbd.Loader(x, np.arange(8008) * 10, mix_files=2, memory="700kB", **options)
    assert sorted(flat(loader)) == list(range(8008))
    assert max(held_bytes) == 2 * 1001 * 256


def test_two_views_side_by_side_share_the_room_for_windows(gzip, held_bytes):
    whole = windowed(gzip, batch_size=100)
    views = [whole.shard(rank, 2) for rank in range(2)]
    rows = [row for pair in zip(*views, strict=True) for row in flat(pair)]
    assert sorted(rows) == list(range(ROWS))
    assert max(held_bytes) <= MEMORY * 3 // 4
    assert sum(map(bytes_read, views)) < 1.01 * stored_bytes(gzip)


def test_views_that_rest_between_epochs_do_not_pile_up_windows(gzip, held_bytes):
    whole = windowed(gzip, steps_per_epoch=30, workers=0)
    views = [whole.with_options(seed=seed) for seed in range(6)]
    for view in views:
        assert len(set(flat(view))) == 30 * 32
    assert max(held_bytes) <= MEMORY * 3 // 4
    assert ids(views[0]) == [views[0].indices(i).tolist() for i in range(30)]


def test_short_epochs_and_indexing_after_a_loop_decode_each_block_once(gzip):
    loader = windowed(gzip, steps_per_epoch=25, batch_size=128)
    assert sorted(row for _ in range(10) for row in flat(loader)) == list(range(ROWS))
    assert bytes_read(loader) == stored_bytes(gzip)
    whole = loader.with_options(steps_per_epoch=None)
    assert sorted(flat(whole[i] for i in range(len(whole)))) == list(range(ROWS))
    assert bytes_read(whole) == stored_bytes(gzip)


def test_file_order_decodes_each_block_once_after_windows_have_filled_the_memory(tmp_path):
    paths = [write_gzip(tmp_path / f"{number}.h5", 4000, 16, 1000) for number in range(4)]
    mixed = kbd.Loader(kbd.open_array(paths, "x"), mix_files=2, memory="700kB", batch_size=30)
    in_order = mixed.with_options(shuffle=False, mix_files=None)
    for view in (mixed, in_order, mixed):
        before = bytes_read(view)
        assert sum(len(x) for (x,) in view) == 16_000
        assert bytes_read(view) - before == sum(map(stored_bytes, paths))


def test_the_queue_counts_batches_at_their_padded_size(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        rows = file.create_dataset("x", (600,), h5py.vlen_dtype("float32"))
        rows[:] = [np.arange(1 + row % 3, dtype="float32") for row in range(600)]
    loader = kbd.Loader(tmp_path / "a.h5", batch_size=2, pad_to=25_000, memory="8MB")
    assert peak_bytes(lambda: [len(x) for (x,) in loader]) < 8e6


def test_the_queue_counts_what_tiny_batches_cost(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.zeros(4_000_000, "uint8"), chunks=(100_000,), compression="gzip")
    loader = kbd.Loader(tmp_path / "a.h5", batch_size=1, shuffle=False, memory="2MB")
    assert peak_bytes(lambda: sum(1 for _ in islice(loader, 20_000))) < 2e6


def test_a_transform_that_enlarges_batches_still_sees_each_once():
    seen = []

    def enlarge(x):
        seen.append(int(x[0]))
        return np.zeros(1_000_000 if x[0] >= 5 else 1, "uint8")

    loader = kbd.Loader(
        np.arange(40), batch_size=1, shuffle=False, transform=enlarge, workers=4, memory="4MB"
    )
    with loader:
        assert len(list(loader)) == 40
    assert sorted(seen) == list(range(40))


def test_a_loader_whose_transform_refers_to_it_is_collected():
    class Scaled(kbd.Loader):
        def __init__(self):
            super().__init__(table(10), transform=self.scale, workers=0)

        def scale(self, x):
            return 2 * x

    loader = Scaled()
    assert len(list(loader)) == 1
    known = weakref.ref(loader)
    del loader
    gc.collect()
    assert known() is None


def test_a_dropped_loader_leaves_no_hdf5_file_open(tmp_path):
    def is_open():
        gc.collect()
        return any(file.path == str(path.resolve()) for file in psutil.Process().open_files())

    path = write_gzip(tmp_path / "a.h5", 100, 4, 10)
    loader = kbd.Loader(kbd.open_array(path, "x"), kbd.open_array(path, "y"), workers=0)
    assert len(flat(loader)) == 100 and is_open()
    del loader
    assert not is_open()


@pytest.fixture
def few_checkpoints(monkeypatch):
    """The deflated streams of a large data set, at a thirtieth of the count and a sixteenth of the spacing."""
    monkeypatch.setattr(decoded, "MAX_CHECKPOINTS", 48)
    monkeypatch.setattr(window_shuffle, "_CHECKPOINTS", 32)
    for name in ("_BLOCK", "_SMALL_BLOCK"):
        monkeypatch.setattr(strided, name, 1 << 16)
    gc.collect()


@pytest.mark.parametrize("width", [4096, 65536])
def test_window_blocks_start_at_the_checkpoints_that_are_kept(tmp_path, few_checkpoints, width):
    x = np.random.default_rng(0).integers(0, 256, (2, (128 << 16) // width, width), "uint8")
    for number, part in enumerate(x):
        np.savez_compressed(tmp_path / f"part_{number}.npz", x=part)
    size = sum(path.stat().st_size for path in tmp_path.iterdir())
    loader = kbd.Loader(tmp_path, memory="60MB", batch_size=16)
    assert pipeline_of(loader).plan.width >= 28
    list(loader)
    before = bytes_read(loader)
    loader.close()
    for index, (batch,) in enumerate(loader):
        assert np.array_equal(batch, x.reshape(-1, width)[loader.indices(index)])
    assert bytes_read(loader) - before < 1.1 * size


def test_deflated_data_far_too_large_for_its_checkpoints_is_a_warning_whose_advice_works(
    tmp_path, few_checkpoints
):
    np.savez_compressed(tmp_path / "a.npz", x=np.zeros((4096, 4096), "uint8"))
    with pytest.warns(UserWarning, match=r"a\.npz is too large.*4 times its size") as caught:
        kbd.Loader(tmp_path / "a.npz", memory="8MB")
    kbd.Loader(tmp_path / "a.npz", memory=str(caught[0].message).split('"')[1])


def retained_bytes(action):
    """What is still allocated after `action`, while its result lives."""
    gc.collect()
    tracemalloc.start()
    try:
        result = action()
        gc.collect()
        return tracemalloc.get_traced_memory()[0], result
    finally:
        tracemalloc.stop()


def test_a_view_that_pads_shares_the_rows_in_ram(tmp_path):
    loader = kbd.Loader(*write_shards(tmp_path, [500, 500], 64))
    padded = loader.with_options(pad_to="longest")
    assert flat(loader) == flat(padded)
    assert bytes_read(loader) > 256_000 and bytes_read(padded) == 0


def test_a_loader_leaves_no_block_in_its_arrays_own_cache(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        one_hot = np.eye(100, dtype="float32")[np.arange(20_000) % 100]
        file.create_dataset("y", data=one_hot, chunks=(1500, 100), compression="gzip")
    y = kbd.open_array(tmp_path / "a.h5")

    def read_labels():
        loader = kbd.Loader(np.zeros(20_000), y, shuffle=False, class_names="infer", memory=1000)
        parts = loader.split([0.5, 0.5], stratify=True)
        return parts, parts[0].class_weights(), kbd.statistics(y, verbose=False)

    read_labels()
    y.close()
    assert retained_bytes(read_labels)[0] < 1500 * 400


def test_indexing_an_array_that_a_loader_reads_stays_within_its_memory(gzip):
    x = kbd.open_array(gzip, "x")
    x[0]

    def index_each_block():
        return [int(x[row][0]) for row in range(0, ROWS, 64)][-1]

    with kbd.Loader(x, memory=MEMORY) as loader:
        size, last = retained_bytes(index_each_block)
        assert size < MEMORY and last == ROWS - 64
    del loader
    assert retained_bytes(index_each_block)[0] > ROWS * 64
