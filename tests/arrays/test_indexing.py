"""An index on several axes: numpy's answer, from little more than the bytes that it returns."""

import tracemalloc

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import keras_bigdata as kbd
from keras_bigdata.arrays import disk_array
from keras_bigdata.formats import shard, strided
from keras_bigdata.storage.stats import io_stats


def npy(folder, values, **options):
    for number, part in enumerate(np.array_split(values, 3)):
        np.save(folder / f"{number}.npy", np.array(part, **options))
    return kbd.open_array(folder / "*.npy")


def samples_last(folder, values):
    np.save(folder / "a.npy", np.moveaxis(values, 0, -1).copy())
    return kbd.open_array(folder / "a.npy", sample_axis=-1)


def npz(folder, values, save):
    save(folder / "a.npz", x=values)
    return kbd.open_array(folder / "a.npz")


def hdf5(folder, values, axis=0, written=slice(None), **options):
    stored = np.moveaxis(values, 0, axis)
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", stored.shape, stored.dtype, **options)[written] = stored[written]
    return kbd.open_array(folder / "a.h5", sample_axis=axis)


def stack(folder, values):
    for number, sample in enumerate(values):
        np.save(folder / f"{number}.npy", sample)
    return kbd.open_array(folder, stack=True)


def stacked_keys(folder, values, **options):
    with h5py.File(folder / "a.h5", "w") as file:
        for number, sample in enumerate(values):
            file.create_dataset(f"s/{number}", data=sample, **options)
    return kbd.open_array(folder / "a.h5", "s", stack=True)


def memmap_view(folder, values):
    wide = np.repeat(values[:, ::-1], 2, axis=-1)
    np.save(folder / "a.npy", wide)
    return kbd.open_array(np.load(folder / "a.npy", mmap_mode="r")[:, ::-1, ..., ::2])


def field(folder, values):
    records = np.zeros(len(values), [("id", "u1"), ("x", values.dtype, values.shape[1:])])
    records["x"] = values
    np.save(folder / "a.npy", records)
    return kbd.open_array(folder / "a.npy", "x")


def series(folder, values):
    np.save(folder / "a.npy", np.concatenate([values.reshape(-1, *values.shape[2:]), values[0, :1]]))
    return kbd.windows(folder / "a.npy", values.shape[1], stride=values.shape[1])[0]


