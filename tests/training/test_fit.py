"""What the model receives from fit, evaluate and predict, against plain loops over a Loader."""

import gc
import weakref

import keras
import numpy as np
import pytest

import keras_bigdata as kbd
from tests.training.recording import BATCH, ROWS, STEPS, Recording, Steps, looped, numbered

pytestmark = [pytest.mark.keras, pytest.mark.fit]

ALL = list(range(ROWS))


@pytest.fixture(scope="module")
def recording():
    return Recording()


@pytest.fixture(scope="module")
def in_fours():
    return Recording(steps_per_execution=4)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    for name, array in zip("xy", numbered(), strict=True):
        (folder / name).mkdir()
        for number, part in enumerate(np.split(array, [7, 25])):
            np.save(folder / name / f"{number}.npy", part)
    return folder / "x", folder / "y"


@pytest.fixture
def make(shards):
    return lambda kind=kbd.NpySequence, **options: kind(*shards, batch_size=BATCH, **options)


@pytest.fixture
def loops(make):
    return lambda epochs, **options: looped(make(kbd.Loader, **options), epochs)


def shifted(x, y, rng):
    return x + 3000, y


@pytest.mark.parametrize("fit_options", [{}, {"shuffle": False}, {"class_weight": {0: 1, 1: 2, 2: 5}}])
def test_fit_trains_every_row_once_per_pass_in_the_order_of_for_loops(make, loops, fit_options):
    # A fresh model, because Keras probes the sequence only for one.
    trained = Recording().fit(make(), epochs=3, **fit_options)
    passes = [tuple(trained[start : start + ROWS]) for start in range(0, 3 * ROWS, ROWS)]
    assert [sorted(rows) for rows in passes] == [ALL] * 3
    assert len({*passes, tuple(ALL)}) == 4
    assert trained == loops(3)


@pytest.mark.parametrize("options", [{"workers": 3}, {"mix_files": 2}, {"drop_remainder": True}])
def test_options_reach_fit(recording, make, loops, options):
    assert recording.fit(make(**options), epochs=3) == loops(3, **options)


def test_workers_can_be_set_as_attributes(recording, make, loops):
    sequence = make(transform=lambda x, y: (x, y))
    sequence.workers, sequence.use_multiprocessing, sequence.max_queue_size = 2, True, 3
    with sequence:
        assert recording.fit(sequence, epochs=2) == loops(2)
        assert (sequence.workers, sequence.use_multiprocessing, sequence.max_queue_size) == (2, True, 3)


def test_class_weight_weighs_each_row_by_its_label(recording):
    x, y = numbered()
    labels = (y + 1) % 3
    weights = np.array([1, 2, 5])
    sequence = kbd.ArraySequence(x, labels, batch_size=BATCH)
    history = recording.model.fit(sequence, class_weight=dict(enumerate(weights)), verbose=0)
    assert history.history["loss"] == pytest.approx([np.mean(abs(labels - y) * weights[labels.astype(int)])])


def test_one_object_serves_training_and_validation(recording, make, loops):
    sequence = make(augment=shifted)
    assert recording.fit(sequence, validation_data=sequence, epochs=3) == [row + 3000 for row in loops(3)]
    assert recording.measured == ALL * 3


@pytest.mark.parametrize(("steps", "rows"), [(2, 2 * BATCH), (100, ROWS)])
def test_validation_steps_take_the_same_first_batches_each_time(recording, make, steps, rows):
    recording.fit(make(), validation_data=make(), validation_steps=steps, epochs=2)
    assert recording.measured == ALL[:rows] * 2


@pytest.mark.parametrize("steps", [4, 30])
@pytest.mark.parametrize("given_to", ["fit", "us"])
def test_steps_per_epoch_gives_equal_epochs_that_go_on_where_the_last_stopped(
    recording, make, loops, steps, given_to
):
    counter, option = Steps(), {"steps_per_epoch": steps}
    ours, theirs = (option, {}) if given_to == "us" else ({}, option)
    trained = recording.fit(make(**ours), epochs=3, callbacks=[counter], **theirs)
    assert counter.counts == [steps] * 3
    assert trained == loops(3, **option)
    assert all(sorted(trained[start : start + ROWS]) == ALL for start in range(0, len(trained) - ROWS, ROWS))


@pytest.mark.parametrize("option", [{}, {"steps_per_epoch": 5}])
def test_steps_per_execution_need_not_divide_the_epoch(in_fours, make, loops, option):
    if keras.backend.backend() == "torch" and keras.__version__.startswith("3.12"):
        pytest.skip("this Keras has no steps_per_execution on torch")
    sequence = make()
    assert in_fours.fit(sequence, validation_data=make(), epochs=3, **option) == loops(3, **option)
    assert in_fours.measured == ALL * 3


@pytest.mark.parametrize("option", [{}, {"steps_per_epoch": 4}])
def test_a_second_fit_goes_on_after_evaluate_and_predict(recording, make, loops, option):
    sequence = make()
    first = recording.fit(sequence, epochs=2, **option)
    recording.model.evaluate(sequence, verbose=0)
    recording.model.predict(sequence, verbose=0)
    assert first + recording.fit(sequence, epochs=2, **option) == loops(4, **option)


