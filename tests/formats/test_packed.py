"""Packed, scaled and masked values, against netCDF4, xarray and nibabel."""

import json
import pickle
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest

import keras_bigdata as kbd
from keras_bigdata.cli.main import main
from tests.formats.packed_layouts import LOADERS, rows_of, write_packed

with warnings.catch_warnings():
    # Its wheel warns of the numpy that it was built against.
    warnings.simplefilter("ignore", RuntimeWarning)
    import netCDF4

F32, F64 = np.float32, np.float64
PACKINGS = {
    "float32 factors": ("i2", {"scale_factor": F32(0.01), "add_offset": F32(273), "_FillValue": -3}),
    "float64 factors": (
        "i2",
        {"scale_factor": F64(0.01), "add_offset": F64(-7), "missing_value": np.int16(4)},
    ),
    "scale alone": ("u1", {"scale_factor": F32(0.5), "_FillValue": 2}),
    "offset alone": ("i1", {"add_offset": F64(0.25)}),
    "wide integers": ("i4", {"scale_factor": F64(1e-3), "add_offset": F64(1e6)}),
    "unsigned": ("i2", {"scale_factor": F32(2), "_Unsigned": "true", "_FillValue": -1}),
    "floats with a fill": ("f4", {"_FillValue": -2}),
    "two marks": ("f8", {"_FillValue": -2, "missing_value": F64([3, 5])}),
}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(path, dtype, attributes, shape=(12, 5, 6), **layout):
    stored = np.random.default_rng(0).integers(0 if dtype[0] == "u" else -8, 9, shape).astype(dtype)
    attributes = dict(attributes)
    with netCDF4.Dataset(path, "w") as file:
        axes = [file.createDimension(f"d{axis}", size) for axis, size in enumerate(shape)]
        variable = file.createVariable(
            "v", dtype, axes, fill_value=attributes.pop("_FillValue", None), **layout
        )
        variable.setncatts(attributes)
        variable.set_auto_maskandscale(False)
        variable[:] = stored
    return stored


def by_netcdf4(path, key="v"):
    with netCDF4.Dataset(path) as file:
        return file[key][:].filled(np.nan)


def assert_same(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-6, strict=True)


@pytest.mark.parametrize("layout", [{}, {"zlib": True, "chunksizes": (5, 2, 6)}], ids=["plain", "chunks"])
@pytest.mark.parametrize("packing", PACKINGS)
def test_every_way_of_reading_gives_what_netcdf4_and_xarray_give(packing, layout):
    import xarray

    stored, expected = write("a.nc", *PACKINGS[packing], **layout), by_netcdf4("a.nc")
    array = pickle.loads(pickle.dumps(kbd.open_array("a.nc", "v")))
    for index in np.s_[[9, 2, 9], 3], np.s_[1:9:2, 1:4, ::2], slice(None), [7, 0, 7]:
        assert_same(array[index], expected[index])
    assert_same(np.array(list(array)), expected)
    assert_same(kbd.open_array("a.nc", "v", sample_axis=-1)[:], np.moveaxis(expected, -1, 0))
    assert_same(kbd.open_array(["a.nc", "a.nc"], "v", stack=True)[:, 2:4], np.stack([expected[2:4]] * 2))
    assert_same(kbd.open_array("a.nc", "v", decode=False)[:], stored)
    assert_same(kbd.open_array(array, decode=False)[:], stored)
    with warnings.catch_warnings(action="ignore"), xarray.open_dataset("a.nc") as file:
        assert_same(array[:], file["v"].values)
        assert_same(kbd.open_array(file["v"])[:], expected)


