"""Callbacks that are given no sequence, or are copied, as KerasTuner does for each trial."""

import copy
from contextlib import suppress

import keras
import numpy as np
import pytest

import keras_bigdata as kbd
from tests.callbacks.checkpoint.helpers import Crash, Watch, X, Y, assert_same, new_data, new_model, run

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning:keras_tuner")


def test_with_no_sequence_they_follow_the_data_of_each_fit(tmp_path):
    callbacks = [kbd.callbacks.Checkpoint(tmp_path, every=1)]
    with pytest.raises(Crash):
        run(None, callbacks=[*callbacks, Watch((1, 2))])
    assert_same(run(None, callbacks=[*callbacks, watch := Watch()]), run(None))
    assert watch.steps[0] == (1, 2)
    history = run(None, callbacks=[kbd.callbacks.InputMonitor()], epochs=1).history.history
    assert history["samples_per_s"][0] > 0


def test_with_no_sequence_other_data_is_refused(tmp_path):
    for callback in (kbd.callbacks.Checkpoint(tmp_path), kbd.callbacks.InputMonitor()):
        with pytest.raises(ValueError, match="Give fit one of keras_bigdata's"):
            new_model().fit(X, Y, callbacks=[callback], verbose=0)


def test_a_copy_of_a_used_callback_shares_only_its_sequence(tmp_path):
    data = new_data()
    callbacks = [kbd.callbacks.Checkpoint(tmp_path, data), kbd.callbacks.InputMonitor(data)]
    run(None, None, data, callbacks=callbacks, epochs=1)
    for callback in callbacks:
        callback.notes = []
        twin = copy.deepcopy(callback)
        assert twin.sequence is data and twin.notes is not callback.notes
    assert run(None, None, data, callbacks=copy.deepcopy(callbacks), epochs=2).history.epoch == [0, 1]


def search(folder, *, checkpoint=True, steps_left=None, overwrite=False):
    """Two trials, of two executions of two epochs. Gives the steps trained, the scores and the best weights."""
    import keras_tuner

    steps = []

    def step(batch, logs):
        if len(steps) == steps_left:
            raise KeyboardInterrupt
        steps.append(batch)

    def build(choices):
        return new_model(units=choices.Choice("units", [2, 3]))

    def worsen(epoch, logs):
        # A trial's best epoch is then a first one, which a resumed trial must remember.
        logs["score"] = logs["loss"] + 100 * epoch

    objective = keras_tuner.Objective("score", "min")
    tuner = keras_tuner.GridSearch(
        build, objective, executions_per_trial=2, directory=folder, overwrite=overwrite
    )
    data = new_data(batch_size=12)
    callbacks = [
        keras.callbacks.LambdaCallback(on_train_batch_begin=step, on_epoch_end=worsen),
        kbd.callbacks.InputMonitor(data),
        kbd.callbacks.MemoryGuard(),
        *([kbd.callbacks.Checkpoint(folder / "run", data, every=1)] if checkpoint else []),
    ]
    with suppress(KeyboardInterrupt):
        tuner.search(data, epochs=2, callbacks=callbacks, verbose=0)
        scores = [trial.score for trial in tuner.oracle.get_best_trials(2)]
        return len(steps), scores, [model.get_weights() for model in tuner.get_best_models(2)]


# KerasTuner loads the best weights into a model whose optimizer is not built.
@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer")
def test_each_trial_of_a_search_has_its_own_checkpoints_and_resumes(tmp_path):
    steps, *whole = search(tmp_path / "whole", checkpoint=False)
    assert steps == 16
    # Inside the last epoch of the last trial.
    search(tmp_path / "cut", steps_left=15)
    steps, *resumed = search(tmp_path / "cut")
    assert steps == 1
    np.testing.assert_equal(resumed, whole)
    assert len(list((tmp_path / "cut" / "run").glob("trial_*/execution_*"))) == 4
    assert search(tmp_path / "cut", overwrite=True)[0] == 16
