"""Resuming models that are not a plain stack of layers, and fits whose callbacks use the sequence."""

import keras
import pytest

from tests.callbacks.checkpoint.helpers import (
    Crash,
    Watch,
    X,
    Y,
    assert_same,
    crash,
    new_data,
    new_model,
    run,
)


class NoCall(keras.Model):
    """As a VAE or a GAN is written: each optimizer is built by the first step, for one part."""

    def __init__(self, optimizers):
        super().__init__()
        keras.utils.set_random_seed(1)
        self.parts = [keras.Sequential([keras.Input((3,)), keras.layers.Dense(1)]) for _ in range(2)]
        self.tracker = keras.metrics.Mean(name="loss")
        self.built = keras.backend.backend() == "torch"
        self.compile(keras.optimizers.Adam(), run_eagerly=True)
        self.second = keras.optimizers.Adam() if optimizers == 2 else None

    def train_step(self, data):
        x, y = data
        for part, optimizer in zip(self.parts, filter(None, (self.optimizer, self.second)), strict=False):
            error = keras.ops.stop_gradient(part(x)) - y
            slopes = [keras.ops.matmul(keras.ops.transpose(x), error), keras.ops.sum(error, axis=0)]
            if keras.backend.backend() == "torch":
                import torch

                with torch.no_grad():
                    optimizer.apply(slopes, part.trainable_variables)
            else:
                optimizer.apply(slopes, part.trainable_variables)
            self.tracker.update_state(error**2)
        return {"loss": self.tracker.result()}


@pytest.mark.keras
@pytest.mark.skipif(keras.backend.backend() == "jax", reason="a train step there is stateless")
@pytest.mark.parametrize("optimizers", [1, 2])
def test_a_model_with_its_own_train_step_and_optimizers_resumes(tmp_path, optimizers):
    crash(tmp_path, (1, 2), NoCall(optimizers), every=1, epochs=2)
    resumed = run(tmp_path, NoCall(optimizers), every=1, epochs=2)
    assert_same(resumed, run(None, NoCall(optimizers), epochs=2))


def test_inner_models_are_no_change_when_the_script_runs_again_in_one_process(tmp_path):
    class Outer(keras.Model):
        def __init__(self):
            super().__init__()
            keras.utils.set_random_seed(1)
            inputs = keras.Input((3,))
            self.base = keras.Model(inputs, keras.layers.Dense(2)(inputs))
            self.head = keras.Sequential([keras.layers.Dense(1)])
            self.compile("sgd", "mse", run_eagerly=True)

        def call(self, x):
            return self.head(self.base(x))

    def data():
        return new_data(X[:20], Y[:20])

    # The resumed model is built on the short batch.
    crash(tmp_path, (0, 3), Outer(), data(), every=1)
    assert_same(run(tmp_path, Outer(), data(), every=1), run(None, Outer(), data()))


def test_a_callback_that_peeks_and_sets_the_epoch_does_not_restart_a_resumed_one(tmp_path):
    def script():
        data = new_data()
        peek = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, _: (data.set_epoch(epoch), next(iter(data)))
        )
        return {"data": data, "callbacks": [peek], "every": 1, "steps_per_epoch": 3}

    crash(tmp_path, (1, 2), **script())
    assert_same(run(tmp_path, **script()), run(None, steps_per_epoch=3))


def test_a_resume_that_failed_leaves_no_first_epoch_on_the_model(tmp_path):
    def fail(*_):
        raise Crash

    run(tmp_path / "old", epochs=2)
    model = new_model()
    with pytest.raises(Crash):
        run(tmp_path / "old", model, callbacks=[keras.callbacks.LambdaCallback(on_epoch_begin=fail)])
    assert run(tmp_path / "new", model).history.epoch == [0, 1, 2]


class Nested(NoCall):
    """Its second optimizer lies wherever `hold` puts it."""

    def __init__(self, hold):
        super().__init__(1)
        second = keras.optimizers.Adam()
        hold(self, second)
        self.find = lambda: second

    second = property(lambda self: self.find(), lambda self, value: None)


@pytest.mark.keras
@pytest.mark.skipif(keras.backend.backend() == "jax", reason="a train step there is stateless")
@pytest.mark.parametrize(
    "hold",
    [
        lambda model, optimizer: setattr(model, "held", {"critic": optimizer}),
        lambda model, optimizer: setattr(model, "held", [("critic", [optimizer])]),
        lambda model, optimizer: model.parts[1].compile(optimizer),
    ],
    ids=["dict", "list", "inner model"],
)
def test_an_optimizer_is_saved_wherever_the_model_holds_it(tmp_path, hold):
    crash(tmp_path, (0, 2), Nested(hold), every=1, epochs=1)
    assert_same(run(tmp_path, Nested(hold), epochs=1), run(None, Nested(hold), epochs=1))


@pytest.mark.keras
def test_normalization_resumes_with_its_saved_statistics_and_as_best_weights(tmp_path):
    def script(directory, sample, *callbacks):
        keras.utils.set_random_seed(1)
        normalize = keras.layers.Normalization()
        normalize.adapt(sample)
        model = keras.Sequential([keras.Input((3,)), normalize, keras.layers.Dense(1)])
        model.compile("sgd", "mse", run_eagerly=True)
        stopper = keras.callbacks.EarlyStopping("loss", min_delta=100, patience=9, restore_best_weights=True)
        return run(directory, model, callbacks=[stopper, *callbacks], epochs=2)

    with pytest.raises(Crash):
        script(tmp_path, X[:12], Watch((1, 0)))
    assert_same(script(tmp_path, X[12:]), script(None, X[:12]))
