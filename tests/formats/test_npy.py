import pickle

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from keras_bigdata import DataError
from keras_bigdata.formats import npy
from keras_bigdata.formats.strided import ContiguousShard
from keras_bigdata.storage.locations import open_source
from keras_bigdata.storage.stats import io_stats
from tests.formats.numpy_helpers import (
    DTYPES,
    RECORD,
    assert_same,
    npy_bytes,
    read,
    rows_of,
    sample,
    shard_of,
)

WRITERS = {
    "a.npy": np.save,
    "stored.npz": np.savez,
    "deflated.npz": np.savez_compressed,
    "dict.npy": lambda path, array: np.save(path, {"x": array}),
    **{f"{n}.pkl": lambda path, array, n=n: path.write_bytes(pickle.dumps(array, n)) for n in range(6)},
}


@settings(max_examples=400)
@given(
    name=st.sampled_from(sorted(WRITERS)),
    shape=st.lists(st.sampled_from([0, 1, 1, 2, 3, 5, 7, 12]), min_size=1, max_size=4),
    dtype=st.sampled_from(DTYPES),
    data=st.data(),
)
def test_any_layout_equals_numpy(tmp_path_factory, name, shape, dtype, data):
    array = sample(shape, dtype).transpose(data.draw(st.permutations(range(len(shape)))))
    path = tmp_path_factory.getbasetemp() / f"layout_{name}"
    WRITERS[name](path, array)
    axis = data.draw(st.none() | st.integers(-len(shape), len(shape) - 1))
    expected = array[None] if axis is None else np.moveaxis(array, axis, 0)
    start = data.draw(st.integers(0, len(expected)))
    stop = data.draw(st.integers(start, len(expected)))
    shard = shard_of(path, sample_axis=axis)
    assert shard.shape == expected.shape
    assert_same(rows_of(shard, start, stop), expected[start:stop])


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
@pytest.mark.parametrize("shape", [(40_000, 9), (30, 90, 120), (3, 5, 20_000)])
def test_large_fortran_arrays_are_read_block_by_block(tmp_path, save, shape):
    array = np.asfortranarray(sample(shape, ">f4"))
    path = tmp_path / ("a.npy" if save is np.save else "a.npz")
    save(path, array)
    for axis in range(array.ndim):
        shard, expected = shard_of(path, sample_axis=axis), np.moveaxis(array, axis, 0)
        for start, stop in [(len(shard) - 2, len(shard)), (1, 2), (0, len(shard))]:
            assert_same(rows_of(shard, start, stop), expected[start:stop])


def test_a_block_of_a_fortran_array_costs_only_its_own_bytes(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((100_000, 10), "f4", order="F"))
    shard = shard_of(tmp_path / "a.npy")
    before = io_stats().bytes_read
    block = rows_of(shard, 0, shard.block_rows)
    assert io_stats().bytes_read - before == block.nbytes < 1 << 20


@pytest.mark.parametrize("dtype", [RECORD, np.dtype([*RECORD.descr, ("wide", "f8", 40)], align=True)])
@pytest.mark.parametrize("shape", [(9,), (9, 2)])
@pytest.mark.parametrize("name", ["a.npy", "deflated.npz"])
def test_fields_of_compound_rows(tmp_path, dtype, shape, name):
    array = sample(shape, dtype)
    WRITERS[name](tmp_path / name, array)
    table = "arr_0/" if name.endswith("z") else ""
    assert_same(read(tmp_path / name, f"{table}at"), array["at"])
    assert_same(read(tmp_path / name, f"{table}inner/name"), array["inner"]["name"])
    with pytest.raises(DataError, match=r"no field 'nope'.*'id', 'at', 'inner'"):
        read(tmp_path / name, f"{table}nope")


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_header_versions(tmp_path, version):
    array = sample(4, [("温度" if version[0] == 3 else "it's é 1L", "f4"), ("n", "i2")])
    with open(tmp_path / "a.npy", "wb") as out:
        np.lib.format.write_array(out, array, version)
    assert_same(read(tmp_path / "a.npy"), array)


