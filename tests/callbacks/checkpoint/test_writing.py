"""Directories that take little or nothing: a full disk, and a stand-in for a mounted bucket."""

import errno
import io
import os
import signal
from pathlib import Path

import pytest

import keras_bigdata as kbd
from keras_bigdata.callbacks.checkpoint import archive
from tests.callbacks.checkpoint.helpers import Watch, assert_same, crash, names, new_model, run


def refuse(code):
    def refusing(*_, **__):
        raise OSError(code, os.strerror(code))

    return refusing


@pytest.fixture
def bucket(tmp_path, monkeypatch):
    """As Mountpoint for S3: a file is written once, in order, and is never renamed."""

    class Upload(io.FileIO):
        seek = read = readinto = refuse(errno.EINVAL)

    def opening(path, mode):
        return open(path, mode) if mode == "rb" else Upload(path, "x")

    def os_open(path, flags, *more, plain=os.open, **options):
        if flags & (os.O_RDWR | os.O_WRONLY) and Path(path).parent == tmp_path and os.path.exists(path):
            refuse(errno.EPERM)()
        return plain(path, flags, *more, **options)

    monkeypatch.setattr(archive, "open", opening, raising=False)
    monkeypatch.setattr(os, "open", os_open)
    monkeypatch.setattr(os, "replace", refuse(errno.ENOSYS))
    return tmp_path


def test_a_run_resumes_from_a_bucket(bucket):
    crash(bucket, (1, 2), every=1)
    assert names(bucket) == ["checkpoint-000006.kbd", "checkpoint-000007.kbd"]
    with pytest.warns(UserWarning, match="cannot be locked"):
        resumed = run(bucket, callbacks=[watch := Watch()])
    assert watch.steps[0] == (1, 2)
    assert_same(resumed, run(None))


def test_a_first_checkpoint_that_a_kill_cut_short_in_a_bucket_is_no_damage(bucket, monkeypatch):
    left = {}

    def die(descriptor):
        left.update({name: (bucket / name).read_bytes()[:500] for name in names(bucket)})
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        run(bucket, callbacks=[Watch((0, 0), lambda _: patch.setattr(os, "fsync", die))])
    assert "checkpoint-000001.kbd" in left and names(bucket) == []
    (bucket / ".lock").unlink()
    for name, data in left.items():
        (bucket / name).write_bytes(data)
    assert run(bucket, epochs=1).history.epoch == [0]
    assert names(bucket) == ["checkpoint-000001.kbd"]


@pytest.mark.filterwarnings("ignore:.*cannot be locked")
def test_a_bucket_that_allows_no_deleting_works_with_a_warning(bucket, monkeypatch):
    monkeypatch.setattr(Path, "unlink", refuse(errno.EPERM))
    with pytest.warns(UserWarning, match="cannot be deleted"):
        crash(bucket, (1, 0))
        run(bucket, callbacks=[watch := Watch()], epochs=2)
    assert watch.steps[0] == (1, 0)


def test_no_step_is_trained_if_the_model_would_not_fit(tmp_path, monkeypatch):
    def nearly_full(descriptor):
        if os.fstat(descriptor).st_size > 10_000:
            refuse(errno.ENOSPC)()

    monkeypatch.setattr(os, "fsync", nearly_full)
    with pytest.raises(OSError, match=r"No checkpoint can be written to .*No space left.*another directory"):
        run(tmp_path, new_model(units=1000), callbacks=[watch := Watch()])
    assert watch.steps == [] and names(tmp_path) == []


def test_a_directory_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"No checkpoint can be written to .*file"):
        run(tmp_path / "file" / "run")


def test_a_finished_run_needs_no_room(tmp_path, monkeypatch):
    first = run(tmp_path, epochs=1)
    monkeypatch.setattr(os, "fsync", refuse(errno.ENOSPC))
    assert_same(run(tmp_path, epochs=1), first)


def test_memory_guard_does_not_claim_a_save_that_failed(tmp_path, monkeypatch):
    fill = Watch((0, 0), lambda _: monkeypatch.setattr(os, "fsync", refuse(errno.ENOSPC)))
    with (
        pytest.warns(UserWarning, match="No space"),
        pytest.raises(MemoryError, match="No checkpoint") as caught,
    ):
        run(tmp_path, callbacks=[fill, kbd.callbacks.MemoryGuard("1MB")])
    assert "saved" not in str(caught.value) and names(tmp_path) == []


def test_nor_does_the_line_on_sigterm(tmp_path, monkeypatch, capsys):
    def fill_and_signal(_):
        monkeypatch.setattr(os, "fsync", refuse(errno.ENOSPC))
        signal.raise_signal(signal.SIGTERM)

    previous = signal.signal(signal.SIGTERM, lambda *_: None)
    try:
        with pytest.warns(UserWarning, match="No space"), pytest.raises(SystemExit):
            run(tmp_path, callbacks=[Watch((0, 0), fill_and_signal)])
    finally:
        signal.signal(signal.SIGTERM, previous)
    assert "No checkpoint was written" in capsys.readouterr().out
