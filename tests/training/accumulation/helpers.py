"""Tiny models and data. The oracle is always a bare Keras optimizer on the true big batch."""

from functools import cache

import keras
import numpy as np

from keras_bigdata.training.accumulation import GradientAccumulation

BACKEND = keras.backend.backend()
MICRO, STEPS, BIG = 4, 4, 16


def data(rows=48):
    rng = np.random.RandomState(rows)
    x = rng.normal(size=(rows, 5)).astype("float32")
    return x, (np.tanh(x[:, :2] * x[:, 2:4]) + 0.3).astype("float32")


def with_fixed_weights(model):
    rng = np.random.RandomState(0)
    for variable in model.weights:
        if variable.name in ("kernel", "embeddings"):
            variable.assign(rng.normal(scale=0.4, size=tuple(variable.shape)).astype("float32"))
    return model


def dense(units, **options):
    return keras.layers.Dense(units, kernel_initializer="zeros", **options)


def network(model_class=keras.Model, **options):
    inputs = keras.Input((5,))
    return with_fixed_weights(model_class(inputs, dense(2)(dense(6, activation="tanh", **options)(inputs))))


def sgd(**options):
    return keras.optimizers.SGD(**{"learning_rate": 0.1, "momentum": 0.9, **options})


def accumulating(optimizer=None, **options):
    return GradientAccumulation(optimizer or sgd(), STEPS, **options)


def train(optimizer, batch_size, *, model=None, xy=None, compile=None, **options):
    model = network() if model is None else model
    model.compile(optimizer, **{"loss": "mse", **(compile or {})})
    model.fit(
        *(xy or data()), batch_size=batch_size, **{"epochs": 2, "shuffle": False, "verbose": 0, **options}
    )
    return model


@cache
def big_batch(rows):
    """The usual oracle, shared because each `fit` compiles."""
    return train(sgd(), BIG, xy=data(rows))


def weights(model):
    return np.concatenate([np.ravel(w).astype("float64") for w in model.get_weights()])


def distance(a, b):
    return np.abs(weights(a) - weights(b)).max()


def updates(optimizer):
    return int(optimizer.iterations.numpy())


def hand_step(model, optimizer, x, y):
    """One step of a loop written by hand, in the manner of the running backend."""
    variables = model.trainable_variables

    def loss_of(prediction):
        return optimizer.scale_loss(keras.ops.mean(keras.ops.square(keras.ops.subtract(prediction, y))))

    if BACKEND == "tensorflow":
        import tensorflow as tf

        with tf.GradientTape() as tape:
            loss = loss_of(model(x))
        gradients = tape.gradient(loss, variables)
    elif BACKEND == "torch":
        model.zero_grad()
        loss_of(model(x)).backward()
        gradients = [variable.value.grad for variable in variables]
    else:
        import jax

        fixed = [variable.value for variable in model.non_trainable_variables]
        gradient = jax.grad(lambda values: loss_of(model.stateless_call(values, fixed, x)[0]))
        gradients = gradient([variable.value for variable in variables])
    optimizer.apply_gradients(zip(gradients, variables, strict=True))


def batches(size, xy=None):
    x, y = xy or data()
    return [(x[i : i + size], y[i : i + size]) for i in range(0, len(x), size)]
