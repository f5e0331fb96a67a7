"""The same contenders inside a real `fit`, beside a batch that is held in RAM."""

import time

import numpy as np

import keras_bigdata as kbd
from benchmarks.reading import contenders
from keras_bigdata.storage.buffers import aligned

WAIT_S = 0.02


def held(case):
    import keras

    data = case.data
    # JAX copies an array that is not aligned, which would flatter us.
    x = aligned(data.batch_size * data.row_bytes).view(data.dtype).reshape(-1, *data.shape)
    x[...] = 1
    batch = x, data.labels[: data.batch_size]

    class Held(keras.utils.Sequence):
        def __len__(self):
            return data.rows // data.batch_size

        def __getitem__(self, index):
            return batch

    return Held()


def grain_batches(case):
    yield from contenders.endless(contenders.grain_dataset)(case)


FEEDS = {
    "ours": lambda case: contenders.ours(case, kbd.ArraySequence),
    "held in RAM": held,
    "hand Sequence": contenders.hand_sequence,
    "Keras workers": lambda case: contenders.hand_sequence(case, workers=2),
    "torch DataLoader": contenders.torch_dataloader,
    "tf.data": contenders.tf_dataset,
    "Grain": grain_batches,
}


def model_for(data, width):
    """Two dense layers over at most 4,096 values of each sample."""
    import keras

    size = int(np.prod(data.shape))
    inputs = keras.Input(data.shape, dtype=data.dtype)
    values = keras.ops.cast(keras.ops.reshape(inputs, (-1, size))[:, :4096], "float32")
    for _ in range(2):
        values = keras.layers.Dense(width, activation="tanh")(values)
    model = keras.Model(inputs, keras.layers.Dense(10, activation="softmax")(values))
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def fit_rate(case, feed, seconds, waiting):
    """With `waiting`, a step is a tiny model and a sleep, which leaves the cores free as a GPU would."""
    import keras

    stamps = []

    class Clock(keras.callbacks.Callback):
        def on_train_batch_end(self, batch, logs=None):
            float(logs["loss"])
            time.sleep(WAIT_S * waiting)
            stamps.append(time.perf_counter())
            self.model.stop_training = len(stamps) > 4 and stamps[-1] - stamps[2] > seconds

    source = feed(case)
    model_for(case.data, 8 if waiting else 1024).fit(
        source, epochs=1000, verbose=0, shuffle=False, callbacks=[Clock()]
    )
    return {"rate": (len(stamps) - 3) * case.data.batch_size / (stamps[-1] - stamps[2]), "alive": source}