def test_each_file_is_unpacked_by_its_own_attributes():
    for number, name in enumerate(["float32 factors", "scale alone", "floats with a fill"]):
        write(f"{number}.nc", *PACKINGS[name], zlib=True, chunksizes=(4, 5, 6))
    parts = [by_netcdf4(f"{number}.nc") for number in range(3)]
    assert_same(kbd.open_array("*.nc", "v", stack=True)[:], np.stack(parts))
    with kbd.Loader(kbd.open_array("*.nc", "v"), batch_size=5) as loader:
        for step, (x,) in enumerate(loader):
            assert_same(x, np.concatenate(parts)[loader.indices(step)])
    assert_same(kbd.windows(kbd.open_array("*.nc", "v"), 3)[0][10], parts[1][1:4])


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_live_datasets_and_stacked_keys_are_unpacked(mode):
    with h5py.File("a.h5", "w") as file:
        for number in range(3):
            file[f"s/{number}"] = np.array([1, 2, -1], ">i2")
            file[f"s/{number}"].attrs.update(scale_factor=[F32(number + 1)], missing_value="-1")
    expected = F32([[1, 2, np.nan], [2, 4, np.nan], [3, 6, np.nan]])
    with h5py.File("a.h5", mode) as file:
        live, stack = kbd.open_array(file["s/1"]), kbd.open_array("a.h5", "s/*", stack=True)
        assert_same(live[:], expected[1])
        assert_same(stack[[0, 1, 2, 1]], expected[[0, 1, 2, 1]])
        assert kbd.open_array(file, "s/1", decode=False)[:].tolist() == [1, 2, -1]
    assert_same(live[:], expected[1])


def test_integers_that_are_not_scaled_stay_integers_and_check_counts_their_fills(capsys):
    stored = write("a.nc", "i2", {"_FillValue": -1, "_Unsigned": "true"})
    assert_same(kbd.open_array("a.nc", "v")[:], stored.view("u2"))
    stored = write("b.nc", "i2", {"_FillValue": -1, "missing_value": np.int16(3)})
    assert_same(kbd.open_array("b.nc", "v")[:], stored)
    for path, fills in ("a.nc", [-1]), ("b.nc", [-1, 3]):
        assert main(["check", path, "--json"]) == 1
        (report,) = json.loads(capsys.readouterr().out)["datasets"][0]["arrays"]
        assert report["fill"]["values"] == np.isin(stored, fills).sum() > 0


def test_the_command_reads_unpacked_values(capsys):
    write("a.nc", *PACKINGS["float32 factors"])
    assert main(["inspect", "a.nc"]) == 0
    assert "stored as int16" in capsys.readouterr().out
    assert main(["check", "a.nc", "--json"]) == 1
    (report,) = json.loads(capsys.readouterr().out)["datasets"][0]["arrays"]
    assert report["nan"]["values"] == np.isnan(by_netcdf4("a.nc")).sum() > 0
    assert main(["repack", "a.nc", "-o", "out"]) == 0
    assert_same(kbd.open_array("out/v")[:], by_netcdf4("a.nc"))


def test_missing_values_are_never_cast_to_integers():
    stored = write("a.nc", *PACKINGS["scale alone"])
    with pytest.raises(kbd.DataError, match=r"a\.nc has missing values.*decode=False"):
        kbd.open_array("a.nc", "v", astype="int32")[:]
    assert_same(kbd.open_array("a.nc", "v", astype="int32", decode=False)[:], stored.astype("int32"))


def test_a_scale_that_is_not_one_number_is_not_applied_in_silence():
    stored = write("a.nc", "i2", {"scale_factor": F32([1, 2])})
    with pytest.warns(UserWarning, match="scale_factor.*not one number"):
        assert_same(kbd.open_array("a.nc", "v")[:], stored)


def test_the_valid_range_of_scaled_values_holds_if_it_is_in_stored_units():
    for limits in {"valid_range": np.int16([-3, 4])}, {"valid_min": np.int16(0)}, {"valid_max": np.int16(0)}:
        write("a.nc", "i2", {"scale_factor": F32(2), **limits})
        assert_same(kbd.open_array("a.nc", "v")[:], by_netcdf4("a.nc"))
    stored = write("b.nc", "i2", {"add_offset": F32(200), "valid_range": F32([150, 350])})
    assert_same(kbd.open_array("b.nc", "v")[:], stored + F32(200))


