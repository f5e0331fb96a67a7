"""The ways to weigh several outputs and masks, through `fit`, against scikit-learn's weights."""

import re

import keras
import numpy as np
import pytest
from sklearn.utils.class_weight import compute_sample_weight

import keras_bigdata as kbd

pytestmark = pytest.mark.keras

RNG = np.random.default_rng(0)


def loss_in_fit(model, loss, sequence):
    model.compile(keras.optimizers.SGD(0.0), loss)
    return model.fit(sequence, verbose=0).history["loss"][0]


def identity(name):
    return keras.layers.Dense(3, kernel_initializer="identity", name=name)


def pixel_loss(mask, predicted):
    # On PyTorch, Keras 3.16's own sparse loss fails in the backward pass for any mask, weighted or not.
    return keras.losses.categorical_crossentropy(
        keras.ops.one_hot(keras.ops.cast(mask, "int32"), 3), predicted
    )


def balanced_loss(probabilities, labels):
    chosen = np.take_along_axis(probabilities, labels[..., None], -1).ravel()
    return np.mean(-np.log(chosen) * compute_sample_weight("balanced", labels.ravel()))


def probabilities(*shape):
    return RNG.dirichlet([5, 5, 5], shape).astype("float32")


def test_each_of_several_outputs_is_weighed_by_its_own_classes():
    x, y = probabilities(40), {"a": RNG.choice(3, 40, p=[0.7, 0.2, 0.1]), "b": np.arange(40) // 30}
    sequence = kbd.ArraySequence(x, y, batch_size=20)
    weights = sequence.class_weights()

    def weigh(x, y):
        return x, y, {name: np.array([weights[name][label] for label in y[name]]) for name in y}

    given = keras.Input((3,))
    model = keras.Model(given, {name: identity(name)(given) for name in y})
    losses = dict.fromkeys(y, "sparse_categorical_crossentropy")
    found = loss_in_fit(model, losses, sequence.with_options(transform=weigh))
    assert found == pytest.approx(sum(balanced_loss(x, labels) for labels in y.values()), rel=1e-4)
    assert kbd.Loader(x, (y["b"], x[:, 0], y["a"])).class_weights() == (weights["b"], None, weights["a"])


def test_the_error_for_masks_names_a_way_that_works():
    x, y = probabilities(8, 4, 4), RNG.choice(3, (8, 4, 4), p=[0.8, 0.15, 0.05])
    names = {"np": np, "classes": 3, "loader": kbd.ArraySequence(x, y, batch_size=4)}
    with pytest.raises(kbd.DataError, match=r"sample weights.*y\.argmax\(-1\)") as caught:
        names["loader"].class_weights()
    counting, weighing = re.findall("`(.+?)`", str(caught.value))
    exec(counting, names)
    model = keras.Sequential([keras.Input((4, 4, 3)), identity("mask")])
    found = loss_in_fit(model, pixel_loss, eval(weighing, names))
    assert found == pytest.approx(balanced_loss(x, y), rel=1e-4)
