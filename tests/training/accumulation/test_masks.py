"""Masks, weights and lengths. Warnings fail a test, so each exact case also shows that it is silent."""

import warnings
from contextlib import contextmanager

import keras
import numpy as np
import pytest
from keras import ops

import keras_bigdata as kbd
from tests.training.accumulation.helpers import BACKEND, dense, distance, sgd, train, with_fixed_weights
from tests.training.accumulation.sequences import TOKENS, Trimmed, crossentropy, masking, tagger, tokens

pytestmark = [pytest.mark.keras, pytest.mark.fit]


def fitted(model, optimizer, size, loss, arrays, trimmed=False, callbacks=(), **compile):
    if trimmed:
        source = {"xy": (Trimmed(arrays, size),), "batch_size": None}
    else:
        source = {"xy": arrays[:2], "batch_size": size, "sample_weight": (*arrays, None)[2]}
    return train(optimizer, model=model, compile={"loss": loss, **compile}, callbacks=[*callbacks], **source)


def accumulated(model, *data, loss_scale=False, **options):
    optimizer = kbd.GradientAccumulation(sgd(), 3, loss_scale=loss_scale)
    return fitted(model, optimizer, 2, *data, callbacks=[kbd.callbacks.ExactAccumulation()], **options)


def gap(make, *data, loss_scale=False, **options):
    ours = accumulated(make(), *data, loss_scale=loss_scale, **options)
    # TensorFlow runs the oracle's few steps sooner than it traces them.
    eager = {"run_eagerly": BACKEND == "tensorflow", "steps_per_execution": 1}
    return distance(ours, fitted(make(), sgd(), 6, *data, **options | eager))


def test_mask_zero_with_sample_weights_and_loss_scaling_over_different_lengths():
    assert gap(lambda: tagger(masking()), crossentropy(), tokens(), trimmed=True, loss_scale=True) < 1e-5


def test_a_masking_layer_behind_a_trained_one():
    def make():
        layers = [dense(3, use_bias=False), keras.layers.Masking(), dense(1)]
        return with_fixed_weights(keras.Sequential([keras.Input((5, 1)), *layers]))

    x, y, _ = (array[..., None] / np.float32(TOKENS) for array in tokens())
    assert gap(make, "mse", (x, y), steps_per_execution=2) < 1e-5


def test_fully_masked_micro_batches_and_groups_keep_the_regularizer():
    # The first of a group, the last of a group, and a whole group.
    x, y, _ = tokens((0, 0, 4, 1, 2, 5, 3, 1, 5, 5, 0, 0, 0, 0, 0, 0, 0, 0))
    assert gap(tagger, crossentropy(ignore_class=0), (x, y)) < 1e-5


def test_mask_zero_ignore_class_and_a_mean_by_weights_together():
    loss = crossentropy(ignore_class=3, reduction="mean_with_sample_weight")
    x, y, weights = tokens()
    assert gap(lambda: tagger(masking()), loss, (x, y, weights + 0.5)) < 1e-5


def test_a_mean_by_one_weight_for_each_sample():
    x, y, weights = tokens()
    arrays = (x / np.float32(TOKENS), y[:, :2] / np.float32(TOKENS), weights[:, 2])
    loss = keras.losses.MeanSquaredError(reduction="mean_with_sample_weight")
    assert gap(lambda: keras.Sequential([keras.Input((5,)), dense(2)]), loss, arrays) < 1e-5


def test_weighted_steps_divide_by_the_padding_that_the_big_batch_would_have():
    options = {"trimmed": True, "loss_scale": True, "loss_weights": 0.5}
    assert gap(tagger, crossentropy(), tokens(), **options) < 1e-5


def stepper(model):
    model.compile(kbd.GradientAccumulation(sgd(), 3), crossentropy())
    count(model)
    return model


def count(model):
    callback = kbd.callbacks.ExactAccumulation()
    callback.set_model(model)
    callback.on_train_begin()


