"""ImageDataGenerator beside the original, albumentations and Keras's layers in tf.data, on one core.

    python benchmarks/images.py [words of a row's name] [--seconds 0.05] [--rounds 9]

Every contender turns arrays or JPEG files into shuffled float32 batches in 0..1. The rounds are interleaved,
and each figure is their median, in CPU time.
"""

import argparse
import contextlib
import io
import itertools
import os
import tempfile
import time
import warnings
from pathlib import Path
from unittest import mock

os.environ["KERAS_BACKEND"] = "tensorflow"
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.update(NO_ALBUMENTATIONS_UPDATE="1", OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
if hasattr(os, "sched_setaffinity"):
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})

import albumentations
import cv2
import keras
import numpy as np
import tensorflow as tf
from PIL import Image
from tf_keras.preprocessing.image import ImageDataGenerator as Original

from keras_bigdata.image import ImageDataGenerator, list_pictures, warp_opencv

BATCH, SIDE, FILES = 32, 224, 128
AUGMENTED = {
    "rotation_range": 20,
    "width_shift_range": 0.1,
    "height_shift_range": 0.1,
    "shear_range": 10,
    "zoom_range": 0.2,
    "horizontal_flip": True,
}
BORDERS = {
    "nearest": cv2.BORDER_REPLICATE,
    "reflect": cv2.BORDER_REFLECT,
    "constant": cv2.BORDER_CONSTANT,
    "wrap": cv2.BORDER_WRAP,
}
COLUMNS = ("ours", "original", "albumentations", "tf.data")
clock = time.process_time
# A worker would make our next batches during another contender's turn, at that one's expense.
OURS = {"seed": 1, "workers": 0}


def write_jpegs(folder):
    """Smooth colours under some grain, at the size and roughly the weight of a typical photo data set's."""
    rng = np.random.default_rng(0)
    for number in range(FILES):
        colours = cv2.resize(rng.uniform(0, 255, (24, 32, 3)), (500, 375), interpolation=cv2.INTER_CUBIC)
        pixels = (colours + rng.normal(0, 6, (375, 500, 1))).clip(0, 255).astype("uint8")
        path = folder / str(number % 4) / f"{number}.jpg"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(pixels).save(path, quality=90)


def with_albumentations(items, read, fill_mode):
    affine = albumentations.Affine(
        scale=(0.8, 1.2),
        translate_percent=(-0.1, 0.1),
        rotate=(-20, 20),
        shear=(-10, 10),
        border_mode=BORDERS[fill_mode or "nearest"],
        p=1,
    )
    transform = albumentations.Compose([affine, albumentations.HorizontalFlip()]) if fill_mode else None
    rng = np.random.default_rng(0)
    while True:
        for rows in rng.permutation(len(items)).reshape(-1, BATCH):
            images = [read(items[row]) for row in rows]
            if transform:
                images = [transform(image=image)["image"] for image in images]
            yield np.multiply(np.stack(images), 1 / 255, dtype="float32")


def read_with_opencv(path):
    return cv2.resize(cv2.imread(path, cv2.IMREAD_COLOR_RGB), (SIDE, SIDE), interpolation=cv2.INTER_NEAREST)


def with_tf_data(items, fill_mode, cached=False):
    def read(path):
        return tf.image.resize(tf.io.decode_jpeg(tf.io.read_file(path), 3), (SIDE, SIDE), "nearest")

    data = tf.data.Dataset.from_tensor_slices(items)
    if cached:
        data = data.map(read).cache().shuffle(len(items))
    else:
        data = data.shuffle(len(items))
        data = data.map(read) if isinstance(items, list) else data
    layers = [keras.layers.Rescaling(1 / 255)]
    if fill_mode:
        layers += [
            keras.layers.RandomRotation(20 / 360, fill_mode),
            keras.layers.RandomTranslation(0.1, 0.1, fill_mode),
            keras.layers.RandomShear(0.1, fill_mode=fill_mode),
            keras.layers.RandomZoom(0.2, 0.2, fill_mode),
            keras.layers.RandomFlip("horizontal"),
        ]
    # Left to itself, tf.data would work ahead during the next contender's turn.
    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.inject_prefetch = False
    options.experimental_optimization.map_parallelization = False
    data = data.repeat().batch(BATCH).map(keras.layers.Pipeline(layers))
    return data.with_options(options).as_numpy_iterator()


