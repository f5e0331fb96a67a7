"""What `adapt` and a model with a fixed batch size are served."""

import keras
import numpy as np
import pytest

import keras_bigdata as kbd

pytestmark = pytest.mark.keras
X = np.random.default_rng(0).normal(size=(22, 2, 1)).astype("float32")
Y = X.sum(axis=1)


class Doubled(kbd.ArraySequence):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return 2 * x, y

    def __iter__(self):
        yield from super().__iter__()


def assert_adapts_to(data, values):
    layer = keras.layers.Normalization()
    layer.adapt(data)
    measured = [keras.ops.convert_to_numpy(each).item() for each in (layer.mean, layer.variance)]
    np.testing.assert_allclose(measured, [values.mean(), values.var()], rtol=1e-4)


@pytest.mark.parametrize(
    ("make", "factor"),
    [
        (kbd.ArraySequence, 1),
        (kbd.Loader, 1),
        (Doubled, 2),
        (lambda *arrays, **options: kbd.Loader(*arrays, **options).to_torch(), 1),
    ],
)
def test_adapt_measures_one_whole_pass_without_augment_and_moves_nothing(make, factor):
    data = make(
        X,
        Y,
        batch_size=4,
        steps_per_epoch=2,
        drop_remainder=True,
        augment=lambda x, y, rng: (x.repeat(2, axis=-1) + 5, y),
        transform=lambda x, y: (x + 1, y),
    )
    before = data.state_dict()
    assert_adapts_to(data, factor * (X + 1))
    assert data.state_dict() == before


@pytest.mark.timeout(60)
def test_adapt_takes_one_pass_of_an_endless_flow():
    assert_adapts_to(kbd.image.ImageDataGenerator(rescale=2).flow(X[..., None], Y, batch_size=4), 2 * X)


def compiled(*layers, batch_size=None, functional=False):
    inputs = outputs = keras.Input((2, 1), batch_size=batch_size)
    for layer in layers if functional else ():
        outputs = layer(outputs)
    model = keras.Model(inputs, outputs) if functional else keras.Sequential([inputs, *layers])
    model.compile(keras.optimizers.SGD(0.0), "mse")
    return model


def test_a_stateful_model_gets_only_whole_batches():
    rnn = keras.layers.SimpleRNN(1, stateful=True, kernel_initializer="zeros")
    model = compiled(rnn, batch_size=4)
    whole = kbd.ArraySequence(X, Y, batch_size=4, shuffle=False, drop_remainder=True)
    train, val = whole.split([0.5, 0.5], shuffle=False)
    history = model.fit(train, validation_data=val, verbose=0).history
    assert history["val_loss"] == pytest.approx([np.mean(Y[11:19] ** 2)])
    assert model.evaluate(whole, verbose=0) == pytest.approx(np.mean(Y[:20] ** 2))
    assert len(model.predict(whole, verbose=0)) == 20


def test_only_a_fixed_size_and_drop_remainder_together_leave_rows_out():
    def layers():
        return keras.layers.Flatten(), keras.layers.Dense(1, kernel_initializer="zeros")

    data = kbd.ArraySequence(X, Y, batch_size=4, drop_remainder=True)
    fixed, deferred = compiled(*layers(), batch_size=4, functional=True), keras.Sequential(list(layers()))
    deferred.compile("sgd", "mse")
    deferred(X[:4])
    assert fixed.evaluate(data, verbose=0) == pytest.approx(np.mean(Y[:20] ** 2))
    assert len(fixed.predict(data, verbose=0)) == 22
    for model, given in [(fixed, data.with_options(drop_remainder=False)), (deferred, data)]:
        assert model.evaluate(given, verbose=0) == pytest.approx(np.mean(Y**2))


def test_the_batches_that_keras_takes_to_build_a_model_cost_to_torch_no_epoch():
    loader = kbd.Loader(X, Y, batch_size=4)
    model = keras.Sequential([keras.layers.Flatten(), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    model.fit(loader.to_torch(), epochs=2, shuffle=False, verbose=0)
    assert loader.position[:3] == (1, 6, 44)
