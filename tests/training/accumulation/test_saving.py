"""A `.keras` file saved in mid-group. test_other_processes.py loads one in a new process."""

from pathlib import Path

import keras
import numpy as np
import pytest

from keras_bigdata.callbacks import ExactAccumulation
from keras_bigdata.training.accumulation import GradientAccumulation
from tests.training.accumulation.helpers import (
    BACKEND,
    accumulating,
    batches,
    big_batch,
    data,
    distance,
    hand_step,
    network,
    updates,
)

pytestmark = [pytest.mark.keras, pytest.mark.fit]

# accumulating(loss_scale=True) on network(), saved after 6 counted micro-batches of data(45).
FORMAT_1 = Path(__file__).with_name("mid_window_format_1.keras")


def test_a_file_of_format_1_goes_on_to_the_big_batch_result():
    model = keras.saving.load_model(FORMAT_1)
    assert (model.optimizer.pending, updates(model.optimizer), model.optimizer.loss_scale) == (2, 1, True)
    model.jit_compile = BACKEND == "jax"
    x, y = data(45)
    # The group was opened with counts: it must weigh one batch without them, and later ones with them.
    model.train_on_batch(*batches(4, (x, y))[6])
    options = {"batch_size": 4, "shuffle": False, "verbose": 0, "callbacks": [ExactAccumulation()]}
    model.fit(x[28:], y[28:], **options)
    model.fit(x, y, **options)
    assert distance(model, big_batch(45)) < 1e-5


@pytest.mark.skipif(BACKEND != "tensorflow", reason="TensorFlow's own format")
def test_tf_train_checkpoint_keeps_the_group_and_the_loss_scale(tmp_path):
    import tensorflow as tf

    model, saved, loaded = network(), accumulating(loss_scale=True), accumulating(loss_scale=True)
    for x, y in batches(4)[:6]:
        hand_step(model, saved, x, y)
    loaded.build(model.trainable_variables)
    tf.train.Checkpoint(loaded).read(tf.train.Checkpoint(saved).write(str(tmp_path / "state")))
    for a, b in zip(saved.variables, loaded.variables, strict=True):
        np.testing.assert_array_equal(a.numpy(), b.numpy())


def test_the_config_keeps_every_setting():
    scaler = keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.5), initial_scale=8.0)
    copy = keras.optimizers.deserialize(keras.optimizers.serialize(GradientAccumulation(scaler, np.int8(3))))
    assert isinstance(copy.inner_optimizer, keras.optimizers.Adam)
    assert (copy.steps, copy.learning_rate.numpy(), float(copy.scale_loss(1.0))) == (3, 0.5, 8)


def test_a_later_format_is_refused():
    with pytest.raises(ValueError, match=r"saved in format 2.*Upgrade"):
        GradientAccumulation.from_config({**accumulating().get_config(), "format": 2})


@pytest.mark.parametrize("loss_scale", [False, True])
def test_a_legacy_h5_file_keeps_the_moments_and_the_open_group(tmp_path, loss_scale):
    model = network()
    model.compile(accumulating(loss_scale=loss_scale), keras.losses.MeanSquaredError())
    for x, y in batches(4)[:6]:
        model.train_on_batch(x, y)
    model.save(tmp_path / "model.h5")
    loaded = keras.saving.load_model(tmp_path / "model.h5")
    assert updates(loaded.optimizer) == 1
    for each in (model, loaded):
        each.optimizer.learning_rate = 0.05
        for x, y in batches(4)[6:]:
            each.train_on_batch(x, y)
    assert updates(loaded.optimizer) == 3
    assert distance(loaded, model) < 1e-6
