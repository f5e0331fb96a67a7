"""Class names, balancing, folds, windows and padding beside workers, states, shards and the bridges."""

import json
import pickle
from itertools import islice

import numpy as np
import pytest

import keras_bigdata as kbd

NAMES = np.repeat(["usual", "rare"], [42, 6])
SERIES = np.arange(96, dtype=np.float32).reshape(48, 2)


def noisy(x, y, rng):
    return x + rng.random(dtype=np.float32), y


def named(folder, **options):
    return kbd.ArraySequence(folder / "series.npy", NAMES, class_names="infer", **options)


def balanced(folder, **options):
    return named(folder, **options).balanced()


def fold(folder, **options):
    return next(named(folder, **options).folds(3, stratify=True))[0]


def windowed(folder, **options):
    x, y = kbd.windows(folder / "series.npy", 4, targets=np.arange(48) % 2)
    return kbd.ArraySequence(x, y, **options).split([36 / 44, 8 / 44], shuffle=False)[0]


def padded(folder, **options):
    clips = kbd.open_array(folder / "clip_*.npy", stack=True)
    return kbd.ArraySequence(clips, np.arange(32) % 2, pad_to=4, **options)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("together")
    np.save(folder / "series.npy", SERIES)
    for number in range(32):
        np.save(folder / f"clip_{number}.npy", SERIES[number : number + 1 + number % 4])
    return folder


@pytest.fixture(params=[named, balanced, fold, windowed, padded], ids=lambda make: make.__name__)
def make(request, folder):
    return lambda **options: request.param(folder, **{"batch_size": 8, "augment": noisy, **options})


def epochs(batches, count=2):
    return [[np.asarray(item).tolist() for item in batch] for _ in range(count) for batch in batches]


def test_any_workers_and_a_pickle_give_the_same_batches(make):
    expected = epochs(make(workers=0))
    assert epochs(make(workers=3)) == expected
    assert epochs(pickle.loads(pickle.dumps(make()))) == expected
    with make(
        workers=1, use_multiprocessing=True, augment=lambda x, y, rng: (x + rng.random(dtype="f4"), y)
    ) as loader:
        assert epochs(loader) == expected


def test_a_state_goes_on_in_mid_epoch(make):
    stopped, resumed = make(), make(workers=2)
    before = epochs(stopped, 1) + epochs(islice(stopped, 2), 1)
    resumed.load_state_dict(json.loads(json.dumps(stopped.state_dict())))
    assert before + epochs(resumed) == epochs(make(), 3)


def test_shards_side_by_side_are_the_whole(make):
    ranks = [epochs(make(batch_size=4, augment=None).shard(rank, 2)) for rank in (0, 1)]
    joined = [[a[0] + b[0], a[1] + b[1]] for a, b in zip(*ranks, strict=True)]
    assert joined == epochs(make(augment=None))


def test_the_bridges_give_the_same_batches(make):
    assert epochs(make().to_torch()) == epochs(make().to_tf()) == epochs(make())


def test_a_checkpoint_goes_on_to_the_same_weights(make, tmp_path):
    import keras

    def fit(*callbacks, directory=None):
        data = make()
        if directory is not None:
            callbacks = [kbd.callbacks.Checkpoint(directory, data, every=1), *callbacks]
        dense = keras.layers.Dense(1, kernel_initializer="zeros")
        model = keras.Sequential([keras.Input(data[0][0].shape[1:]), keras.layers.Flatten(), dense])
        model.compile(keras.optimizers.SGD(1e-5), "mse")
        model.fit(data, epochs=2, callbacks=list(callbacks), verbose=0)
        return dense.get_weights()[0]

    def crash(batch, logs):
        if batch == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fit(keras.callbacks.LambdaCallback(on_train_batch_begin=crash), directory=tmp_path)
    np.testing.assert_array_equal(fit(directory=tmp_path), fit())


def test_a_state_of_another_fold_or_balance_is_refused(folder):
    loader = named(folder)
    (first, _), (second, _) = loader.folds(2)
    for saved, other in [(first, second), (loader.balanced(), loader.balanced([1, 2]))]:
        with pytest.raises(kbd.DataError, match="another split, subset or balance"):
            other.load_state_dict(saved.state_dict())
