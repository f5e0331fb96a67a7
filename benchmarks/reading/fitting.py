"""The same contenders inside a real `fit`, beside the loader alone and the step alone."""

import time

import numpy as np

import keras_bigdata as kbd
from benchmarks.reading import contenders

BACKENDS = ("tensorflow", "jax", "torch")
#: The values that the model reads of each sample, its hidden layers, and the sleep in each step, which
#: leaves the cores free as a GPU would.
STEPS = {"free": (16, (), 0), "dense": (4096, (1024, 1024), 0), "sleep": (16, (), 0.02)}
WARM_UP_S = 0.3


def held(case):
    """One batch again and again, which is already a tensor."""
    import keras

    data = case.data
    arrays = np.ones((data.batch_size, *data.shape), case.dtype), data.labels[: data.batch_size]
    batch, steps = tuple(map(keras.ops.convert_to_tensor, arrays)), data.rows // data.batch_size

    class Held(keras.utils.Sequence):
        def __len__(self):
            return steps

        def __getitem__(self, index):
            return batch

    if keras.backend.backend() != "tensorflow":
        return Held()
    import tensorflow as tf

    return tf.data.Dataset.from_tensors(batch).repeat(steps)


def in_memory(case):
    data = case.data
    x = np.concatenate([np.load(path) for path in data.paths])
    return {"x": x, "y": data.labels, "batch_size": data.batch_size, "shuffle": True}


def grain_batches(case):
    yield from contenders.endless(contenders.grain_dataset)(case)


FEEDS = {
    # The peers have no short batch, for which the step would be compiled again.
    "ours": lambda case: contenders.ours(case, kbd.ArraySequence, drop_remainder=True),
    "step alone": held,
    "hand Sequence": contenders.hand_sequence,
    "Keras workers": lambda case: contenders.hand_sequence(case, workers=2),
    "torch DataLoader": contenders.torch_dataloader,
    "tf.data": contenders.tf_dataset,
    "Grain": grain_batches,
}


def feeds(case):
    return {**FEEDS, "fit(x, y)": in_memory} if case.data.row_bytes < 1024 else FEEDS


def model_for(case, values_read, widths):
    import keras

    size = int(np.prod(case.data.shape))
    inputs = keras.Input(case.data.shape, dtype=case.dtype)
    values = keras.ops.cast(keras.ops.reshape(inputs, (-1, size))[:, :values_read], "float32")
    for width in widths:
        values = keras.layers.Dense(width, activation="tanh")(values)
    model = keras.Model(inputs, keras.layers.Dense(10, activation="softmax")(values))
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def fit_rate(case, feed, seconds, step, torch_threads=None):
    """Samples a second once the step is compiled and warm. The turns from epoch to epoch count."""
    import keras

    if torch_threads:
        import torch

        torch.set_num_threads(torch_threads)
    (values_read, widths, sleep), stamps, timed = STEPS[step], [], []

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            float(logs["loss"])
            if sleep:
                time.sleep(sleep)
            now = time.perf_counter()
            (timed if len(stamps) > 2 and now - stamps[2] > WARM_UP_S else stamps).append(now)
            self.model.stop_training = len(timed) > 2 and now - timed[0] > seconds

    model, data = model_for(case, values_read, widths), case.data
    if keras.backend.backend() == "jax":
        # JAX compiles the step once more in the second epoch.
        x = np.zeros((data.batch_size, *data.shape), case.dtype)
        model.fit(x, data.labels[: len(x)], batch_size=len(x), epochs=2, verbose=0)
    source = feed(case)
    given = source if isinstance(source, dict) else {"x": source, "shuffle": False}
    model.fit(**given, epochs=10_000, verbose=0, callbacks=[Clock()])
    return {"rate": (len(timed) - 1) * case.data.batch_size / (timed[-1] - timed[0]), "alive": source}


def share(runs):
    """Our speed in `fit` over the most that it could be."""
    return runs["ours"]["rate"] / min(runs[name]["rate"] for name in ("loader alone", "step alone"))
