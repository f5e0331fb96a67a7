"""Many files of any format as one array."""

import pickle
import warnings

import h5py
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import keras_bigdata as kbd
from tests.arrays.helpers import one_pass, save


def write(path, form, values):
    if form in ("npz", "deflated"):
        with open(path, "wb") as file:
            (np.savez if form == "npz" else np.savez_compressed)(file, x=values)
    elif form == "dict":
        save(path, {"x": values})
    else:
        chunks = tuple(max(1, size // 2) for size in values.shape)
        options = {"chunks": chunks, "compression": form} if form != "contiguous" and values.size else {}
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=values, **options)
    return path


SHARD = st.tuples(
    st.sampled_from(["npz", "deflated", "dict", "contiguous", None, "gzip", "lzf"]),
    st.integers(0, 9),
    st.sampled_from(["u1", ">i2", "<f4", ">f4", "<f2"]),
    st.sampled_from("CF"),
)


@settings(max_examples=80)
@given(st.lists(SHARD, min_size=1, max_size=4), st.lists(st.integers(1, 4), max_size=2), st.data())
def test_any_mix_of_shards_equals_their_concatenation(tmp_path_factory, shards, sample, data):
    rng, paths, parts = np.random.default_rng(0), [], []
    for number, (form, rows, dtype, order) in enumerate(shards):
        parts.append(rng.integers(0, 250, (rows, *sample)).astype(dtype, order=order))
        paths.append(write(tmp_path_factory.getbasetemp() / f"shard_{number}", form, parts[-1]))
    expected = np.concatenate([part for part in parts if len(part)] or parts[:1])
    array = kbd.open_array(paths, "x")
    assert (array.shape, array.dtype) == (expected.shape, expected.dtype.newbyteorder("="))
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(array))[:], expected)
    if len(expected):
        rows = data.draw(st.lists(st.integers(-len(expected), len(expected) - 1), max_size=12))
        np.testing.assert_array_equal(array[rows], expected[rows])
        places = [
            (str(path), row) for path, part in zip(paths, parts, strict=True) for row in range(len(part))
        ]
        assert [array.locate(row) for row in rows] == [places[row] for row in rows]
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*memory")
            x, y = one_pass(
                array, np.arange(len(array)), memory=data.draw(st.sampled_from([200, 2000, "1GB"]))
            )
        np.testing.assert_array_equal(x, expected)
        assert y.tolist() == list(range(len(array)))


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        (["u1", "i1"], "i2"),
        (["i4", "f4"], "f8"),
        (["?", ">i2"], "i2"),
        (["U1", "U3"], "U3"),
        (["f4", "c8"], "c8"),
        (["i8", "f4"], None),
        (["u8", "i1"], None),
        (["i4", "U3"], None),
        (["S3", "U3"], None),
        (["M8[D]", "i8"], None),
    ],
)
def test_dtypes_are_promoted_only_where_nothing_is_lost(here, dtypes, expected):
    paths = [save(f"{number}.npy", np.ones(2, dtype)) for number, dtype in enumerate(dtypes)]
    if expected:
        assert kbd.open_array(paths).dtype == expected
        assert (kbd.open_array(paths)[:] == np.ones(4, expected)).all()
    else:
        with pytest.raises(kbd.DataError, match=r"1\.npy holds.*0\.npy holds.*astype="):
            kbd.open_array(paths)
        assert kbd.open_array(paths, astype="float32")[:].tolist() == [1] * 4


def test_an_empty_shard_has_no_say_in_shape_or_dtype(here):
    paths = [save("0.npy", []), save("1.npy", np.ones((2, 3), "i8")), save("2.npy", np.ones((0, 7), "U1"))]
    array = kbd.open_array(paths)
    assert (array.shape, array.dtype, array.files) == ((2, 3), "i8", paths)
    assert array.locate(0) == ("1.npy", 0)


def test_shards_of_another_shape_are_named(here):
    paths = [save("0.npy", np.ones((2, 3, 5))), save("1.npy", np.ones((2, 4, 5)))]
    with pytest.raises(kbd.DataError, match=r"1\.npy .*\(4, 5\).*0\.npy .*\(3, 5\)"):
        kbd.open_array(paths)
    assert kbd.open_array(paths, sample_axis=1).shape == (7, 2, 5)


def test_a_key_that_one_shard_lacks_is_named_with_those_it_has(here):
    np.savez("0.npz", x=[1])
    np.savez("1.npz", features=[1], labels=[1])
    with pytest.raises(kbd.DataError, match=r"1\.npz has no key 'x'.*'features', 'labels'"):
        kbd.open_array("*.npz", "x")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "f8"}, "astype='float64'"),
        ({"shape": (-1, 4)}, r"\(2, 3\), not"),
        ({"offset": 4}, "offset"),
    ],
)
def test_against_a_header_a_description_is_only_checked(here, options, message):
    save("a.npy", np.ones((2, 3), ">f4"))
    assert kbd.open_array("a.npy", dtype="f4", shape=(-1, 3), offset=128)[:].sum() == 6
    with pytest.raises(kbd.DataError, match=rf"a\.npy.*{message}"):
        kbd.open_array("a.npy", **options)


def test_casts_keep_the_files_and_apply_in_turn(here):
    save("a.npy", [1.5, 2.5])
    again = kbd.open_array(kbd.open_array("a.npy"), astype="f4")
    assert (again.files, again.dtype) == (["a.npy"], "f4")
    assert kbd.open_array(kbd.open_array("a.npy", astype="i2"), astype="f4")[:].tolist() == [1, 2]
    with pytest.raises(kbd.DataError, match=r"b\.npy holds complex"):
        kbd.open_array(save("b.npy", [1j]), astype="f4")


def test_text_that_is_no_number_is_named_when_cast(here):
    array = kbd.open_array(save("a.npy", ["1", "cat"]), astype="i4")
    with pytest.raises(kbd.DataError, match=r"a\.npy.*cat"):
        one_pass(array)


def test_matlab_samples_and_labels(here):
    images, labels = np.arange(84.0).reshape(7, 3, 4), np.arange(7.0)
    with h5py.File("a.mat", "w", userblock_size=512) as file:
        file.create_dataset("X", data=images.T, compression="gzip")
        file["Y"] = labels[None]
    with open("a.mat", "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")
    x, y = one_pass(kbd.open_array("a.mat", "X", sample_axis=-1), kbd.open_array("a.mat", "Y"))
    assert (x == np.moveaxis(images.T, -1, 0)).all()
    assert y.tolist() == labels.tolist()


def test_the_other_public_files(public_files):
    path = public_files / "matlab_chelsea_uint8.npy"
    for axis in range(3):
        expected = np.moveaxis(np.load(path), axis, 0)
        assert (kbd.open_array(path, sample_axis=axis)[[2, 0]] == expected[[2, 0]]).all()
    assert (kbd.open_array([path, path], stack=True)[1] == np.load(path)).all()
