"""What the Keras backends run alike in each of two processes."""

import keras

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
