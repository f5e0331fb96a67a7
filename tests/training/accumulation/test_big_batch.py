"""Accumulation against `fit` on the true big batch. Plain micro-batches show that a test can fail."""

import keras
import numpy as np
import pytest
from keras import optimizers

from keras_bigdata.callbacks import ExactAccumulation
from keras_bigdata.training.accumulation import GradientAccumulation
from tests.training.accumulation.helpers import (
    BACKEND,
    BIG,
    MICRO,
    accumulating,
    big_batch,
    data,
    dense,
    distance,
    network,
    sgd,
    train,
    updates,
    weights,
    with_fixed_weights,
)

pytestmark = [pytest.mark.keras, pytest.mark.fit]


def constrained():
    return network(kernel_constraint=keras.constraints.MaxNorm(0.5), kernel_regularizer="l2")


CASES = {
    "sgd, global clipping, sample weights": (
        lambda: sgd(global_clipnorm=0.3),
        network,
        {"sample_weight": np.linspace(0, 2, 48, dtype="float32")},
    ),
    "adam, clipping, schedule": (
        lambda: optimizers.Adam(optimizers.schedules.ExponentialDecay(0.05, 2, 0.5), clipnorm=0.2),
        network,
        {},
    ),
    "adamw, ema": (
        lambda: optimizers.AdamW(0.02, weight_decay=0.3, use_ema=True, ema_momentum=0.7),
        network,
        {},
    ),
    "constraint, regularizer, fixed loss scale": (lambda: sgd(loss_scale_factor=64.0), constrained, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_equals_the_big_batch(case):
    optimizer, model, options = CASES[case]
    big = train(optimizer(), BIG, model=model(), **options)
    ours = train(accumulating(optimizer()), MICRO, model=model(), **options)
    assert distance(ours, big) < 1e-5
    assert updates(ours.optimizer) == updates(big.optimizer) == 6
    assert distance(train(optimizer(), MICRO, model=model(), **options), big) > 1e-2


@pytest.mark.parametrize("rows", [45, 40], ids=["short last micro-batch", "epoch not a multiple of steps"])
def test_ragged_epochs_are_exact_with_the_callback_only(rows):
    big = big_batch(rows)
    assert distance(train(accumulating(), MICRO, xy=data(rows), callbacks=[ExactAccumulation()]), big) < 1e-5
    assert distance(train(accumulating(), MICRO, xy=data(rows)), big) > 1e-2


def test_the_open_group_is_applied_when_fit_ends_and_before_the_average_is_taken():
    options = {"xy": data(40), "epochs": 1}
    ours = train(accumulating(sgd(use_ema=True, ema_momentum=0.5)), MICRO, **options)
    assert distance(ours, train(sgd(use_ema=True, ema_momentum=0.5), BIG, **options)) < 1e-5
    assert (updates(ours.optimizer), ours.optimizer.pending) == (3, 0)


@pytest.mark.filterwarnings("ignore:::torch")
def test_compiled_with_several_steps_per_execution(monkeypatch):
    if BACKEND == "torch":
        import torch

        # The same tracing as the default, without a minute of C++ compiles.
        compile = torch.compile
        monkeypatch.setattr(torch, "compile", lambda function: compile(function, backend="eager"))
    options = {"xy": data(45), "callbacks": [ExactAccumulation()]}
    ours = train(accumulating(), MICRO, compile={"jit_compile": True, "steps_per_execution": 3}, **options)
    assert ours.jit_compile
    assert distance(ours, big_batch(45)) < 1e-5


def test_sparse_gradients_and_frozen_layers():
    def model():
        layers = [keras.layers.Embedding(9, 3), keras.layers.Flatten(), dense(4, trainable=False), dense(2)]
        return with_fixed_weights(keras.Sequential([keras.Input((3,), dtype="int32"), *layers]))

    def run(optimizer, batch_size, **options):
        tokens = np.random.RandomState(0).randint(9, size=(45, 3))
        return train(optimizer, batch_size, model=model(), xy=(tokens, data(45)[1]), **options)

    ours = run(accumulating(sgd(weight_decay=0.1)), MICRO, callbacks=[ExactAccumulation()])
    assert distance(ours, run(sgd(weight_decay=0.1), BIG)) < 1e-5
    assert distance(ours, model()) > 1e-2
    np.testing.assert_array_equal(ours.layers[2].get_weights()[0], model().layers[2].get_weights()[0])


def test_one_step_is_the_bare_optimizer_bit_for_bit():
    bare = train("adam", MICRO, xy=data(45))
    ours = train(GradientAccumulation("adam", 1), MICRO, xy=data(45), callbacks=[ExactAccumulation()])
    np.testing.assert_array_equal(weights(ours), weights(bare))


def test_learning_rate_callbacks_work_through_the_wrapper():
    def callbacks():
        return [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.8),
            keras.callbacks.ReduceLROnPlateau("loss", factor=0.5, patience=0, min_delta=10),
        ]

    ours = train(accumulating(), MICRO, epochs=3, callbacks=callbacks())
    big = train(sgd(), BIG, epochs=3, callbacks=callbacks())
    assert distance(ours, big) < 1e-5
    assert ours.optimizer.learning_rate.numpy() == big.optimizer.learning_rate.numpy() < 0.1 * 0.8**3 * 0.6


@pytest.fixture
def mixed_float16():
    keras.config.set_dtype_policy("mixed_float16")
    yield
    keras.config.set_dtype_policy("float32")


def test_mixed_float16_skips_the_update_that_holds_an_overflow(mixed_float16):
    x, y = data()
    x, y = x / 4, y / 4
    y[21] = 1e6
    big = train(sgd(), BIG, xy=(x, y))
    ours = train(accumulating(), MICRO, xy=(x, y))
    assert isinstance(ours.optimizer, GradientAccumulation)
    assert distance(ours, big) < 1e-3
    assert updates(ours.optimizer) == updates(big.optimizer) == 4
    assert ours.optimizer.dynamic_scale.numpy() == big.optimizer.dynamic_scale.numpy() == 2**13
    assert distance(train(sgd(), MICRO, xy=(x, y)), big) > 1e-2


def test_with_the_callback_the_loss_scale_settles_as_in_the_big_batch(mixed_float16):
    x, y = data(45)
    big = train(sgd(learning_rate=0.02), BIG, xy=(x * 2, y * 8))
    ours = train(
        accumulating(sgd(learning_rate=0.02)), MICRO, xy=(x * 2, y * 8), callbacks=[ExactAccumulation()]
    )
    assert ours.optimizer.dynamic_scale.numpy() == big.optimizer.dynamic_scale.numpy() < 2**15
    assert distance(ours, big) < 1e-3 < distance(ours, network())


def test_loss_scale_follows_the_global_policy_unless_told(mixed_float16):
    def scale(**options):
        return float(accumulating(**options).scale_loss(keras.ops.ones(())))

    assert (scale(), scale(loss_scale=False)) == (2**15, 1)
    model = network()
    model.compile(accumulating(loss_scale=False), "mse")
    assert isinstance(model.optimizer, GradientAccumulation)
    keras.config.set_dtype_policy("float32")
    assert (scale(), scale(loss_scale=True)) == (1, 2**15)
    assert scale(optimizer=optimizers.LossScaleOptimizer(sgd(), initial_scale=8.0)) == 8