@pytest.mark.parametrize("option", [{}, {"steps_per_epoch": 4}])
def test_initial_epoch_starts_an_unused_sequence_there(recording, make, loops, option):
    expected = loops(4, **option)[len(loops(2, **option)) :]
    assert recording.fit(make(), initial_epoch=2, epochs=4, **option) == expected


def test_initial_epoch_leaves_a_used_sequence_where_it_is(recording, make, loops):
    sequence = make()
    assert recording.fit(sequence) + recording.fit(sequence, initial_epoch=5, epochs=6) == loops(2)


@pytest.mark.parametrize(("model", "step"), [("recording", 2), ("in_fours", 3)])
def test_after_an_early_stop_the_position_is_what_was_trained(request, make, loops, model, step):
    recording, sequence = request.getfixturevalue(model), make()
    trained = recording.fit(sequence, epochs=3, callbacks=[Steps(stop_at=(1, step))])
    assert trained == loops(2)[: ROWS + (step + 1) * BATCH]
    position = sequence.position
    assert (position.epoch, position.batch, position.samples) == (1, step + 1, len(trained))

    resumed = make()
    resumed.load_state_dict(sequence.state_dict())
    assert trained + recording.fit(resumed, epochs=2) == loops(3)
    assert recording.fit(sequence) == loops(2)[ROWS:]


def test_a_stop_at_the_last_step_finishes_the_epoch(recording, make, loops):
    sequence = make()
    trained = recording.fit(sequence, epochs=3, callbacks=[Steps(stop_at=(0, STEPS - 1))])
    assert trained + recording.fit(sequence) == loops(2)


def test_a_callback_can_peek_and_read_the_position(recording, make, loops):
    sequence, before, after = make(), [], []
    peek = keras.callbacks.LambdaCallback(
        on_epoch_begin=lambda *_: next(iter(sequence)),
        on_train_batch_begin=lambda *_, **__: (sequence[0], before.append(sequence.position.samples)),
        on_train_batch_end=lambda *_, **__: after.append(sequence.position.samples),
    )
    assert recording.fit(sequence, epochs=2, callbacks=[peek]) == loops(2)
    assert after == np.cumsum([8, 8, 8, 8, 8, 4] * 2).tolist()
    assert before == [0, *after[:-1]]


@pytest.mark.parametrize("option", [{}, {"steps_per_epoch": 4}])
@pytest.mark.parametrize("hook", ["train_begin", "epoch_begin", "train_batch_end", "test_begin", "epoch_end"])
def test_a_callback_that_loops_or_ends_the_epoch_moves_nothing(recording, make, loops, hook, option):
    sequence, seen = make(), []

    def look(*_, **__):
        position = sequence.position
        assert next(iter(sequence))[0].tolist() == sequence[0][0].tolist()
        seen.append(sorted(looped(sequence, 1)))
        sequence.on_epoch_end()
        assert sequence.position == position

    callback = type("Look", (keras.callbacks.Callback,), {f"on_{hook}": look})()
    trained = recording.fit(sequence, validation_data=sequence, epochs=2, callbacks=[callback], **option)
    assert trained + recording.fit(sequence, **option) == loops(3, **option)
    assert seen and all(rows == ALL for rows in seen)


@pytest.mark.parametrize("skipped", [0, 1])
def test_set_epoch_from_a_callback_counts_the_epochs_of_fit(recording, make, loops, skipped):
    sequence = make()
    sampler = keras.callbacks.LambdaCallback(on_epoch_begin=lambda n, _: sequence.set_epoch(n + skipped))
    expected = loops(3 + skipped, steps_per_epoch=4)[skipped * 4 * BATCH :]
    assert recording.fit(sequence, steps_per_epoch=4, epochs=3, callbacks=[sampler]) == expected


def test_a_fit_inside_a_callback_leaves_the_outer_fit_in_charge(recording, make):
    sequence, inner = make(), Recording()
    callback = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: inner.fit(sequence), on_epoch_end=lambda *_: sequence.on_epoch_end()
    )
    assert recording.fit(sequence, epochs=2, callbacks=[callback]) == looped(make(), 3)[ROWS:]


def test_after_a_fit_that_raised_loops_move_the_sequence_again(recording, make, loops):
    sequence = make()
    with pytest.raises(ZeroDivisionError):
        recording.fit(sequence, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: 1 / 0)])
    assert looped(sequence, 2) == loops(3)[ROWS:]


@pytest.mark.parametrize("calls_super", [True, False])
@pytest.mark.parametrize("option", [{}, {"steps_per_epoch": 4}])
def test_a_subclass_has_its_batches_used_and_its_hooks_called_once_an_epoch(make, loops, calls_super, option):
    hooks = []

    class Mine(kbd.NpySequence):
        def __getitem__(self, index):
            x, y = super().__getitem__(index)
            assert x[:, 0].tolist() == list(self.indices(index))
            return x + 300, y

        def on_epoch_begin(self):
            hooks.append("begin")

        def on_epoch_end(self):
            hooks.append("end")
            if calls_super:
                super().on_epoch_end()

    recording, sequence = Recording(), make(Mine)
    trained = recording.fit(sequence, validation_data=sequence, epochs=3, **option)
    assert trained == [row + 300 for row in loops(3, **option)]
    assert recording.measured == [row + 300 for row in ALL] * 3
    assert hooks == ["begin", "end"] * 3


