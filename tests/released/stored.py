"""Jobs that leave files behind: checkpoints, unfinished predictions, split tables and pickles."""

import json
import os
import pickle
import shutil
from contextlib import suppress

import keras
import numpy as np

import keras_bigdata as kbd
from tests.released import flows
from tests.released.batches import digest
from tests.released.fixture_files import FIXTURES
from tests.released.layouts import ids_of, layout


class Interrupted(Exception):
    pass


def _model(shape, optimizer="sgd"):
    layers = [keras.layers.Flatten(name="flat"), keras.layers.Dense(1, name="out", kernel_initializer="ones")]
    model = keras.Sequential([keras.Input(shape, name="in"), *layers], name="model")
    # These few steps take less time than compiling them would.
    model.compile(optimizer, "mse", run_eagerly=True)
    return model


class _Steps(keras.callbacks.Callback):
    """Lists the steps trained, and interrupts after one of them."""

    def __init__(self, last):
        super().__init__()
        self.last, self.steps = last, []

    def on_epoch_begin(self, epoch, logs=None):
        self.epoch = epoch

    def on_train_batch_end(self, batch, logs=None):
        self.steps.append([self.epoch, batch])
        if self.steps[-1] == self.last:
            raise Interrupted


def _jitter(x, y, rng):
    return x / 600 + (rng.bit_generator.random_raw((len(x), 1)) % 8).astype("float32"), y.astype("float32")


def _sequence(root):
    data = layout("hdf5, gzip", root)
    whole = kbd.ArraySequence(data.x, data.y, batch_size=100, memory=data.small, augment=_jitter)
    return whole.split([0.8, 0.2], stratify=True)[0]


def _flow(seed):
    return flows.generator(rescale=1 / 255).flow(flows.IMAGES, flows.IDS, 4, seed=seed)


#: The data, the shape of a sample, and the options of `fit`.
FITS = {
    "sequence": (_sequence, (8,), {}),
    "flow": (lambda _: _flow(2), (6, 6, 3), {"steps_per_epoch": 4}),
    "flow_without_seed": (lambda _: _flow(None), (6, 6, 3), {}),
    "directory_flow": (flows.directory, (6, 6, 3), {}),
}


def optimizer():
    return kbd.GradientAccumulation(keras.optimizers.Adam(0.125, name="adam"), 4, name="accumulation")


def fit(name, root, directory, *, last=None, seed=0):
    """One start of a script of three epochs: the steps that it trains, and what it ends with."""
    make, shape, options = FITS[name]
    keras.utils.set_random_seed(seed)
    model, steps = _model(shape, optimizer()), _Steps(last)
    with make(root) as data, suppress(Interrupted):
        callbacks = [steps, keras.callbacks.EarlyStopping("loss", patience=9, mode="min")]
        if directory:
            callbacks.append(kbd.callbacks.Checkpoint(directory, data, every=1, keep=1))
        history = model.fit(data, epochs=3, callbacks=callbacks, verbose=0, **options).history
        weights = np.concatenate([weight.ravel()[:8] for weight in model.get_weights()])
        return {"steps": steps.steps, "loss": history["loss"], "weights": weights.tolist()}


def interrupted_fit(name, root, directory):
    """The checkpoint of a run that ends in mid-epoch, with gradients that are not yet applied."""
    fit(name, root, directory, last=[1, 2])
    (path,) = directory.glob("*.kbd")
    return path


def checkpoint_state(path):
    with np.load(path) as archive:
        return json.loads(archive["state.json"])


MARK = 1000


def predict(name, root, folder, *, interrupt):
    """An interrupted run marks the samples 4 to 7, so the result shows whether they were predicted again."""
    rows = np.arange(24, dtype="<f4")

    def marked(x):
        if interrupt and x.min() >= 16:
            raise Interrupted
        return x + np.float32(MARK) if interrupt and 4 <= x.min() < 8 else x

    if name == "flow.npy":
        generator = kbd.image.ImageDataGenerator(preprocessing_function=marked)
        data, shape = generator.flow(rows.reshape(-1, 1, 1, 1), batch_size=4, seed=1), (1, 1, 1)
    else:
        np.save(root / "rows.npy", rows[:, None])
        os.utime(root / "rows.npy", (1e9, 1e9))
        source = rows[:, None] if name == "memory.npy" else root / "rows.npy"
        data, shape = kbd.Loader(source, batch_size=4, transform=lambda x: (marked(x),)), (1,)
    with (
        data,
        suppress(Interrupted),
        kbd.predict_to(_model(shape), data, folder / name, verbose=False) as out,
    ):
        return out[:].ravel().tolist()


PREDICTIONS = ["memory.npy", "file.npy", "file.h5", "flow.npy"]

#: The layout, and the options of its split.
TABLES = {
    "files.tsv": ("hdf5, gzip", {"groups": "file"}),
    "rows.tsv": ("npy shards", {}),
    "memory.csv": ("in memory", {}),
    "stacked_files.csv": ("stacked files", {}),
    "stacked_keys.csv": ("stacked keys", {}),
    "windows.csv": ("windows of gzip, apart", {"shuffle": False, "gap": 2}),
}


def table_loader(name, root):
    loader = layout(TABLES[name][0], root).loader()
    return loader if name == "files.tsv" else loader.subset(range(80, 100))


def rows_of(parts):
    return {name: digest([ids_of(x).tolist() for x, _ in part]) for name, part in parts.items()}


def save_table(name, root, folder):
    parts = table_loader(name, root).split([0.5, 0.3, 0.2], **TABLES[name][1])
    parts = dict(zip(["train", "val", "test"], parts, strict=True))
    kbd.save_split(folder / name, **parts)
    return rows_of(parts)


def fitted_generator(**options):
    generator = flows.generator(featurewise_center=True, rescale=1 / 4, validation_split=0.3, **options)
    generator.fit(flows.IMAGES[:, :2, :2])
    return generator


#: What is pickled.
OBJECTS = {
    "generator": lambda: fitted_generator(featurewise_std_normalization=True),
    "zca_generator": lambda: fitted_generator(zca_whitening=True, zca_epsilon=1.0),
    "statistics": lambda: kbd.statistics(flows.IMAGES, (0, 1, 2), verbose=False),
}


def record(root):
    for folder in ("checkpoints", "predictions", "tables", "pickles"):
        (FIXTURES / folder).mkdir(exist_ok=True)
    for name in FITS:
        if not (path := FIXTURES / "checkpoints" / f"{name}.kbd").exists():
            shutil.copy(interrupted_fit(name, root, root / name), path)
    for name in PREDICTIONS:
        if not (folder := FIXTURES / "predictions" / name.replace(".", "_")).exists():
            predict(name, root, folder, interrupt=True)
    for name, make in OBJECTS.items():
        if not (path := FIXTURES / "pickles" / f"{name}.pkl").exists():
            path.write_bytes(pickle.dumps(make(), protocol=4))
    return {
        "unbroken_fits": {name: fit(name, root, None) for name in FITS},
        "table_rows": {name: save_table(name, root, FIXTURES / "tables") for name in TABLES},
        "optimizer": keras.optimizers.serialize(optimizer()),
    }
