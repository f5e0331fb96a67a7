"""The wrapper outside `fit`: loops written by hand, its state and its errors."""

import keras
import numpy as np
import pytest
from keras import ops, optimizers

from keras_bigdata.training.accumulation import GradientAccumulation
from tests.training.accumulation.helpers import (
    BACKEND,
    BIG,
    MICRO,
    accumulating,
    batches,
    data,
    distance,
    hand_step,
    network,
    sgd,
    train,
    updates,
    weights,
)

pytestmark = [pytest.mark.keras, pytest.mark.fit]

KINDS = [
    kind
    for kind in vars(optimizers).values()
    if isinstance(kind, type) and issubclass(kind, optimizers.Optimizer)
    if kind.__name__ not in ("Optimizer", "LossScaleOptimizer", "MultiOptimizer")
]


def variable(value, dtype="float32"):
    return keras.Variable(np.array(value, dtype), dtype=dtype)


def tensor(value, dtype="float32"):
    return ops.convert_to_tensor(np.array(value, dtype))


def test_a_loop_by_hand_moves_the_weights_only_on_updates():
    big, optimizer = network(), sgd()
    for x, y in batches(BIG, data(40)):
        hand_step(big, optimizer, x, y)

    ours, optimizer = network(), accumulating()
    moved = []
    for x, y in batches(MICRO, data(40)):
        before = weights(ours)
        hand_step(ours, optimizer, x, y)
        moved.append(bool((weights(ours) != before).any()))
    assert moved == [False, False, False, True] * 2 + [False, False]
    assert (optimizer.pending, updates(optimizer)) == (2, 2)
    assert distance(ours, big) > 1e-2
    optimizer.flush()
    optimizer.flush()
    assert distance(ours, big) < 1e-5
    assert (optimizer.pending, updates(optimizer)) == (0, 3)


@pytest.mark.skipif(BACKEND == "torch", reason="torch loops are eager")
def test_a_compiled_loop_by_hand():
    x, optimizer = variable([1, 2]), GradientAccumulation(optimizers.SGD(0.5), 2)
    optimizer.build([x])
    gradients = [tensor([1, 0]), tensor([3, 2]), tensor([8, 8])]
    if BACKEND == "jax":
        import jax

        step, values, state = (
            jax.jit(optimizer.stateless_apply),
            [x.value],
            [v.value for v in optimizer.variables],
        )
        for gradient in gradients:
            values, state = step(state, [gradient], values)
        x.assign(values[0])
        optimizer.set_weights(state)
    else:
        import tensorflow as tf

        step = tf.function(lambda gradient: optimizer.apply([gradient], [x]))
        for gradient in gradients:
            step(gradient)
    assert x.numpy().tolist() == [0, 1.5]
    optimizer.flush()
    assert x.numpy().tolist() == [-4, -2.5]


@pytest.mark.parametrize("kind", KINDS)
def test_wraps_every_optimizer(kind):
    gradients = np.random.RandomState(0).normal(size=(2, 3, 2, 2))
    ours, big = variable([[1, 2], [3, 4]]), variable([[1, 2], [3, 4]])
    wrapper, bare = GradientAccumulation(kind(), 3), kind()
    for group in gradients:
        bare.apply([tensor(group.mean(0))], [big])
        for gradient in group:
            wrapper.apply([tensor(gradient)], [ours])
    np.testing.assert_allclose(ours.numpy(), big.numpy(), atol=1e-6, rtol=0)
    assert np.abs(ours.numpy() - [[1, 2], [3, 4]]).max() > 2e-6


def test_half_precision_gradients_add_up_in_float32():
    x, optimizer = variable([0], "float16"), GradientAccumulation(optimizers.SGD(1.0), 4)
    for gradient in (2048, 1, 1, 0):  # in float16, 2048 + 1 is 2048
        optimizer.apply([tensor([gradient], "float16")], [x])
    assert x.numpy().tolist() == [-512.5]


def test_a_variable_moves_only_if_some_micro_batch_reached_it():
    always, once, never = variable([1]), variable([1]), variable([1])
    optimizer = GradientAccumulation(optimizers.SGD(1.0, weight_decay=0.5), 2)
    optimizer.apply([tensor([2]), tensor([4]), None], [always, once, never])
    with pytest.warns(UserWarning, match="Gradients do not exist"):
        optimizer.apply([tensor([4]), None, None], [always, once, never])
    assert [v.numpy().item() for v in (always, once, never)] == [0.5 - 3, 0.5 - 2, 1]


