"""The directory, the lock and the format."""

import errno
import hashlib
import json
import os
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import keras_bigdata as kbd
from keras_bigdata.callbacks.checkpoint import archive
from tests.callbacks.checkpoint.helpers import Crash, Watch, assert_same, crash, names, new_model, run

# Written on jax by crash(directory, (1, 2), every=1, keep=1).
FIXTURE = Path(__file__).with_name("version_1.kbd")


@pytest.fixture(scope="module")
def whole():
    return run(None)


@pytest.mark.parametrize("damage", ["flipped", "truncated", "emptied"])
def test_a_damaged_newest_checkpoint_falls_back_with_a_warning(tmp_path, whole, damage):
    crash(tmp_path, (2, 1))
    newest = tmp_path / names(tmp_path)[-1]
    data = bytearray(newest.read_bytes())
    data[len(data) // 2] ^= 1
    newest.write_bytes({"flipped": data, "truncated": newest.read_bytes()[:-200], "emptied": b""}[damage])
    with pytest.warns(UserWarning, match="000002.kbd is damaged.*Falling back to checkpoint-000001"):
        assert_same(run(tmp_path, callbacks=[watch := Watch()]), whole)
    assert watch.steps[0] == (1, 0)
    assert names(tmp_path) == [f"checkpoint-00000{number}.kbd" for number in (2, 3, 4)]


def test_with_no_whole_checkpoint_it_does_not_start_over(tmp_path):
    (tmp_path / "checkpoint-000001.kbd").write_bytes(FIXTURE.read_bytes()[1:])
    with pytest.raises(kbd.DataError, match="No whole checkpoint"):
        run(tmp_path)


def test_a_full_disk_keeps_the_old_checkpoints_and_says_why(tmp_path, monkeypatch, whole):
    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    fill = Watch((1, 0), lambda _: monkeypatch.setattr(os, "fsync", full))
    with pytest.warns(UserWarning, match="No space left.*000001.kbd is kept"):
        run(tmp_path, callbacks=[fill], keep=1)
    monkeypatch.undo()
    assert names(tmp_path) == ["checkpoint-000001.kbd"]
    assert_same(run(tmp_path), whole)


def test_it_keeps_as_many_as_asked_and_deletes_only_its_own(tmp_path):
    crash(tmp_path, (1, 0))
    others = ["checkpoint-000000.kbd", "checkpoint-000001.kbd.bak", "notes.txt", ".mine.partial"]
    for name in others:
        shutil.copy(tmp_path / "checkpoint-000001.kbd", tmp_path / name)
    run(tmp_path, epochs=6, keep=3)
    assert names(tmp_path) == sorted([*others, *(f"checkpoint-00000{number}.kbd" for number in (4, 5, 6))])


def locked_for_other_processes(directory):
    code = "import fcntl, sys; fcntl.lockf(open(sys.argv[1], 'w'), fcntl.LOCK_EX | fcntl.LOCK_NB)"
    return subprocess.run(
        [sys.executable, "-S", "-c", code, directory / ".lock"], capture_output=True
    ).returncode


def test_a_run_holds_its_directory_until_it_ends_even_by_an_error(tmp_path):
    def intrude(model):
        with pytest.raises(RuntimeError, match="Another run is using"):
            run(tmp_path)
        assert locked_for_other_processes(tmp_path)
        raise Crash

    handler = signal.getsignal(signal.SIGTERM)
    with pytest.raises(Crash) as kept_traceback:
        run(tmp_path, callbacks=[Watch((0, 1), intrude)])
    assert not locked_for_other_processes(tmp_path), kept_traceback
    assert signal.getsignal(signal.SIGTERM) == handler


def test_a_directory_that_another_process_holds_is_refused(tmp_path):
    code = "import fcntl, sys; fcntl.lockf(f := open(sys.argv[1], 'w'), fcntl.LOCK_EX); print(); sys.stdin.read()"
    command = [sys.executable, "-uS", "-c", code, tmp_path / ".lock"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        other.stdout.readline()
        with pytest.raises(RuntimeError, match="Another run is using"):
            run(tmp_path)


def test_sigterm_reaches_the_scripts_own_handler_after_the_save(tmp_path):
    seen = []
    previous = signal.signal(signal.SIGTERM, lambda *_: seen.append(names(tmp_path)))
    try:
        with pytest.raises(SystemExit, match="143"):
            run(tmp_path, callbacks=[Watch((0, 1), lambda _: signal.raise_signal(signal.SIGTERM))])
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert seen == [["checkpoint-000001.kbd"]]


@pytest.mark.keras
def test_a_version_1_checkpoint_still_resumes(tmp_path):
    shutil.copy(FIXTURE, tmp_path / "checkpoint-000007.kbd")
    with zipfile.ZipFile(FIXTURE) as members:
        state = json.loads(members.read("state.json"))
    stored = np.load(FIXTURE, allow_pickle=False)
    with stored:
        kernel = stored[state["variables"][0]["value"]["__array__"]]
    np.testing.assert_array_equal(run(tmp_path, new_model(seed=2), epochs=1).get_weights()[0], kernel)
    model = run(tmp_path, callbacks=[watch := Watch()])
    assert watch.steps[0] == (1, 2)
    assert model.history.epoch == [0, 1, 2]


def test_the_format_is_as_documented(tmp_path):
    path = tmp_path / "file"
    content = {"half": np.array([1.5, -2], ml_dtypes.bfloat16), "list": [np.float32(0.1), None, float("inf")]}
    archive.write(path, content)
    data = path.read_bytes()
    assert data[-64:].decode() == hashlib.sha256(data[:-64]).hexdigest()
    back = archive.read(path)
    assert back["half"].dtype == ml_dtypes.bfloat16
    np.testing.assert_equal(back, {"version": 1, **content})


def test_a_later_version_is_refused(tmp_path):
    archive.write(tmp_path / "checkpoint-000001.kbd", {"version": 2})
    with pytest.raises(kbd.DataError, match=r"version 2.*Upgrade"):
        run(tmp_path)
