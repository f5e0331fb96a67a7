"""What the Keras backends run alike in each of two processes."""

import signal
from contextlib import suppress
from unittest import mock

import keras
import numpy as np

import keras_bigdata as kbd
from tests.training.engines.problem import BATCH_PER_RANK, EPOCHS, RATE, flat, problem


def sequence(rows=46):
    return kbd.ArraySequence(*problem(rows), batch_size=BATCH_PER_RANK)


def linear(wrap=lambda optimizer: optimizer):
    model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(1, kernel_initializer="zeros")])
    model.compile(wrap(keras.optimizers.SGD(RATE)), "mse", metrics=["mae"])
    return model


def fit_and_measure(prepare):
    """`prepare` turns a whole sequence into what the user hands to Keras."""
    model, training = linear(), prepare(sequence())
    history = model.fit(training, validation_data=prepare(sequence(21)), epochs=EPOCHS, verbose=0).history
    scores = {"21": [history["val_loss"][-1], history["val_mae"][-1]]}
    for rows in (1, 8, 9):
        scores[str(rows)] = model.evaluate(prepare(sequence(rows)), verbose=0)
    return model, training, {"weights": flat(model.get_weights()), "scores": scores, "loss": history["loss"]}


def own_draws(prepare, directory, rank, seeded_layer):
    """Each rank has its own seed. Returns what a whole run draws from the fourth step on, and a resumed one."""

    def draws(*callbacks, last=None):
        keras.utils.set_random_seed(rank)
        model, drawn = (
            keras.Sequential([keras.layers.Dropout(0.5), linear()] if seeded_layer else [linear()]),
            [],
        )
        model.compile("sgd", "mse")

        def draw(batch, logs):
            if batch == last:
                raise InterruptedError
            seeds = [int(v.numpy()[0]) for v in model.non_trainable_variables] if seeded_layer else []
            drawn.append([np.random.rand(), *seeds])

        with suppress(InterruptedError):
            drawing = keras.callbacks.LambdaCallback(on_train_batch_begin=draw)
            model.fit(prepare(sequence()), callbacks=[drawing, *callbacks], verbose=0)
        return drawn

    checkpoint = kbd.callbacks.Checkpoint(directory, every=3)
    draws(checkpoint, last=3)
    return [draws()[3:], draws(checkpoint)]


def stop_one_rank(training, directory, rank):
    """Rank 1 alone gets SIGTERM in the third step. Returns the steps begun before and after a restart."""
    begun, fetched = [[], []], []

    def begin(batch, logs):
        steps.append(batch)
        if rank == 1 and steps is begun[0] and batch == 2:
            signal.raise_signal(signal.SIGTERM)

    def to_numpy(tensor, to_numpy=keras.ops.convert_to_numpy):
        fetched.append(len(begun[0]))
        return to_numpy(tensor)

    signal.signal(signal.SIGTERM, lambda *_: None)
    for steps in begun:  # noqa: B007
        model = linear()
        callbacks = [
            keras.callbacks.LambdaCallback(on_train_batch_begin=begin),
            kbd.callbacks.Checkpoint(directory, training),
        ]
        with suppress(SystemExit), mock.patch.object(keras.ops, "convert_to_numpy", to_numpy):
            model.fit(training, epochs=EPOCHS, callbacks=callbacks, verbose=0)
    return {"steps": begun, "fetched_in": fetched, "weights": flat(model.get_weights())}
