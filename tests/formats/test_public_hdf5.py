"""Real HDF5 files from other writers, against h5py."""

import h5py
import hdf5plugin  # noqa: F401
import numpy as np
import pytest

import keras_bigdata as kbd
from keras_bigdata.formats.registry import identify
from keras_bigdata.storage.locations import open_source

READABLE = [
    "blosc_bigendian.h5",
    "caffe_sample_data.h5",
    "caffe_sample_data_2_gzip.h5",
    "jhdf_compressed.hdf5",
    "jhdf_vlen.hdf5",
    "netcdf4_classic.nc",
    "pyfive_temperature.hdf5",
    "smpl_compound_chunked.h5",
    "vaex_titanic.hdf5",
    "vlen_string_s390x.h5",
]


def datasets(file):
    keys = []
    file.visit(keys.append)
    stubs = [key for key in keys if b"not a netCDF variable" in file[key].attrs.get("NAME", b"")]
    return sorted(key for key in keys if isinstance(file[key], h5py.Dataset) and key not in stubs)


def assert_equal(found, expected):
    assert found.shape == expected.shape
    for name in expected.dtype.names or ():
        assert_equal(found[name], expected[name])
    if not expected.dtype.names:
        np.testing.assert_equal(*(list(side) if side.dtype == object else side for side in (found, expected)))


@pytest.mark.parametrize("name", READABLE)
def test_every_dataset_equals_h5py(public_files, name):
    kind, container = identify(open_source(public_files / name))
    with h5py.File(public_files / name) as file:
        assert (kind.name, list(container)) == ("hdf5", datasets(file))
        for key in container:
            expected = file[key][:]
            array = kbd.open_array(public_files / name, key)
            rows = np.random.default_rng(0).integers(0, len(expected), 9)
            assert_equal(array[:], expected)
            assert_equal(array[rows], expected[rows])
            for field in expected.dtype.names or ():
                assert_equal(
                    kbd.open_array(public_files / name, f"{key}/{field}")[rows], expected[field][rows]
                )


@pytest.mark.parametrize(
    ("name", "key", "cause"),
    [
        ("Tables_lzo1.h5", "tuple0", "lzo"),
        ("test_ref_array1.mat", None, "cell array"),
        ("netcdf4_classic.nc", "x", "dimension"),
        ("elink.h5", None, "holds no array"),
        ("elink.h5", "pep/pep2", "no key"),
        ("jhdf_large_group.hdf5", None, "stack=True"),
        ("py3-objarr.npz", None, ""),
    ],
)
def test_what_cannot_be_samples_is_refused(public_files, name, key, cause):
    with pytest.raises(kbd.DataError, match=f"{name}.*{cause}"):
        kbd.open_array(public_files / name, key)


@pytest.mark.parametrize("key", ["large_group/data*", "large_group"])
def test_a_dataset_for_each_sample_sorts_naturally(public_files, key):
    array = kbd.open_array(public_files / "jhdf_large_group.hdf5", key, stack=True)
    assert array[:].tolist() == [[number] for number in range(1000)]


def test_caffe_shards_with_labels_of_two_dtypes_feed_a_loader(public_files):
    paths = [public_files / "caffe_sample_data.h5", public_files / "caffe_sample_data_2_gzip.h5"]
    expected = {"data": [], "label": []}
    for path in paths:
        with h5py.File(path) as file:
            for key, parts in expected.items():
                parts.append(file[key][:])
    with kbd.Loader(kbd.open_array(paths, "data"), kbd.open_array(paths, "label"), batch_size=6) as loader:
        for number, (x, y) in enumerate(loader):
            assert y.dtype == "float32"
            assert_equal(x, np.concatenate(expected["data"])[loader.indices(number)])
            assert_equal(y, np.concatenate(expected["label"])[loader.indices(number)])
    assert number == 3


def test_ragged_rows_are_padded_by_a_loader(public_files):
    rows = kbd.open_array(public_files / "jhdf_vlen.hdf5", "vlen_int16_data_chunked")
    with kbd.Loader(rows, shuffle=False, pad_to="longest", pad_value=-1) as loader:
        assert loader[0][0].tolist() == [[0, -1, -1], [1, 2, -1], [3, 4, 5]]
