"""What happens when the script or the data is not what it was."""

import shutil

import keras
import numpy as np
import pytest

from tests.callbacks.checkpoint.helpers import Watch, X, Y, assert_same, crash, new_data, new_model, run

SGD = keras.optimizers.SGD


@pytest.fixture(scope="module")
def halfway(tmp_path_factory):
    directory = tmp_path_factory.mktemp("halfway")
    crash(directory, (1, 2), every=1)
    return directory


@pytest.fixture
def directory(halfway, tmp_path):
    return shutil.copytree(halfway, tmp_path / "run")


@pytest.mark.parametrize(
    ("options", "named"),
    [({"seed": 5}, "seed"), ({"batch_size": 4}, "batch_size"), ({"x": X[:18], "y": Y[:18]}, "18")],
)
def test_changed_data_or_order_is_named(directory, options, named):
    with pytest.raises(ValueError, match=f"Cannot resume from .*kbd.*{named}"):
        run(directory, None, new_data(**options))


def test_changed_steps_per_epoch_of_fit_is_named(directory):
    with pytest.raises(ValueError, match="steps_per_epoch"):
        run(directory, steps_per_epoch=3)


def frozen():
    model = new_model()
    model.layers[0].kernel.trainable = False
    return model


@pytest.mark.parametrize(
    ("model", "named"),
    [
        (lambda: new_model(units=5), "layer hidden, units was 4 and is now 5"),
        (lambda: new_model(rate=0.5), "rate was 0.25 and is now 0.5"),
        (frozen, "hidden/kernel, trainable was True"),
        (lambda: new_model("adam"), "optimizer has changed.*SGD.*Adam"),
        (lambda: new_model(SGD(0.0625)), "optimizer has changed.*momentum"),
        (lambda: new_model(SGD(lambda: 0.1, momentum=0.5)), "learning rate"),
    ],
)
def test_a_changed_model_or_optimizer_is_named(directory, model, named):
    with pytest.raises(ValueError, match=named):
        run(directory, model())


def test_an_edited_learning_rate_is_announced_once_and_used(directory):
    with pytest.warns(UserWarning, match="learning rate of optimizer was 0.0625 and is now 0.125"):
        model = run(directory, new_model(SGD(0.125, momentum=0.5)))
    assert (float(model.optimizer.learning_rate.numpy()), int(model.optimizer.iterations.numpy())) == (
        0.125,
        12,
    )
    run(directory, new_model(SGD(0.125, momentum=0.5)))


def test_an_edited_loss_or_setting_is_announced(directory):
    with pytest.warns(UserWarning, match="loss was 'mse' and is now 'mae'.*momentum was 0.5 and is now 0.9"):
        run(directory, new_model(SGD(0.0625, momentum=0.9), "mae"))


def test_changed_metrics_restart_the_logs_of_the_epoch(directory):
    with pytest.warns(UserWarning, match="metrics have changed"):
        model = run(directory, new_model(metrics=["mae"]))
    np.testing.assert_equal(model.get_weights(), run(None).get_weights())


def test_initial_epoch_may_not_skip_the_rest_of_an_epoch(directory):
    with pytest.raises(ValueError, match="initial_epoch=2"):
        run(directory, initial_epoch=2)


def test_moved_data_other_workers_and_another_budget_are_no_change(tmp_path):
    (tmp_path / "old").mkdir()
    np.save(tmp_path / "old/x.npy", X)
    crash(tmp_path / "run", (1, 2), None, new_data(tmp_path / "old/x.npy"), every=1)
    shutil.copytree(tmp_path / "old", tmp_path / "new", copy_function=shutil.copy)
    moved = new_data(tmp_path / "new/x.npy", workers=3, memory="20MB")
    assert_same(run(tmp_path / "run", None, moved, callbacks=[watch := Watch()]), run(None))
    assert watch.steps[0] == (1, 2)


def test_parts_that_keras_cannot_serialize_are_no_obstacle(tmp_path):
    class Halving(keras.optimizers.schedules.LearningRateSchedule):
        def __call__(self, step):
            return 0.1 / (1 + keras.ops.cast(step, "float32"))

    class Scale(keras.layers.Layer):
        def __init__(self, factor):
            super().__init__()
            self.factor = factor

        def call(self, x):
            return x * self.factor[0]

    def model():
        keras.utils.set_random_seed(1)
        layers = [
            keras.Input((3,)),
            Scale(np.ones(1)),
            keras.layers.Lambda(lambda x: x),
            keras.layers.Dense(1),
        ]
        model = keras.Sequential(layers)
        model.compile(SGD(Halving()), lambda y, guess: abs(y - guess), run_eagerly=True)
        return model

    crash(tmp_path, (1, 2), model(), every=1)
    assert_same(run(tmp_path, model()), run(None, model()))