def without_opencv(flow):
    while True:
        with mock.patch.object(warp_opencv, "opencv", lambda: None):
            batch = next(flow)
        yield batch


def array_row(side, fill_mode, opencv=True, dtype="uint8"):
    x = np.random.default_rng(0).integers(0, 256, (2048 if side == 32 else 128, side, side, 3), "uint8")
    x, options = x.astype(dtype), AUGMENTED | {"fill_mode": fill_mode, "rescale": 1 / 255}
    ours = ImageDataGenerator(**options).flow(x, np.arange(len(x)), BATCH, **OURS)
    original = Original(**options).flow(x, np.arange(len(x)), BATCH, seed=1)
    if not opencv:
        return without_opencv(ours), original, None, with_tf_data(x, fill_mode)
    return ours, original, with_albumentations(x, np.asarray, fill_mode), with_tf_data(x, fill_mode)


def jpeg_row(folder, augmented, cached=False):
    options, paths = (AUGMENTED if augmented else {}) | {"rescale": 1 / 255}, list_pictures(folder)
    fill_mode = "nearest" if augmented else None
    with contextlib.redirect_stdout(io.StringIO()):
        ours = ImageDataGenerator(**options).flow_from_directory(folder, (SIDE, SIDE), **OURS)
        original = Original(**options).flow_from_directory(folder, (SIDE, SIDE), seed=1)
    if cached:
        peer = with_albumentations([read_with_opencv(path) for path in paths], np.asarray, fill_mode)
    else:
        ours, peer = uncached(ours), with_albumentations(paths, read_with_opencv, fill_mode)
    flows = ours, original, peer, with_tf_data(paths, fill_mode, cached)
    if cached:
        for flow in (flows[0], flows[3]):  # the first pass fills their caches
            list(itertools.islice(flow, FILES // BATCH))
    return flows


def uncached(flow):
    while True:
        flow._prefetcher._cache.clear()
        yield next(flow)


def rows(folder):
    """Each row's name, its target against the original, and how to build its contenders."""
    for side in (32, 224):
        for fill_mode, target in (("nearest", 15), ("reflect", 15), ("constant", 6), ("wrap", 6)):
            yield f"flow, {side} px, {fill_mode}", target, (array_row, side, fill_mode)
        yield f"flow, {side} px, from float32", 15, (array_row, side, "nearest", True, "float32")
        yield f"flow, {side} px, no OpenCV", 4, (array_row, side, "nearest", False)
    yield "JPEG, augmented", 5, (jpeg_row, folder, True)
    yield "JPEG, augmented, cached", 5, (jpeg_row, folder, True, True)
    yield "JPEG, plain", 1, (jpeg_row, folder, False)
    yield "JPEG, plain, cached", 10, (jpeg_row, folder, False, True)


def rate(flow, seconds):
    began, batches = clock(), 0
    while (spent := clock() - began) < seconds or not batches:
        next(flow)
        batches += 1
    return batches * BATCH / spent


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*")
    parser.add_argument("--seconds", type=float, default=0.05)
    parser.add_argument("--rounds", type=int, default=9)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", DeprecationWarning)
    cv2.setNumThreads(1)
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    print(f"| images a second | {' | '.join(COLUMNS)} | ours / original | target | ours / fastest peer |")
    print("|---" * 8 + "|")
    with tempfile.TemporaryDirectory() as folder:
        write_jpegs(Path(folder))
        for name, target, (build, *options) in rows(folder):
            if arguments.words and not any(word in name for word in arguments.words):
                continue
            flows = dict(zip(COLUMNS, build(*options), strict=True))
            flows = {who: flow for who, flow in flows.items() if flow is not None}
            rounds = {who: [] for who in flows}
            for flow in flows.values():
                next(flow)
            for _, who in itertools.product(range(arguments.rounds), flows):
                rounds[who].append(rate(flows[who], arguments.seconds))
            rates = {who: np.median(each) for who, each in rounds.items()}
            cells = " | ".join(f"{rates[who]:,.0f}" if who in rates else "" for who in COLUMNS)
            ours = rates.pop("ours")
            ratios = f"{ours / rates['original']:.1f}x | {target}x | {ours / max(rates.values()):.2f}x"
            print(f"| {name} | {cells} | {ratios} |", flush=True)


if __name__ == "__main__":
    main()
