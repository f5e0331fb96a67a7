from pathlib import Path

import numpy as np

import keras_bigdata as kbd


def save(path, values):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with open(path, "wb") as file:
        np.save(file, values)
    return str(path)


def one_pass(*arrays, **options):
    """Each array as a shuffled pass of a loader gives it, put back in the order of its rows."""
    with kbd.Loader(*arrays, **{"batch_size": 5, **options}) as loader:
        order = np.argsort(np.concatenate([loader.indices(number) for number in range(len(loader))]))
        return [np.concatenate(parts)[order] for parts in zip(*loader, strict=True)]
