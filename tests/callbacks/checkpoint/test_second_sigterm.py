"""A run that cannot reach its next save."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from keras_bigdata.callbacks.checkpoint import watchdog
from tests.callbacks.checkpoint.helpers import Watch, names, run

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs POSIX signals")


@pytest.fixture
def handled():
    """The calls of the script's own handler, which keeps the signal from ending the tests."""
    calls = []
    previous = signal.signal(signal.SIGTERM, lambda *_: calls.append(1))
    yield calls
    signal.signal(signal.SIGTERM, previous)


def signal_twice(apart, then):
    def act(_):
        signal.raise_signal(signal.SIGTERM)
        time.sleep(apart)
        signal.raise_signal(signal.SIGTERM)
        time.sleep(then)

    return Watch((0, 1), act)


@pytest.mark.parametrize(("apart", "echo_s"), [(0.3, 0), (0, 60)], ids=["later", "at once"])
def test_it_ends_a_step_that_waits_in_python(tmp_path, handled, monkeypatch, apart, echo_s):
    monkeypatch.setattr(watchdog, "_ECHO_S", echo_s)
    monkeypatch.setattr(watchdog, "_STEP_S", 0.1)
    monkeypatch.setattr(watchdog, "_ORDERLY_S", 60)
    with pytest.raises(SystemExit, match="143"):
        run(tmp_path, callbacks=[signal_twice(apart, then=30)])
    assert handled and names(tmp_path) == []


def test_one_request_that_arrives_twice_still_saves(tmp_path, handled, monkeypatch):
    monkeypatch.setattr(watchdog, "_ECHO_S", 60)
    with pytest.raises(SystemExit, match="143"):
        run(tmp_path, callbacks=[signal_twice(0, then=0.1)])
    assert names(tmp_path) == ["checkpoint-000001.kbd"]


STUCK = """
import ctypes, sys
from tests.callbacks.checkpoint.helpers import Watch, run

def deadlock(_):
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(128)
    libc.pthread_mutex_init(mutex, None)
    libc.pthread_mutex_lock(mutex)
    print("stuck", flush=True)
    libc.pthread_mutex_lock(mutex)

run(sys.argv[1], callbacks=[Watch((0, 0), deadlock)])
"""


def test_it_ends_a_step_that_never_returns_to_python(tmp_path):
    command = [sys.executable, "-c", STUCK, tmp_path]
    with subprocess.Popen(command, cwd=Path(__file__).parents[3], stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline() == b"stuck\n"
            process.terminate()
            with pytest.raises(subprocess.TimeoutExpired):
                process.wait(1)
            process.terminate()
            assert process.wait(60) == -signal.SIGTERM
        finally:
            process.kill()
