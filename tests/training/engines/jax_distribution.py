"""One process of keras.distribution on JAX. Given "kill", it dies in its last fit; run again, it resumes."""

import os
import signal
import sys

import keras

import keras_bigdata as kbd
from tests.training.engines.keras_runs import fit_and_measure, linear, own_draws, sequence, stop_one_rank
from tests.training.engines.problem import EPOCHS, flat, report

keras.utils.set_random_seed(0)
keras.distribution.initialize(f"127.0.0.1:{os.environ['MASTER_PORT']}", 2, int(os.environ["PROCESS"]))
keras.distribution.set_distribution(keras.distribution.DataParallel())
directory, action = sys.argv[1:]

if action == "kill":
    _, training, plain = fit_and_measure(lambda sequence: sequence)
    *_, by_hand = fit_and_measure(lambda sequence: sequence.shard())
    report(plain=plain, by_hand=by_hand, length=len(training), epoch=training.position.epoch)


class Steps(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.seen = []

    def on_train_batch_begin(self, batch, logs=None):
        self.seen.append(batch)
        if action == "kill" and len(self.seen) == 11:
            os.kill(os.getpid(), signal.SIGKILL)


model, training, steps = linear(lambda inner: kbd.GradientAccumulation(inner, steps=2)), sequence(), Steps()
callbacks = [steps, kbd.callbacks.ExactAccumulation(), kbd.callbacks.Checkpoint(directory, training, every=3)]
model.fit(training, epochs=EPOCHS, callbacks=callbacks, verbose=0)
stopped = stop_one_rank(sequence(), directory + "-stopped", int(os.environ["PROCESS"]))
draws = own_draws(lambda data: data, directory + "-draws", int(os.environ["PROCESS"]), False)
report(weights=flat(model.get_weights()), steps=steps.seen, stopped=stopped, draws=draws)
