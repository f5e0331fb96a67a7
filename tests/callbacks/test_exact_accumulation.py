import keras
import numpy as np
import pytest

from keras_bigdata.callbacks import ExactAccumulation
from tests.training.accumulation.conftest import quick_compiles  # noqa: F401
from tests.training.accumulation.helpers import (
    BACKEND,
    BIG,
    MICRO,
    accumulating,
    big_batch,
    data,
    dense,
    distance,
    hand_step,
    network,
    sgd,
    train,
    weights,
)

pytestmark = [pytest.mark.keras, pytest.mark.fit]


def test_the_group_closes_before_validation_and_before_callbacks_that_stand_earlier():
    def run(optimizer, batch_size, *last):
        seen = []
        model = network()
        record = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: seen.append(weights(model)))
        callbacks = [keras.callbacks.SwapEMAWeights(), record, *last]
        validation = {"validation_data": data(4), "validation_freq": 2}
        train(optimizer, batch_size, model=model, xy=data(45), callbacks=callbacks, **validation)
        return np.concatenate([*seen, model.history.history["val_loss"]])

    ema = {"use_ema": True, "ema_momentum": 0.5}
    big = run(sgd(**ema), BIG)
    assert np.abs(run(accumulating(sgd(**ema)), MICRO, ExactAccumulation()) - big).max() < 1e-5


def test_counting_starts_on_a_model_that_was_already_traced_and_is_traced_once():
    ours = train(accumulating(sgd(learning_rate=0.0)), MICRO, epochs=1)
    ours.optimizer.learning_rate = 0.1
    functions = []
    for _ in range(2):
        ours.fit(*data(45), batch_size=MICRO, shuffle=False, verbose=0, callbacks=[ExactAccumulation()])
        functions.append(ours.train_function)
    assert distance(ours, big_batch(45)) < 1e-5
    assert functions[0] is functions[1]

    ours.train_on_batch(*data(4))
    ours.evaluate(*data(4), verbose=0, callbacks=[ExactAccumulation()])
    assert ours.optimizer.pending == 1


@pytest.mark.skipif(BACKEND == "jax", reason="on JAX a model's state holds just one optimizer")
def test_a_custom_train_step_with_an_optimizer_of_its_own():
    class Custom(keras.Model):
        def train_step(self, batch):
            hand_step(self, self.parts["main"], *batch)
            return {}

    model = network(Custom)
    model.parts = {"main": accumulating()}
    train(None, MICRO, model=model, xy=data(45), compile={"loss": None}, callbacks=[ExactAccumulation()])
    assert distance(model, big_batch(45)) < 1e-5


@pytest.mark.skipif(BACKEND != "tensorflow", reason="a TensorFlow habit")
def test_a_train_step_that_is_already_a_traced_function():
    import tensorflow as tf

    class Traced(keras.Model):
        @tf.function(reduce_retracing=True)
        def train_step(self, batch):
            hand_step(self, self.optimizer, *batch)
            return {}

    model = train(accumulating(sgd(learning_rate=0.0)), MICRO, model=network(Traced), xy=data(45), epochs=1)
    model.optimizer.learning_rate = 0.1
    model.fit(
        *data(45), batch_size=MICRO, epochs=2, shuffle=False, verbose=0, callbacks=[ExactAccumulation()]
    )
    assert distance(model, big_batch(45)) < 1e-5


@pytest.mark.skipif(BACKEND != "jax", reason="the stateless form of a train step")
def test_a_custom_stateless_train_step():
    import jax

    class Custom(keras.Model):
        def train_step(self, state, batch):
            trainable, fixed, own, metrics = state
            x, y = batch
            gradients = jax.grad(lambda w: ((self.stateless_call(w, fixed, x)[0] - y) ** 2).mean())(trainable)
            trainable, own = self.optimizer.stateless_apply(own, gradients, trainable)
            return {}, (trainable, fixed, own, metrics)

    ours = train(accumulating(), MICRO, model=network(Custom), xy=data(45), callbacks=[ExactAccumulation()])
    assert distance(ours, big_batch(45)) < 1e-5


def begin_training(callback, model, optimizer, loss="mse"):
    model.compile(optimizer, loss)
    callback.set_model(model)
    callback.on_train_begin()


def test_batch_normalization_gets_one_warning_unless_it_is_frozen():
    norms = keras.Sequential([keras.layers.BatchNormalization(), keras.layers.BatchNormalization()])
    model, callback = keras.Sequential([keras.Input((5,)), norms, dense(2)]), ExactAccumulation()
    with pytest.warns(UserWarning, match="GroupNormalization") as caught:
        begin_training(callback, model, accumulating())
        callback.on_train_begin()
    assert len(caught) == 1

    norms.trainable = False
    begin_training(ExactAccumulation(), model, accumulating())


@pytest.mark.parametrize("reduction", ["sum", "none"])
def test_a_loss_that_is_not_a_mean_over_samples_gets_a_warning(reduction):
    loss = keras.losses.MeanSquaredError(reduction=reduction)
    with pytest.warns(UserWarning, match=f"reduction='{reduction}'"):
        begin_training(ExactAccumulation(), network(), accumulating(), loss)


def test_a_model_without_the_wrapper_is_an_error():
    with pytest.raises(ValueError, match="found no GradientAccumulation"):
        begin_training(ExactAccumulation(), network(), sgd())
