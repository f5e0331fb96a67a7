"""bfloat16 and float8, which numpy lacks."""

import h5py
import ml_dtypes
import numpy as np
import pytest

import keras_bigdata as kbd
from keras_bigdata.cli.main import main

TYPES = ["bfloat16", "float8_e4m3fn", "float8_e5m2"]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def numbers(name):
    return (np.arange(8).reshape(4, 2) / 2).astype(getattr(ml_dtypes, name))


@pytest.mark.parametrize("name", TYPES)
def test_the_type_is_kept(name):
    x = numbers(name)
    x.tofile("x.dat")
    np.save("wide.npy", x.astype("float32"))
    sources = [
        x,
        np.memmap("x.dat", x.dtype, "r", shape=x.shape),
        kbd.open_array("x.dat", dtype=name, shape=(-1, 2)),
        kbd.open_array("wide.npy", astype=name),
    ]
    for source in sources:
        (batch,) = kbd.Loader(source, shuffle=False)[0]
        assert batch.dtype == x.dtype and (batch == x).all()
    assert kbd.open_array(["x.dat"] * 2, dtype=name, shape=x.shape, stack=True)[1].dtype == x.dtype
    assert kbd.statistics(x).mean == 1.75


@pytest.mark.parametrize("name", TYPES)
def test_torch_tensors_keep_it_both_ways(name):
    import torch

    tensor = (torch.arange(8).reshape(2, 4).T / 2).to(getattr(torch, name))
    ((batch,),) = kbd.Loader(tensor, shuffle=False).to_torch()
    assert batch.dtype == tensor.dtype and torch.equal(batch.float(), tensor.float())


def test_a_file_that_lost_the_type_gets_it_from_dtype():
    x = numbers("bfloat16")
    np.save("x.npy", x)
    with h5py.File("x.h5", "w") as file:
        file["x"] = x.view("V2")
    for path in "x.npy", "x.h5":
        with pytest.raises(kbd.DataError, match="dtype='bfloat16'"):
            kbd.open_array(path, astype="float32")
        assert kbd.open_array(path, dtype="bfloat16")[:].dtype == x.dtype
        assert (kbd.open_array(path, dtype="bfloat16", astype="float32")[:] == x).all()


def test_the_command_finds_nan_and_never_writes_bytes_of_no_type(capsys):
    np.array([1, np.nan], ml_dtypes.bfloat16).tofile("x.dat")
    assert main(["check", "x.dat", "--dtype", "bfloat16"]) == 1
    assert "NaN in 1 row" in capsys.readouterr().out
    assert main(["repack", "x.dat", "--dtype", "bfloat16", "-o", "out"]) == 1
    assert "--astype float32" in capsys.readouterr().err
    assert main(["repack", "x.dat", "--dtype", "bfloat16", "-o", "out", "--astype", "float32"]) == 0
    np.testing.assert_equal(kbd.open_array("out/x")[:], [1, np.nan])


@pytest.mark.keras
def test_bfloat16_reaches_the_model():
    import keras

    x = numbers("bfloat16")
    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1, kernel_initializer="ones")])
    assert (
        model.predict(kbd.ArraySequence(x), verbose=0)[:, 0].tolist() == x.astype("float32").sum(1).tolist()
    )