@pytest.mark.parametrize("length", [2, 2 * STEPS])
def test_a_subclass_can_change_the_length(recording, make, loops, length):
    class Mine(kbd.NpySequence):
        def __len__(self):
            return length

        def __getitem__(self, index):
            return super().__getitem__(index % STEPS)

    first, second = loops(1), loops(2)[ROWS:]
    expected = first[:16] + second[:16] if length == 2 else first * 2 + second * 2
    assert recording.fit(make(Mine), epochs=2) == expected


def test_evaluate_and_predict_equal_the_values_in_memory():
    rng = np.random.default_rng(0)
    x = {"a": rng.random((ROWS, 3), "float32"), "b": rng.random((ROWS, 2), "float32")}
    y, weights = rng.random((ROWS, 1), "float32"), rng.random(ROWS, "float32")
    inputs = {name: keras.Input(array.shape[1:], name=name) for name, array in x.items()}
    dense = keras.layers.Dense(1)
    model = keras.Model(inputs, dense(keras.layers.concatenate([inputs["a"], inputs["b"]])))
    model.compile("sgd", "mse")
    expected = np.hstack([x["a"], x["b"]]) @ dense.kernel.numpy()

    def spoil(*batch, rng):
        raise AssertionError("augment must not run")

    sequence = kbd.ArraySequence(
        x, y, weights, batch_size=BATCH, drop_remainder=True, steps_per_epoch=2, augment=spoil
    )
    state = sequence.state_dict()
    loss = np.mean(weights * (expected - y)[:, 0] ** 2)
    assert model.evaluate(sequence, verbose=0) == pytest.approx(loss, rel=1e-5)
    np.testing.assert_allclose(model.predict(sequence, verbose=0), expected, atol=1e-6)
    np.testing.assert_allclose(model.predict(sequence, steps=2, verbose=0), expected[:16], atol=1e-6)
    assert sequence.state_dict() == state


def test_predict_builds_a_model_without_losing_a_batch(make):
    model = keras.Sequential([keras.layers.Identity()])
    np.testing.assert_array_equal(model.predict(make(), verbose=0), numbered()[0])


@pytest.mark.parametrize("steps_per_execution", [1, 2])
def test_an_axis_may_change_after_the_first_two_batches(steps_per_execution):
    def widen(x, y):
        return np.repeat(x[:, None], 16 if x[0, 0] < 2 * BATCH else 32, axis=1), y

    recording = Recording((None, 2), steps_per_execution=steps_per_execution)
    sequence = kbd.ArraySequence(*numbered(24), batch_size=BATCH, shuffle=False, transform=widen)
    assert recording.fit(sequence) == list(range(24))


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="tf.distribute")
def test_under_a_strategy_axes_stay_open_and_errors_keep_their_type():
    import tensorflow as tf

    def widen(x, y):
        if x[0, 0] == 3 * BATCH:
            raise KeyError("mine")
        return np.repeat(x[:, None], 16 if x[0, 0] < 2 * BATCH else 32, axis=1), y

    with tf.distribute.OneDeviceStrategy("/cpu:0").scope():
        recording = Recording((None, 2))
    sequence = kbd.ArraySequence(*numbered(), batch_size=BATCH, shuffle=False, transform=widen)
    with pytest.raises(KeyError, match="mine"):
        recording.fit(sequence)
    assert recording.take()[0] == list(range(3 * BATCH))


@pytest.mark.parametrize("batch", [0, 2])
def test_a_failed_batch_raises_its_own_error_and_leaves_the_model_whole(recording, make, batch):
    recording.fit(make())

    def fail(x, y):
        if x[0, 0] == batch * BATCH:
            raise KeyError("mine")
        return x, y

    sequence = make(shuffle=False, transform=fail)
    with pytest.raises(KeyError, match="mine"):
        recording.fit(sequence)
    assert recording.take()[0] == ALL[: sequence.position.samples]
    assert sequence.position.batch <= batch


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_a_failed_batch_in_a_measuring_call_leaves_the_model_its_weights(make, method):
    def fail(x, y):
        if x[0, 0] == 2 * BATCH:
            raise KeyError("mine")
        return x, y

    model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
    model.compile("sgd", "mse")
    weights = model.get_weights()
    with pytest.raises(KeyError, match="mine"):
        getattr(model, method)(make(transform=fail), verbose=0)
    np.testing.assert_equal(model.get_weights(), weights)


def test_fit_keeps_no_hold_on_the_sequence(recording, make):
    sequence = make()
    recording.fit(sequence, validation_data=sequence, callbacks=[Steps(stop_at=(0, 1))])
    reference = weakref.ref(sequence)
    del sequence
    gc.collect()
    assert reference() is None
