"""The batches that image flows give for a seed."""

import io
from contextlib import redirect_stdout
from functools import cache
from itertools import islice

import numpy as np
import pandas as pd
from PIL import Image

import keras_bigdata as kbd

COUNT = 11
IMAGES = (np.arange(COUNT * 6 * 6 * 3).reshape(COUNT, 6, 6, 3) ** 2 % 251).astype("uint8")
IDS = np.arange(COUNT, dtype="<i8")
MOVES = {
    "rotation_range": 30,
    "width_shift_range": 0.2,
    "height_shift_range": 0.2,
    "shear_range": 10,
    "zoom_range": 0.2,
    "channel_shift_range": 20,
    "horizontal_flip": True,
    "vertical_flip": True,
}
#: Warped pixels may differ by 0.02 between machines, so an image is recorded as a weighted mean.
TOLERANCE = 0.03
_WEIGHTS = (np.arange(6 * 6 * 3) ** 3 % 17) ** 4


def generator(**options):
    return kbd.image.ImageDataGenerator(**MOVES, **options)


def means(images):
    return np.average(np.reshape(images, (len(images), -1)), axis=1, weights=_WEIGHTS).round(3).tolist()


@cache
def photos(root):
    """A table of pictures in two class folders."""
    names = [f"{('cat', 'dog')[row % 2]}/{row}.png" for row in IDS]
    for name, image in zip(names, IMAGES, strict=True):
        (root / "photos" / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).save(root / "photos" / name)
    return pd.DataFrame({"filename": names, "id": IDS})


def _arrays(seed=3, **options):
    return generator().flow(IMAGES, IDS, 4, seed=seed, **options)


def directory(root, **options):
    photos(root)
    with redirect_stdout(io.StringIO()):
        return generator(validation_split=0.25).flow_from_directory(
            root / "photos", (6, 6), class_mode="sparse", batch_size=4, seed=4, **options
        )


def dataframe(root):
    return generator().flow_from_dataframe(
        photos(root), root / "photos", y_col="id", target_size=(6, 6), class_mode="raw", batch_size=4, seed=5
    )


def _by_next(flow):
    with flow:
        return list(islice(flow, 3 * len(flow)))


def _by_index(flow):
    batches = []
    with flow:
        for _ in range(3):
            batches += [flow[index] for index in range(len(flow))]
            flow.on_epoch_end()
    return batches


def _noisy(image):
    return image + np.random.uniform(0, 50)


def _as_augment(augment):
    with kbd.Loader(IMAGES, IDS, batch_size=4, seed=6, augment=augment) as loader:
        return [*loader, *loader]


def _with_masks(_):
    with kbd.Loader(IMAGES, IMAGES // 64, batch_size=4, augment=generator().with_mask) as loader:
        return [(x, loader.indices(index)) for index, (x, _) in enumerate(loader)]


FLOWS = {
    "next": lambda _: _by_next(_arrays()),
    "next, in order": lambda _: _by_next(_arrays(shuffle=False)),
    "next, workers": lambda _: _by_next(_arrays(workers=2)),
    "next, no seed": lambda _: _by_next(_arrays(None)),
    "next, no seed, workers": lambda _: _by_next(_arrays(None, workers=2)),
    "next, own draws": lambda _: _by_next(
        generator(preprocessing_function=_noisy).flow(IMAGES, IDS, 4, seed=3)
    ),
    "index": lambda _: _by_index(_arrays()),
    "index, workers": lambda _: _by_index(_arrays(workers=2)),
    "index, no seed": lambda _: _by_index(_arrays(None)),
    "directory": lambda root: _by_next(directory(root)),
    "directory, subset": lambda root: _by_index(directory(root, subset="training")),
    "dataframe": lambda root: _by_next(dataframe(root)),
    "as augment": lambda _: _as_augment(generator()),
    "as augment, with masks": _with_masks,
}


def served(name, root):
    np.random.seed(8)
    batches = FLOWS[name](root)
    return {"y": [y.tolist() for _, y in batches], "x": means(np.concatenate([x for x, _ in batches]))}


def record(root):
    return {"flows": {name: served(name, root) for name in FLOWS}}