def test_a_model_saved_in_mid_group_remembers_the_longest_batch_and_reports_its_own_loss(tmp_path):
    small, big = Trimmed(tokens(), 2), tagger()
    model = stepper(tagger())
    big.compile(sgd(), crossentropy())
    model.train_on_batch(*small[0])
    model.reset_metrics()
    assert model.train_on_batch(*small[1]) == pytest.approx(big.test_on_batch(*small[1]), rel=1e-5)
    model.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    count(model)
    model.train_on_batch(*small[2])
    big.train_on_batch(*Trimmed(tokens(), 6)[0])
    assert distance(model, big) < 1e-5


def test_a_group_stored_without_lengths_goes_on_exactly():
    x, y, _ = tokens((5,) * 5)
    model, big = stepper(tagger()), tagger()
    model.train_on_batch(x[:2], y[:2])
    # As the first release left them: the unit in samples, and plain flags.
    counters = {variable.name: variable for variable in model.optimizer.variables}
    counters["window_unit"].assign(2.0)
    counters["window_reached"].assign(np.ones(3))
    for rows in (slice(2, 4), slice(4, 5)):
        model.train_on_batch(x[rows], y[rows])
    big.compile(sgd(), crossentropy())
    big.train_on_batch(x, y)
    assert distance(model, big) < 1e-5


@contextmanager
def warned_once(match):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        yield
    assert [match in str(each.message) for each in caught] == [True]


def one_warning(match, model, loss, *batches):
    model.compile(kbd.GradientAccumulation(sgd(), 3), loss, run_eagerly=BACKEND != "jax")
    with warned_once(match):
        count(model)
        for batch in batches:
            model.train_on_batch(*batch)


def test_several_masked_losses_get_one_warning():
    x, y, _ = tokens((2, 5))
    one_warning("several losses", tagger(masking(), outputs=2), [crossentropy()] * 2, *[(x, (y, y))] * 2)


def test_a_term_added_by_a_layer_gets_a_warning_beside_a_mask():
    class Penalized(keras.layers.Embedding):
        def call(self, inputs):
            outputs = super().call(inputs)
            self.add_loss(ops.mean(outputs**2))
            return outputs

    one_warning("add_loss", tagger(Penalized(TOKENS, 3, mask_zero=True)), crossentropy(), tokens((2, 5)))


def test_a_loss_that_masks_by_itself_gets_a_warning():
    def loss(y, logits):
        real = ops.cast(y > 0, "float32")
        return ops.sum(ops.sparse_categorical_crossentropy(y, logits, True) * real) / ops.sum(real)

    one_warning("reduces the whole batch itself", tagger(), loss, tokens((2, 5))[:2])


def test_padding_that_the_big_batch_would_train_on_gets_a_warning():
    with warned_once("train on its padding"):
        accumulated(tagger(), crossentropy(), tokens((2, 1, 5, 3))[:2], trimmed=True)


def test_sizes_that_vary_along_two_axes_get_a_warning():
    model = keras.Sequential([keras.Input((None, None, 1)), dense(1)])
    pictures = [np.ones(shape, "float32") for shape in ((1, 2, 3, 1), (1, 3, 2, 1))]
    one_warning("several axes", model, "mse", *[(x, x, x[..., 0]) for x in pictures])


def test_an_activity_regularizer_is_exact_or_gets_a_warning(recwarn):
    found = gap(lambda: tagger(activity_regularizer="l2"), crossentropy(), tokens((5,) * 5)[:2])
    assert sum("sums activity regularizers" in str(each.message) for each in recwarn) == (found > 1e-5)


@pytest.mark.skipif(BACKEND == "torch", reason="torch counts in Python numbers")
def test_a_loss_computed_in_an_inner_trace_still_trains_and_gets_a_warning():
    compiled = pytest.importorskip(BACKEND).jit if BACKEND == "jax" else pytest.importorskip(BACKEND).function

    class Inner(keras.Model):
        def compute_loss(self, x, y, y_pred, sample_weight=None, training=True):
            return compiled(lambda y, y_pred: keras.Model.compute_loss(self, None, y, y_pred))(y, y_pred)

    arrays = tokens((3,) * 5)[:2]
    with warned_once("own train_step or compute_loss"):
        assert gap(lambda: tagger(model_class=Inner), crossentropy(ignore_class=0), arrays) < 1e-5
