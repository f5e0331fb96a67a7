"""Going on after an exception, against a run with no Checkpoint. test_kills.py uses real signals."""

import random

import keras
import numpy as np
import pytest

import keras_bigdata as kbd
from tests.callbacks.checkpoint.helpers import (
    Crash,
    Watch,
    X,
    Y,
    assert_same,
    crash,
    names,
    new_data,
    new_model,
    run,
    stop,
)


@pytest.fixture(scope="module")
def whole():
    return run(None)


@pytest.mark.keras
@pytest.mark.fit
def test_it_goes_on_at_the_next_batch_reads_none_again_and_says_so_once(tmp_path, capsys):
    def model(seed):
        # With no Input, the variables do not exist until Keras has seen a batch.
        return new_model(seed=seed, shape=None, metrics=["mae"], run_eagerly=False)

    read = []

    def note(x, y):
        read.append(x.tobytes())
        return x, y

    crash(tmp_path, (0, 2), model(1), every=2, epochs=1)
    watch = Watch()
    resumed = run(tmp_path, model(2), new_data(transform=note), callbacks=[watch], every=2, epochs=1)
    assert watch.steps == [(0, 2), (0, 3)]
    assert {new_data()[i][0].tobytes() for i in range(4)} & set(read) == {
        new_data()[i][0].tobytes() for i in (2, 3)
    }
    (line,) = capsys.readouterr().out.splitlines()
    assert "epoch 1 goes on at batch 3 of 4" in line
    assert_same(resumed, run(None, model(1), epochs=1))


@pytest.mark.keras
@pytest.mark.fit
def test_a_run_cut_at_an_epochs_last_step_has_that_epoch_ended_once(tmp_path):
    ends = []

    class Mine(kbd.ArraySequence):
        def on_epoch_end(self):
            ends.append(self.position.epoch)
            super().on_epoch_end()

    def fail(logs):
        raise Crash

    def script(directory, *callbacks):
        model, data = new_model(steps_per_execution=3), Mine(X, Y, batch_size=6)
        return run(directory, model, data, callbacks=callbacks, every=1, epochs=2, validation_data=new_data())

    if keras.backend.backend() == "torch" and keras.__version__.startswith("3.12"):
        pytest.skip("this Keras has no steps_per_execution on torch")
    with pytest.raises(Crash):
        script(tmp_path, keras.callbacks.LambdaCallback(on_test_begin=fail))
    ends.clear()
    resumed = script(tmp_path, watch := Watch())
    assert watch.steps == [(1, 2), (1, 3)]
    assert ends == [0, 1]
    assert_same(resumed, script(None))