def test_python_2_header(tmp_path):
    header = "{'descr': [(u'a', '<i2', (2L,))], 'fortran_order': False, 'shape': (3L,), }"
    (tmp_path / "a.npy").write_bytes(npy_bytes(header, np.arange(6, dtype="<i2").tobytes()))
    assert read(tmp_path / "a.npy", "a").tolist() == [[0, 1], [2, 3], [4, 5]]


def test_file_written_by_matlab(public_files):
    path = public_files / "matlab_chelsea_uint8.npy"
    for axis in (0, 1, -1):
        assert_same(read(path, sample_axis=axis), np.moveaxis(np.load(path), axis, 0))


def test_a_62_gib_file_opens_from_its_header(tmp_path):
    header = npy_bytes("{'descr': '|u1', 'fortran_order': False, 'shape': (7390, 60, 224, 224, 3), }")
    with open(tmp_path / "a.npy", "wb") as out:
        out.write(header)
        out.truncate(len(header) + 7390 * 60 * 224 * 224 * 3)
    before = io_stats().bytes_read
    shard = shard_of(tmp_path / "a.npy")
    assert isinstance(shard, ContiguousShard) and (len(shard), shard.offset) == (7390, len(header))
    assert io_stats().bytes_read - before < 4096


def header(descr="'<f4'", shape="(2,)"):
    return f"{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}, }}"


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (npy_bytes(header(), bytes(7)), "truncated.*8 bytes, and 7 follow"),
        (npy_bytes(header())[:30], "truncated within its header"),
        (npy_bytes(header(), bytes(12)), "longer than it should be"),
        (npy_bytes(header(), bytes(8)) * 2, "several arrays"),
        (npy_bytes(header(shape=f"({10**15}, 9)")), "truncated"),
        (npy_bytes(header(shape=f"({10**15}, 0)")), "no array has shape"),
        (npy_bytes(header(shape="(-1,)")), "no array has shape"),
        (
            npy_bytes(header(str([(name, "V858993460") for name in "abcde"])), bytes(8)),
            "not a valid|truncated",
        ),
        (npy_bytes(header("'|S0'")), "no array has type"),
        (npy_bytes(header("__import__('os').getcwd()")), "cannot be understood"),
        (npy_bytes(header("[" * 20_000)), "cannot be understood"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff{}", "claims a header of 4,294,967,295 bytes"),
        (npy_bytes(header(), bytes(8), version=9), "version, 9.0"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_files_are_refused_with_name_and_cause(tmp_path, content, cause):
    (tmp_path / "bad.npy").write_bytes(content)
    with pytest.raises(DataError, match=rf"bad\.npy.*({cause})"):
        read(tmp_path / "bad.npy")


def test_a_truncated_file_still_has_a_valid_header_and_raw_bytes_have_none(tmp_path):
    (tmp_path / "cut.npy").write_bytes(npy_bytes(header(), bytes(3)))
    (tmp_path / "raw.npy").write_bytes(npy.MAGIC + bytes(range(200)))
    assert npy.is_valid(open_source(tmp_path / "cut.npy")) and not npy.is_valid(
        open_source(tmp_path / "raw.npy")
    )


def test_a_scalar_a_wrong_axis_and_a_needless_key_are_explained(tmp_path):
    np.save(tmp_path / "one.npy", 7)
    np.save(tmp_path / "a.npy", np.zeros((2, 3)))
    assert read(tmp_path / "one.npy", sample_axis=None).tolist() == [7]
    with pytest.raises(DataError, match="single value"):
        read(tmp_path / "one.npy")
    with pytest.raises(DataError, match="no sample_axis=2"):
        read(tmp_path / "a.npy", sample_axis=2)
    with pytest.raises(DataError, match="Leave the key out"):
        read(tmp_path / "a.npy", "x")