def chunks(values):
    return tuple(max(size // 4, 2) for size in values.shape)


READ_IN_PART = {
    "npy": npy,
    "big-endian": lambda folder, values: npy(folder, values, dtype=">i4"),
    "fortran": lambda folder, values: npy(folder, values, order="F"),
    "samples last": samples_last,
    "stored npz": lambda folder, values: npz(folder, values, np.savez),
    "hdf5": hdf5,
    "chunks": lambda folder, values: hdf5(folder, values, chunks=chunks(values)),
    "chunks of a row": lambda folder, values: hdf5(folder, values, chunks=(1, *values.shape[1:])),
    "gzip": lambda folder, values: hdf5(
        folder, values, chunks=chunks(values), compression="gzip", shuffle=True
    ),
    "gzip, samples in the middle": lambda folder, values: hdf5(
        folder, values, 1, chunks=True, compression="gzip"
    ),
    "lzf": lambda folder, values: hdf5(folder, values, chunks=chunks(values), compression="lzf"),
    "stack": stack,
    "stacked chunks": lambda folder, values: stacked_keys(folder, values, chunks=chunks(values)[1:]),
    "memmap view": memmap_view,
    "field": field,
    "windows": series,
}
LAYOUTS = {
    **READ_IN_PART,
    "deflated npz": lambda folder, values: npz(folder, values, np.savez_compressed),
    "gzip rows": lambda folder, values: hdf5(
        folder, values, chunks=(3, *values.shape[1:]), compression="gzip"
    ),
    "memory": lambda folder, values: kbd.open_array(values),
}
SMALL = np.arange(7 * 5 * 6 * 9, dtype="int32").reshape(7, 5, 6, 9)


@st.composite
def indices(draw):
    """A basic index, in which any one or two axes may be taken by integers or a mask."""
    basic = draw(arrays.basic_indices(SMALL.shape, min_dims=0, allow_newaxis=True))
    if draw(st.booleans()):
        return basic if isinstance(basic, tuple) else (basic,)
    index = [draw(st.slices(size) | st.integers(-size, size - 1)) for size in SMALL.shape]
    for axis in draw(st.sets(st.integers(0, 3), min_size=1, max_size=2)):
        size = SMALL.shape[axis]
        numbers = st.integers(-size, size - 1)
        mask = st.permutations([True] * 3 + [False] * (size - 3))
        index[axis] = draw(mask | arrays.arrays(int, st.sampled_from([3, (2, 1), (2, 3)]), elements=numbers))
    return tuple(index)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_index_gives_what_numpy_gives(tmp_path, layout):
    array = LAYOUTS[layout](tmp_path, SMALL)

    @settings(max_examples=30)
    @given(indices(), st.sampled_from([64, 1 << 22]))
    def check(index, slab):
        with pytest.MonkeyPatch.context() as patch:
            # Rows this small would be read whole.
            patch.setattr(disk_array, "PAGE", 0)
            for module in (disk_array, shard, strided):
                patch.setattr(module, "SLAB_BYTES", slab)
            np.testing.assert_array_equal(array[index], SMALL[index], strict=True)
        np.testing.assert_array_equal(array[index], SMALL[index], strict=True)

    check()


@pytest.mark.parametrize(
    "index",
    [
        np.s_[:, SMALL[0, :, :, 0] % 4 == 0],
        np.s_[SMALL[:, :, 0, 0] % 4 == 0, 2:],
        np.s_[1, ..., [0, 8], None],
        np.s_[[1, 4], :, :, ..., [0, 8]],
        np.s_[2, True, 1],
        np.s_[:, []],
        np.s_[1, 2, 3, 4],
        np.s_[1, 2, 3, 4, ...],
        (),
    ],
)
def test_the_corners_of_numpys_rules(tmp_path, index):
    found, expected = npy(tmp_path, SMALL)[index], SMALL[index]
    assert type(found) is type(expected)
    np.testing.assert_array_equal(found, expected, strict=True)


@pytest.mark.parametrize(
    "index",
    [np.s_[0, 5], np.s_[7, 0], np.s_[0, 0, 0, 0, 0], np.s_[..., 0, ...], np.s_[:, [True]], np.s_[0, 0.5]],
)
def test_an_index_that_numpy_refuses_is_refused(tmp_path, index):
    for array in (SMALL, npy(tmp_path, SMALL)):
        with pytest.raises(IndexError):
            array[index]


def test_chunks_that_were_never_written_read_as_the_fill_value(tmp_path):
    values = np.ones((4, 80, 80), "int32")
    with pytest.warns(UserWarning, match="never written"):
        array = hdf5(tmp_path, values, written=np.s_[:, :40], chunks=(2, 20, 20), fillvalue=9)
    assert array[1, 38:42, 5].tolist() == [1, 1, 9, 9]


def bytes_to_read(array, index):
    before = io_stats().bytes_read
    array[index]
    return io_stats().bytes_read - before


@pytest.mark.parametrize("layout", READ_IN_PART)
def test_a_corner_of_a_sample_costs_a_small_share_of_it(tmp_path, layout):
    values = np.random.default_rng(0).integers(0, 1 << 30, (6, 300, 300), dtype="int32")
    array = READ_IN_PART[layout](tmp_path, values)
    assert np.array_equal(array[0, -4:, -4:], values[0, -4:, -4:])
    compressed = layout.startswith(("gzip", "lzf"))
    assert 0 < bytes_to_read(array, np.s_[4, :4, :4]) < values[0].nbytes / (5 if compressed else 20)


def test_a_decoded_chunk_serves_later_boxes(tmp_path):
    array = READ_IN_PART["gzip"](tmp_path, np.arange(8 * 80 * 80, dtype="int32").reshape(8, 80, 80))
    costs = [
        bytes_to_read(array, index) for index in (np.s_[0, :4, :4], np.s_[1, 5:20, 9], np.s_[1, 5:21, 9])
    ]
    assert costs[0] > 0 and costs[1] == 0 and costs[2] > 0


@pytest.mark.parametrize(
    "index", [np.s_[:, 0, 0], np.s_[..., 3, 3], np.s_[:, [0, 1, 999], -1], np.s_[::-1, 0]]
)
def test_a_column_of_a_large_file_is_read_in_flat_memory(tmp_path, index):
    with open(tmp_path / "video.dat", "wb") as file:
        file.truncate(300 * 1000 * 1000)
    array = kbd.open_array(tmp_path / "video.dat", dtype="uint8", shape=(-1, 1000, 1000))
    tracemalloc.start()
    try:
        assert len(array[index]) == 300
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()
