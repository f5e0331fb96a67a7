"""The oracles, and ways to compare with them."""

import functools
import types
import warnings
from contextlib import contextmanager

import numpy as np
from PIL import Image

FILL_MODES = ["nearest", "constant", "reflect", "wrap"]
TOLERANCE = 0.02
BUSY = {"rotation_range": 25, "width_shift_range": 0.1, "height_shift_range": 0.1, "horizontal_flip": True}


@functools.cache
def original():
    """tf_keras's module, with the helpers that it exports from elsewhere."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import multiprocessing.pool  # noqa: F401  (the original uses it without importing it)

        from tf_keras.src.preprocessing import image
        from tf_keras.src.utils import image_utils

    return types.SimpleNamespace(**(vars(image_utils) | vars(image)))


@contextmanager
def quietly():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        yield


def noise(*shape, seed=0, dtype="uint8"):
    """The hardest image to warp: neighbours differ by up to 255."""
    return np.random.default_rng(seed).integers(0, 256, shape).astype(dtype)


def leaves(batch):
    if isinstance(batch, tuple | list):
        return [leaf for part in batch for leaf in leaves(part)]
    return [np.asarray(batch)]


def assert_same(ours, theirs, tolerance=0.0):
    """The first array within `tolerance`, and the others exactly."""
    ours, theirs = leaves(ours), leaves(theirs)
    assert [(a.shape, a.dtype) for a in ours] == [(b.shape, b.dtype) for b in theirs]
    np.testing.assert_allclose(ours[0], theirs[0], rtol=0, atol=tolerance)
    for a, b in zip(ours[1:], theirs[1:], strict=True):
        if a.shape == ours[0].shape:
            np.testing.assert_allclose(a, b, rtol=0, atol=tolerance)
        else:
            np.testing.assert_array_equal(a, b)


def take(flow, count):
    return [next(flow) for _ in range(count)]


def random_options(rng):
    """Generator options without brightness, whose rounding magnifies the tolerance."""

    def pick(*values):
        return values[rng.integers(len(values))]

    def shift():
        return pick(0.0, 0.2, 0.2, 2.5, 3, [-2, 0, 1], [0.1, 0.25], (1.0, 2.0))

    return {
        "rotation_range": pick(0, 15, 180),
        "width_shift_range": shift(),
        "height_shift_range": shift(),
        "shear_range": pick(0.0, 20.0),
        "zoom_range": pick(0.0, 0.3, [0.5, 1.0], (2, 2)),
        "channel_shift_range": pick(0.0, 0.0, 30.0),
        "fill_mode": pick(*FILL_MODES),
        "cval": pick(0.0, 77.0),
        "horizontal_flip": pick(False, True),
        "vertical_flip": pick(False, True),
        "rescale": pick(None, None, 1 / 255),
        "samplewise_center": pick(False, False, True),
        "interpolation_order": pick(1, 1, 1, 1, 0, 3),
        "data_format": pick("channels_last", "channels_last", "channels_first"),
    }


def write_photos(root):
    """Three classes of pictures in assorted formats, modes and sizes, and some things to ignore."""
    kinds = [("jpg", "RGB"), ("png", "RGBA"), ("png", "P"), ("JPEG", "L"), ("bmp", "RGB"), ("tif", "RGB")]
    for number in range(17):
        ending, mode = kinds[number % len(kinds)]
        folder = (
            root / ["cat", "dog", "emu"][number % 3 if number < 12 else 1] / ("" if number % 5 else "more")
        )
        folder.mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(noise(9 + number, 24 - number, 4, seed=number))
        picture = picture if mode == "RGBA" else picture.convert("RGB").convert(mode)
        picture.save(folder / f"{number}.{ending}")
    Image.fromarray(noise(12, 12, dtype="uint16") * 200).save(root / "cat" / "deep.png")
    (root / "dog" / "notes.txt").write_text("not a picture")
    (root / "loose.png").write_bytes((root / "cat" / "deep.png").read_bytes())
    return root
