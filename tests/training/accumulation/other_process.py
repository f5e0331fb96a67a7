"""What needs a fresh process: loading a saved model, and two devices. Prints what it measured as JSON."""

import json
import os
import sys
from pathlib import Path

import keras
import numpy as np

if keras.backend.backend() == "tensorflow":
    import tensorflow as tf

    two = [tf.config.LogicalDeviceConfiguration()] * 2
    tf.config.set_logical_device_configuration(tf.config.list_physical_devices("CPU")[0], two)

from keras_bigdata import GradientAccumulation
from keras_bigdata.callbacks import ExactAccumulation
from tests.training.accumulation.helpers import BACKEND, BIG, MICRO, batches, data, sgd, train, weights


def go_on(folder):
    model = keras.saving.load_model(folder / "mid_window.keras")
    assert isinstance(model.optimizer, GradientAccumulation)
    for x, y in batches(MICRO)[6:]:
        model.train_on_batch(x, y)
    return weights(model).tolist()


def inner():
    return sgd(global_clipnorm=0.3, weight_decay=0.1, use_ema=True, ema_momentum=0.5)


def accumulated(xy, batch_size=MICRO):
    optimizer = GradientAccumulation(inner(), 4, loss_scale=True)
    return train(optimizer, batch_size, xy=xy, callbacks=[ExactAccumulation()])


def on_jax(folder):
    with keras.distribution.DataParallel().scope():
        model = accumulated(data(42))
    assert len(model.optimizer.variables[-1].value.devices()) == 2
    return data(42), [weights(model)]


def on_tensorflow(folder):
    # The last batch has 3 rows, which two replicas split unevenly.
    with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
        model = accumulated(data(43))
    copies = zip(*(variable.value.values for variable in model.weights), strict=True)
    return data(43), [np.concatenate([np.ravel(value) for value in copy]) for copy in copies]


def on_torch(folder):
    import torch.distributed as dist

    # Each rank takes two rows of a batch of four, so the last batch is split two to one.
    x, y = data(43)
    child = os.fork()
    rank = int(child == 0)
    rows = np.arange(43) // 2 % 2 == rank
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=2)
    copies = [None, None]
    dist.all_gather_object(copies, weights(accumulated((x[rows], y[rows]), MICRO // 2)))
    dist.destroy_process_group()
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
    return (x, y), copies


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    xy, copies = globals()[f"on_{BACKEND}"](folder)
    big = weights(train(inner(), BIG, xy=xy))
    result = {
        "went_on": go_on(folder),
        "distances": [np.abs(copy - big).max() for copy in copies],
        "plain_distance": np.abs(weights(train(inner(), MICRO, xy=xy)) - big).max(),
    }
    print(json.dumps(result))
