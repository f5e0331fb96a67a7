"""Real signals to real processes. The oracle is the same script with no Checkpoint and no signal."""

import os
import random
import signal

import pytest

from benchmarks.kills import kill_at_random, launcher, result, step_seconds, steps

pytestmark = [pytest.mark.keras, pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")]


@pytest.fixture(scope="module")
def start(tmp_path_factory):
    with launcher(os.environ["KERAS_BACKEND"], tmp_path_factory.mktemp("launcher")) as start:
        yield start


@pytest.mark.parametrize(
    ("script", "every", "stops"),
    [
        (
            {},
            2,
            # The signal, its moment, and the first step of the start that it ends. An epoch has 6 steps.
            [
                ("SIGKILL", ["step", 1, 3], (0, 0)),
                ("SIGKILL", ["fsync", 1], (1, 2)),
                ("SIGKILL", ["validation", 1, 1], (1, 2)),
                ("SIGTERM", ["step", 2, 4], (2, 0)),
                ("SIGKILL", ["step", 3, 5], (2, 5)),
                (None, None, (3, 4)),
            ],
        ),
        (
            {"steps_to": "fit", "bare": True},
            3,
            [("SIGKILL", ["step", 2, 3], (0, 0)), (None, None, (2, 2))],
        ),
        (
            {"steps_to": "sequence"},
            "epoch",
            [("SIGKILL", ["step", 1, 2], (0, 0)), ("SIGTERM", ["trained", 1], (1, 0)), (None, None, (2, 0))],
        ),
    ],
    ids=["whole passes", "fit's steps and a bare callback", "our steps"],
)
def test_a_killed_run_ends_bit_for_bit_as_one_that_was_not(start, tmp_path, script, every, stops):
    whole, killed = tmp_path / "whole", tmp_path / "killed"
    assert start(whole, **script) == 0
    for number, (name, moment, first_step) in enumerate(stops):
        status = start(killed, every=every, moment=moment, signal_name=name or "SIGKILL", **script)
        assert status == (-getattr(signal, name) if name else 0)
        assert steps(killed)[0][:2] == first_step
        assert (killed / "output.txt").read_text().count("Resuming") == (number > 0)
        assert any(killed.glob("run/.*.partial")) == (moment == ["fsync", 1])
    assert result(killed) == result(whole)
    assert result(whole)["epochs"] == [0, 1, 2, 3]


def test_random_kills_of_two_fits_on_an_image_flow_with_normalization(start, tmp_path):
    script, whole, killed = (
        {"data": "flow", "fits": 2, "normalize": True},
        tmp_path / "whole",
        tmp_path / "killed",
    )
    assert start(whole, **script) == 0
    job = {"every": 1, **script}
    # This one lands in the second fit, whatever is drawn for the next.
    assert start(killed, moment=["count", 14], **job) == -signal.SIGKILL
    status, _, _ = kill_at_random(start, killed, job, random.Random(1), step_seconds(whole), most=1)
    assert status == 0
    assert "is a finished run" in (killed / "output.txt").read_text()
    assert result(killed) == result(whole)