def test_float8_scales_keep_their_maximum():
    scale, weight = variable([1]), variable([1])
    scale.overwrite_with_gradient = True
    optimizer = GradientAccumulation(optimizers.SGD(1.0), 3)
    for gradient in (2, 7, 3):
        optimizer.apply([tensor([gradient]), tensor([gradient])], [scale, weight])
    assert (scale.numpy().item(), weight.numpy().item()) == (7, -3)


def test_settings_reach_the_inner_optimizer():
    inner, x, decayed = optimizers.SGD(1.0, weight_decay=0.5), variable([1]), variable([1])
    optimizer = GradientAccumulation(inner, np.int64(2))
    optimizer.exclude_from_weight_decay([x])
    optimizer.learning_rate = 0.25
    for _ in range(2):
        optimizer.apply([tensor([2])] * 2, [x, decayed])
    assert optimizer.inner_optimizer is inner
    assert (x.numpy().item(), decayed.numpy().item()) == (0.5, 0.375)


@pytest.mark.parametrize("loss_scale", [False, True])
def test_a_used_optimizer_keeps_its_momentum(loss_scale):
    inner, x = optimizers.SGD(1.0, momentum=0.5), variable([0])
    inner.apply([tensor([4])], [x])
    optimizer = GradientAccumulation(inner, 2, loss_scale=loss_scale)
    for _ in range(2):
        optimizer.apply([tensor([0])], [x])
    assert x.numpy().item() == -4 - 2


def test_the_extra_state_is_one_copy_of_the_trainable_weights():
    def elements(optimizer):
        optimizer.build(network().trainable_variables)
        return sum(int(np.prod(v.shape)) for v in optimizer.variables)

    extra = elements(accumulating(optimizers.Adam())) - elements(optimizers.Adam())
    assert extra - network().count_params() in range(10)


def test_an_error_in_the_first_step_is_the_one_reported():
    def loss(y, prediction):
        if model.train_function is not None:
            raise ZeroDivisionError("in the loss")
        return ops.mean(prediction)

    model = network()
    with pytest.raises(ZeroDivisionError, match="in the loss"):
        train(accumulating(), MICRO, model=model, compile={"loss": loss})


@pytest.mark.skipif(BACKEND != "torch", reason="traced code cannot read a value back")
def test_no_step_reads_a_value_back_from_the_device():
    with keras.device("meta"):  # any read of such a tensor raises
        x = keras.Variable("zeros", shape=(2,))
    optimizer = GradientAccumulation(optimizers.SGD(), 4, loss_scale=True)
    with keras.device("meta"):
        optimizer.build([x])
    for _ in range(3):
        optimizer.apply([x.value.detach()], [x])
    assert optimizer.pending == 3


@pytest.mark.parametrize("steps", [0, -1, 2.0, 2.5, "4", True, None])
def test_bad_steps(steps):
    with pytest.raises(ValueError, match="steps must be an integer of 1 or more"):
        GradientAccumulation("sgd", steps)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: accumulating(sgd(gradient_accumulation_steps=2)), "already accumulates"),
        (lambda: accumulating(accumulating()), "already accumulates"),
        (lambda: accumulating(optimizers.LossScaleOptimizer(sgd(gradient_accumulation_steps=2))), "already"),
        (lambda: accumulating("no_such_optimizer"), "no_such_optimizer"),
        (lambda: GradientAccumulation(None, 2), "optimizer is None"),
        (lambda: accumulating(loss_scale=128), "loss_scale must be"),
        (lambda: accumulating(optimizers.LossScaleOptimizer(sgd()), loss_scale=False), "Drop one"),
        (lambda: optimizers.LossScaleOptimizer(accumulating()), "outermost"),
        (lambda: accumulating().apply([tensor([1])]), "Pass the variables"),
        (lambda: accumulating().apply([tensor([1])] * 2, [variable([1])]), "2 gradients for 1"),
        (lambda: accumulating().apply([None], [variable([1])]), "Every gradient is None"),
        (lambda: setattr(accumulating(), "clipnorm", 1.0), "Set optimizer.inner_optimizer.clipnorm"),
        (lambda: setattr(accumulating(loss_scale=True), "momentum", 0.5), "inner_optimizer.momentum"),
        (lambda: accumulating().set_weights([]), "optimizer.build"),
    ],
)
def test_misuse_is_a_clear_error(call, message):
    with pytest.raises(ValueError, match=message):
        call()
