"""`make gpu-check` runs, and its checks can fail. What rests on time or memory is left to the command."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import pytest

import keras_bigdata as kbd
from benchmarks.gpu_check import __main__ as command
from benchmarks.gpu_check import environment, in_fit


def test_it_runs_and_says_that_it_had_no_gpu():
    done = subprocess.run(
        [sys.executable, "-m", "benchmarks.gpu_check", "--backends", "torch", "--only", "rows", "resume"],
        cwd=environment.ROOT,
        env={**os.environ, "CUDA_VISIBLE_DEVICES": "", "KERAS_TORCH_DEVICE": "cpu"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert f"torch, Keras {keras.__version__}, on the CPU" in done.stdout
    assert "2 of 2 checks passed" in done.stdout
    assert "No GPU was used by torch" in done.stdout


@pytest.mark.parametrize("fault", ["one byte", "a repeated batch"])
def test_the_rows_check_finds_a_wrong_batch(fault, tmp_path, monkeypatch):
    class Faulty(kbd.ArraySequence):
        def __getitem__(self, index):
            x, y = super().__getitem__(0 if index == 1 and fault == "a repeated batch" else index)
            if index == 1 and fault == "one byte":
                x = x.copy()
                x[0, 100, 100, 1] ^= 1
            return x, y

    monkeypatch.setattr(kbd, "ArraySequence", Faulty)
    monkeypatch.setattr(in_fit, "ROWS", 27)
    passed, seen = in_fit.rows(tmp_path)
    right = 26 if fault == "one byte" else 11
    assert not passed and f"{[right] * 3} in the epochs of fit, {right} in evaluate" in seen


@pytest.mark.parametrize(
    ("ours", "failure"),
    [
        ({"weights": [0.0, 1e-4], "bytes": 10}, "accumulation"),
        ({"weights": [0.0, float("nan")], "bytes": 10}, "accumulation"),
        ({"weights": [0.0, 0.0], "bytes": 90}, "peak-memory"),
    ],
)
def test_a_failed_check_is_named_in_the_exit_status(ours, failure, monkeypatch, capsys):
    runs = {"ours": ours, "big": {"weights": [0.0, 0.0], "bytes": 100}}
    monkeypatch.setattr(command, "trained", lambda backend, how: runs[how])
    monkeypatch.setattr(command, "in_fit", lambda name, backend: ["Some GPU", "3"])
    monkeypatch.setattr(sys, "argv", ["", "--backends", "jax", "--only", "accumulation", "peak-memory"])
    with pytest.raises(SystemExit, match=f"^FAILED: {failure} on jax.$"):
        command.main()
    output = capsys.readouterr().out
    assert "on Some GPU" in output and "No GPU" not in output


@pytest.mark.skipif(sys.platform == "win32", reason="the Makefile is for POSIX")
def test_the_environment_borrows_the_installed_frameworks(tmp_path):
    python, backends = environment.create(tmp_path / "new", [sys.executable])
    script = (
        "import importlib.util, sys; print(sys.prefix, importlib.util.find_spec('jax').origin, sep='\\n')"
    )
    prefix, origin = subprocess.check_output([python, "-c", script], text=True).splitlines()
    assert "jax" in backends
    assert Path(prefix) == tmp_path / "new" and Path(origin).is_relative_to(sys.prefix)
