"""A linear problem, and its solution in numpy alone: what one process with the global batch must reach."""

import json
import os
from pathlib import Path

import numpy as np

import keras_bigdata as kbd

RATE, EPOCHS, BATCH_PER_RANK = 0.05, 2, 4


def problem(rows=46):
    rng = np.random.RandomState(rows)
    x = rng.normal(size=(rows, 3)).astype("float32")
    y = x @ [[1], [-2], [3]] + rng.normal(size=(rows, 1))
    return x, y.astype("float32")


def errors(weights, x, y):
    return x @ weights[:3] + weights[3] - y[:, 0]


def descend(batch_size, epochs=EPOCHS):
    """Kernel and bias after SGD from zero on the mean squared error."""
    weights = np.zeros(4)
    with kbd.Loader(*problem(), batch_size=batch_size) as loader:
        for _ in range(epochs):
            for x, y in loader:
                weights -= RATE * 2 * errors(weights, x, y) @ np.c_[x, np.ones(len(x))] / len(x)
    return weights


def flat(weights):
    return [float(value) for each in weights for value in np.ravel(each)]


def report(**results):
    Path(os.environ["REPORT"]).write_text(json.dumps(results))