def test_a_real_packed_file(public_files):
    path = public_files / "netcdf4_packed_angles.nc"
    with netCDF4.Dataset(path) as file:
        keys = [key for key, variable in file.variables.items() if "scale_factor" in variable.ncattrs()]
    assert keys
    for key in keys:
        with warnings.catch_warnings(action="ignore"):
            expected = by_netcdf4(path, key)
        assert_same(kbd.open_array(path, key)[:], expected)


@pytest.mark.parametrize("name", LOADERS)
def test_the_order_and_the_state_of_the_release_hold(name):
    """The release read stored values. Its states and orders were recorded by running packed_layouts.py on it."""
    released = json.loads((Path(__file__).parent / "packed_states.json").read_text())[name]
    write_packed()
    with LOADERS[name]() as loader:
        assert rows_of(loader) == released["rows"]
        with pytest.warns(UserWarning, match="decode=False"):
            loader.load_state_dict(released["state"])
        assert loader.position.batch == 3 and rows_of(loader) == released["rows"]
        state = loader.state_dict()
    with LOADERS[name]() as loader:
        loader.load_state_dict(state)
    with h5py.File("0.nc", "r+") as file:
        file["v"].attrs["add_offset"] = F32(9)
    with pytest.raises(kbd.DataError, match="unpacked to other values"):
        LOADERS[name]().load_state_dict(state)


@pytest.mark.parametrize("packing", PACKINGS)
def test_a_netcdf4_variable_gives_its_own_values(packing):
    stored, expected = write("a.nc", *PACKINGS[packing]), by_netcdf4("a.nc")
    with netCDF4.Dataset("a.nc") as file:
        assert_same(kbd.open_array(file["v"], decode=False)[:], stored)
        assert_same(kbd.open_array(file["v"])[[5, 1]], expected[[5, 1]])
        assert_same(kbd.Loader(file["v"], shuffle=False)[0][0], expected)


def test_a_scaled_nifti_volume_gives_what_nibabel_gives():
    import nibabel

    image = nibabel.Nifti1Image(np.random.default_rng(0).random((4, 5, 6)), np.eye(4), dtype="int16")
    nibabel.save(image, "a.nii")
    image = nibabel.load("a.nii")
    assert image.dataobj.dtype == "int16"
    assert_same(kbd.open_array(image.dataobj, sample_axis=-1)[:], np.moveaxis(image.get_fdata(), -1, 0))


class Claiming:
    """Says that it holds int16."""

    shape, dtype, chunks = (4,), np.dtype("int16"), (2,)

    def __init__(self, values):
        self.values = values

    def __getitem__(self, index):
        return self.values[index]


def test_fractions_and_masks_that_integers_cannot_hold_are_errors():
    halves = Claiming(np.arange(4) / 2)
    with pytest.raises(kbd.DataError, match="astype='float64'"):
        kbd.open_array(halves)[:]
    assert kbd.open_array(halves, astype="float64")[:].tolist() == [0, 0.5, 1, 1.5]
    with pytest.raises(kbd.DataError, match="masked values"):
        kbd.open_array(Claiming(np.ma.masked_equal(np.arange(4, dtype="int16"), 2)))[:]


@pytest.mark.keras
def test_fit_trains_on_unpacked_values():
    import keras

    write("a.nc", "i2", {"scale_factor": F32(0.25), "add_offset": F32(1)}, (16, 3), zlib=True)
    x, weights = by_netcdf4("a.nc"), []
    for source in kbd.open_array("a.nc", "v"), x:
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="ones")])
        model.compile("sgd", "mse")
        model.fit(kbd.ArraySequence(source, x[:, :1], batch_size=4, shuffle=False), verbose=0)
        weights.append(model.get_weights()[0])
    assert (weights[0] == weights[1]).all() and (weights[0] != 1).all()
