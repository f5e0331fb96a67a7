"""Fails when Keras changes something that accumulation/keras_private.py relies on."""

import keras
import pytest

from keras_bigdata.training import keras_link
from keras_bigdata.training.accumulation import keras_private
from tests.training.accumulation.helpers import BACKEND, data, network, sgd

pytestmark = [pytest.mark.keras, pytest.mark.fit]


def test_an_optimizer_knows_its_variables():
    variables, optimizer = network().trainable_variables, sgd()
    optimizer.build(variables)
    assert list(map(id, keras_private.built_variables(optimizer))) == list(map(id, variables))
    assert keras_private.positions(optimizer, [variables[2], variables[0]]) == [2, 0]
    with pytest.raises(ValueError, match="Unknown variable"):
        keras_private.positions(optimizer, network().trainable_variables)


@pytest.mark.skipif(BACKEND != "jax", reason="only JAX shards and detaches variables here")
def test_a_variable_has_a_layout_and_can_be_detached():
    model = network()
    variable = model.weights[0]
    assert "_layout" in vars(variable)
    assert keras_private.layout(variable) is None
    assert not keras_private.is_detached(variable)
    model._purge_model_variables(trainable_variables=True)
    assert keras_private.is_detached(variable)


def test_nested_layers_and_their_float16_variables_are_found():
    half = keras.layers.Dense(2, dtype="mixed_float16", kernel_initializer="zeros")
    norm = keras.layers.LayerNormalization(dtype="mixed_float16")
    model = keras.Sequential([keras.Input((5,)), network(), keras.Sequential([half, norm])])
    assert norm in keras_private.layers_in(model)
    assert set(map(id, keras_private.float16_variables(model))) == {id(half.kernel), id(half.bias)}


def test_a_mask_is_found_and_joins_the_weights():
    masked = keras.layers.Masking()(keras.ops.array([[[1.0], [0.0]]]))
    weights = keras_private.masked_weights(keras.ops.array([[2.0, 3.0]]), keras_private.mask_of(masked))
    assert keras.ops.convert_to_numpy(weights).tolist() == [[2, 0]]
    assert keras_private.mask_of(keras.ops.ones(1)) is None


def test_each_call_of_a_compiled_loss_can_be_replaced():
    model, (x, y) = network(), data(4)
    model.compile(sgd(), "mse", loss_weights=0.5)
    keras_private.intercept_losses(model, lambda compute: compute(lambda *_: keras.ops.array(6.0)) + 1)
    assert float(model.compute_loss(x, y, y)) == 4


def test_fit_runs_a_train_step_and_a_callback_order_set_when_training_begins():
    events = []

    class Late(keras.callbacks.Callback):
        def on_train_begin(self, logs=None):
            own = self.model.train_step
            keras_private.remake_train_function(self.model, lambda *args: events.append("step") or own(*args))
            keras_link.move_callback(self, "first")

        def on_epoch_end(self, epoch, logs=None):
            events.append("late")

    early = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: events.append("early"))
    model = network()
    model.compile(sgd(), "mse")
    callbacks = [early, keras.callbacks.CallbackList([Late()])]
    model.fit(*data(4), verbose=0, callbacks=callbacks)
    assert events[0] == "step"
    assert events[-2:] == ["late", "early"]
    assert callbacks[0] is early
    assert "train_step" not in vars(model)
