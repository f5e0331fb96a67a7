"""Each thing that keras_link assumes of Keras. A failure here means that Keras has changed."""

import keras
import pytest

import keras_bigdata as kbd
from keras_bigdata.training import keras_link
from keras_bigdata.training.keras_link import takeover
from tests.training.recording import BATCH, ROWS, STEPS, Recording, numbered

pytestmark = [pytest.mark.keras, pytest.mark.fit]


@pytest.fixture(scope="module")
def recording():
    return Recording()


def sequence(**options):
    return kbd.ArraySequence(*numbered(), batch_size=BATCH, **options)


def test_each_kind_of_call_is_recognised_once_with_its_arguments(recording, monkeypatch):
    calls = []

    class Noted(takeover.Call):
        def __init__(self, source, *arguments):
            calls.append(arguments)
            super().__init__(source, *arguments)

    monkeypatch.setattr(takeover, "Call", Noted)
    recording.fit(
        sequence(),
        validation_data=sequence(),
        initial_epoch=1,
        epochs=3,
        steps_per_epoch=2,
        validation_steps=3,
    )
    recording.model.evaluate(sequence(), verbose=0)
    recording.model.predict(sequence(), steps=1, verbose=0)
    assert calls == [("fit", 2, 1, 3), ("validation", 3), ("evaluate", None), ("predict", 1)]


def test_a_callback_finds_the_call_and_its_siblings_and_can_go_last(recording):
    data, events = sequence(), []

    class Last(keras.callbacks.Callback):
        def set_model(self, model):
            super().set_model(model)
            keras_link.move_callback(self, "last")

        def on_train_begin(self, logs=None):
            self.call, self.siblings = keras_link.running_call(), keras_link.siblings()
            self.call.after_step.append(lambda: events.append(self.call.step))
            self.call.at_exit.append(lambda: events.append("exit"))
            assert keras_link.is_running(self.call)

    last, other = Last(), keras.callbacks.Callback()
    recording.fit(data, callbacks=[last, other])
    assert last.call.source is data
    assert last.siblings == [other, recording.model.history, last]
    assert events == [*range(1, STEPS + 1), "exit"]
    assert not keras_link.is_running(last.call)
    assert keras_link.running_call() is None


def test_a_callback_can_choose_the_first_epoch(recording):
    model = recording.model
    jump = keras.callbacks.LambdaCallback(on_train_begin=lambda _: keras_link.set_initial_epoch(model, 2))
    recording.fit(sequence(), epochs=3, callbacks=[jump])
    keras_link.set_initial_epoch(model, None)
    assert model.history.epoch == [2]


def test_the_global_seed_state_decides_unseeded_draws():
    state = keras_link.global_seed_state(create=True)
    assert keras_link.global_seed_state(create=False) is state
    before = state.numpy()
    first = float(keras.random.uniform(()))
    state.assign(before)
    assert float(keras.random.uniform(())) == first


def test_the_stock_callbacks_keep_their_state_under_the_names_that_we_save(tmp_path):
    for kind, names in keras_link.CALLBACK_STATE.items():
        if kind == "SaveBestEpoch":  # KerasTuner's, which tests/callbacks/test_tuner.py resumes
            continue
        callback = getattr(keras.callbacks, kind)(
            *([tmp_path / "m.keras"] if kind == "ModelCheckpoint" else [])
        )
        callback.on_train_begin()
        assert set(names) <= set(vars(callback)), kind


# pytest.warns passes Keras's own warnings on as if they were this module's.
@pytest.mark.filterwarnings("ignore:__array__ implementation:DeprecationWarning")
@pytest.mark.parametrize("names", ["ADAPTER_NAMES", "ITERATOR_NAMES", "FIT_LOCALS"])
def test_on_an_unknown_keras_a_sequence_warns_and_still_serves_every_row_once(monkeypatch, recording, names):
    monkeypatch.setattr(takeover, names, ("renamed_in_a_later_version",))
    with pytest.warns(UserWarning, match="does not recognise"):
        trained = recording.fit(sequence(workers=3, use_multiprocessing=True), epochs=2)
    assert sorted(trained[:ROWS]) == sorted(trained[ROWS:]) == list(range(ROWS))
    assert trained[:ROWS] != trained[ROWS:]