@pytest.mark.keras
@pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="only its graphs depend on earlier batches"
)
def test_resuming_at_a_short_batch_rounds_as_the_whole_run_does(tmp_path):
    rng = np.random.RandomState(0)
    x, y = rng.normal(size=(47, 7, 3)).astype("float32"), rng.randint(0, 3, 47)

    def script(directory, *callbacks):
        keras.utils.set_random_seed(1)
        layers = keras.layers
        stack = [layers.Conv1D(5, 3), layers.BatchNormalization(), layers.GlobalAveragePooling1D()]
        model = keras.Sequential([keras.Input((7, 3)), *stack, layers.Dense(3, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy")
        return run(directory, model, new_data(x, y, batch_size=14), callbacks=callbacks)

    script(tmp_path, Watch((0, 2), stop))
    assert_same(script(tmp_path), script(None))


@pytest.mark.keras
def test_the_global_generators_go_on_too(tmp_path):
    def script(directory, draws, *callbacks):
        def draw(*_, **__):
            numbers = [random.random(), np.random.rand(), float(keras.random.uniform(()))]
            if keras.backend.backend() == "torch":
                import torch

                numbers.append(float(torch.rand(())))
            draws.append(numbers)

        drawing = keras.callbacks.LambdaCallback(on_train_batch_end=draw)
        run(directory, callbacks=[drawing, *callbacks], every=2, epochs=2)
        return draws

    expected = script(None, [])
    with pytest.raises(Crash):
        script(tmp_path, [], Watch((0, 2)))
    assert script(tmp_path, []) == expected[2:]


@pytest.mark.keras
def test_a_finished_run_trains_no_further_unless_epochs_is_raised(tmp_path, capsys):
    def model():
        # The end of fit overwrites the weights with their average.
        return new_model(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5))

    first, watch = run(tmp_path, model(), epochs=2, every="1h"), Watch()
    assert_same(run(tmp_path, model(), epochs=2, callbacks=[watch]), first)
    assert watch.steps == []
    assert "finished" in capsys.readouterr().out
    assert_same(run(tmp_path, model()), run(None, model()))


def test_an_early_stopped_run_is_finished_with_its_best_weights(tmp_path):
    def stopper():
        return keras.callbacks.EarlyStopping("loss", min_delta=100, patience=2, restore_best_weights=True)

    expected = run(None, callbacks=[stopper()], epochs=9)
    assert expected.history.epoch == [0, 1, 2]
    crash(tmp_path, (2, 1), callbacks=[stopper()], epochs=9)
    assert_same(run(tmp_path, callbacks=[stopper()], epochs=9), expected)
    assert_same(run(tmp_path, callbacks=[stopper(), watch := Watch()], epochs=9), expected)
    assert watch.steps == []


def test_model_checkpoint_remembers_its_best(tmp_path):
    def saver():
        path = tmp_path / "{epoch}.weights.h5"
        return keras.callbacks.ModelCheckpoint(
            path, "loss", mode="max", save_best_only=True, save_weights_only=True
        )

    crash(tmp_path, (1, 0), callbacks=[saver()])
    losses = run(tmp_path, callbacks=[saver()]).history.history["loss"]
    assert losses[0] == max(losses)
    assert [path.name for path in tmp_path.glob("*.h5")] == ["1.weights.h5"]


@pytest.mark.parametrize("at", [(1, 1), (1, 3)])
def test_an_epoch_cut_by_stop_training_is_not_taken_for_a_whole_one(tmp_path, whole, at):
    run(tmp_path, callbacks=[Watch(at, stop)])
    assert_same(run(tmp_path), whole)


def test_a_stop_on_nan_keeps_the_last_good_checkpoint(tmp_path, whole):
    def spoil(model):
        model.set_weights([weight * np.nan for weight in model.get_weights()])

    run(tmp_path, callbacks=[Watch((1, 0), spoil), keras.callbacks.TerminateOnNaN()], keep=1)
    assert_same(run(tmp_path), whole)


def test_the_same_objects_can_be_used_again_after_an_error(tmp_path):
    def slower():
        return keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)

    model, data = new_model(), new_data()
    callbacks = [slower(), kbd.callbacks.Checkpoint(tmp_path, data)]
    with pytest.raises(Crash):
        model.fit(data, epochs=3, callbacks=[*callbacks, Watch((1, 2))], verbose=0)
    model.fit(data, epochs=3, callbacks=callbacks, verbose=0)
    assert_same(model, run(None, callbacks=[slower()]))
    assert run(None, model, epochs=1).history.epoch == [0]


def test_it_works_inside_a_callback_list_of_the_users_own(tmp_path, whole):
    crash(tmp_path, (1, 2), every=1)
    model, data = new_model(), new_data()
    own = keras.callbacks.CallbackList(
        [kbd.callbacks.Checkpoint(tmp_path, data)], add_history=True, model=model
    )
    model.fit(data, epochs=3, callbacks=own)
    assert_same(model, whole)


@pytest.mark.parametrize("seed", [3, None])
def test_an_image_flow_resumes_with_the_same_order_and_augmentation(tmp_path, seed):
    def script(directory, *callbacks):
        model = new_model(shape=(2, 2, 3), loss=lambda y, guess: keras.ops.mean(guess**2))
        images = np.tile(X[:, None, None], (1, 2, 2, 1))
        flow = kbd.image.ImageDataGenerator(channel_shift_range=0.5).flow(images, Y, batch_size=6, seed=seed)
        return run(directory, model, flow, callbacks=callbacks, every=1)

    with pytest.raises(Crash):
        script(tmp_path, Watch((1, 2)))
    resumed = script(tmp_path, watch := Watch())
    assert watch.steps[0] == (1, 2)
    assert_same(resumed, script(None))


def test_a_time_interval_saves_when_it_has_passed(tmp_path, monkeypatch):
    from keras_bigdata.callbacks.checkpoint import callback

    watch = Watch()

    class Clock:
        @staticmethod
        def monotonic():
            return 60 * len(watch.steps)

    monkeypatch.setattr(callback, "time", Clock)
    crash(tmp_path, (2, 3), callbacks=[watch], every="5min", keep=9)
    assert len(names(tmp_path)) == 2
    run(tmp_path, callbacks=[again := Watch()])
    assert again.steps == [(2, 2), (2, 3)]


@pytest.mark.parametrize("hook", ["on_train_batch_end", "on_test_batch_end", "on_epoch_end"])
def test_another_callback_can_have_it_save_and_then_raise(tmp_path, hook):
    data = new_data()
    checkpoint = kbd.callbacks.Checkpoint(tmp_path, data, every="1h")
    guard = keras.callbacks.LambdaCallback(**{hook: lambda *_, **__: checkpoint._stop_with(MemoryError())})
    with pytest.raises(MemoryError):
        run(None, None, data, callbacks=[checkpoint, guard], validation_data=new_data())
    resumed = run(tmp_path, callbacks=[watch := Watch()], validation_data=new_data())
    assert watch.steps[0] == ((0, 1) if hook == "on_train_batch_end" else (1, 0))
    assert_same(resumed, run(None, validation_data=new_data()))


def test_only_rank_zero_writes_and_every_rank_resumes_at_its_step(tmp_path):
    def shard(rank):
        return new_data(batch_size=3).shard(rank, 2)

    crash(tmp_path, (1, 2), None, shard(0), every=1)
    before = names(tmp_path)
    run(tmp_path, None, shard(1), callbacks=[watch := Watch()], every=1)
    assert watch.steps[0] == (1, 2)
    assert names(tmp_path) == before


@pytest.mark.parametrize(
    "options", [{"every": 0}, {"every": 1.5}, {"every": True}, {"every": "10"}, {"every": "0s"}, {"keep": 0}]
)
def test_bad_options_are_refused(tmp_path, options):
    with pytest.raises(ValueError, match=next(iter(options))):
        kbd.callbacks.Checkpoint(tmp_path, new_data(), **options)


def test_it_must_be_given_the_sequence_that_is_trained(tmp_path):
    with pytest.raises(TypeError, match="cannot seek in a Loader"):
        kbd.callbacks.Checkpoint(tmp_path, kbd.Loader(X, Y))
    with pytest.raises(ValueError, match="same object"):
        run(None, callbacks=[kbd.callbacks.Checkpoint(tmp_path, new_data())])
