"""One new process, since importing Keras is slow, serves all these tests."""

import json
import os
import subprocess
import sys
from pathlib import Path

import keras
import pytest

from tests.training.accumulation.helpers import MICRO, accumulating, batches, network, weights

pytestmark = [pytest.mark.keras, pytest.mark.fit]


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("accumulation")
    model = network()
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 2, 0.5)
    model.compile(accumulating(keras.optimizers.Adam(schedule)), "mse")
    for i, (x, y) in enumerate(batches(MICRO)):
        if i == 6:
            assert model.optimizer.pending == 2
            model.save(folder / "mid_window.keras")
        model.train_on_batch(x, y)

    run = subprocess.run(
        [sys.executable, "-m", "tests.training.accumulation.other_process", folder],
        cwd=Path(__file__).parents[3],
        env={
            **os.environ,
            "JAX_NUM_CPU_DEVICES": "2",
            "JAX_DISABLE_MOST_OPTIMIZATIONS": "1",
            "CUDA_VISIBLE_DEVICES": "",
            "GLOO_SOCKET_IFNAME": "lo",
        },
        capture_output=True,
        text=True,
        timeout=240,
    )
    assert run.returncode == 0, run.stderr
    return {"never_saved": weights(model).tolist(), **json.loads(run.stdout.splitlines()[-1])}


def test_a_model_saved_in_mid_group_goes_on_identically_in_a_new_process(outcome):
    assert outcome["went_on"] == outcome["never_saved"]


def test_two_devices_equal_the_big_batch_on_one(outcome):
    """DataParallel on JAX, MirroredStrategy on TensorFlow, DDP on torch."""
    assert max(outcome["distances"]) < 1e-5
    assert outcome["plain_distance"] > 1e-2


def test_two_devices_with_uneven_masks_and_lengths_equal_the_big_batch_on_one(outcome):
    assert outcome["masked_distance"] < 1e-5
