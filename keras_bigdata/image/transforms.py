"""The generator's steps in their order: warp and flips, channel shift, brightness, then normalisation."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_bigdata.image import colour, warp
from keras_bigdata.image.geometry import Placement
from keras_bigdata.image.parameters import NEUTRAL, ParameterTable, columns

# Images pass through all steps in groups of about this size, and so stay in the CPU's cache.
_GROUP_PIXELS = 1 << 15
EPSILON = 1e-6


def _last(generator: Any, images: np.ndarray) -> np.ndarray:
    return np.moveaxis(images, -3, -1) if generator.data_format == "channels_first" else images


def transform_one(generator: Any, x: np.ndarray, parameters: dict[str, Any]) -> np.ndarray:
    """One image of any dtype. Where nothing changes its values, the result is a view of it."""
    parameters = NEUTRAL | {name: parameters[name] for name in NEUTRAL if parameters.get(name) is not None}
    image = _last(generator, x)
    placement = Placement(columns(parameters), *image.shape[:2], correct=generator.correct_geometry)
    image = warp.warp_one(
        image, placement, generator.fill_mode, generator.cval, generator.interpolation_order
    )
    if parameters["channel_shift_intensity"] is not None:
        image = colour.shift_channels(image, parameters["channel_shift_intensity"])
    if parameters["brightness"] is not None:
        image = colour.brighten(image, parameters["brightness"])
    return np.moveaxis(image, -1, 0) if generator.data_format == "channels_first" else image


def transform_many(
    generator: Any, images: Any, out: np.ndarray, parameters: ParameterTable
) -> Iterator[np.ndarray]:
    """Fill float32 `out` from an array or a list of images, and yield each group of it once it is filled."""
    targets = _last(generator, out)
    count, height, width, channels = targets.shape
    placement = Placement(parameters, height, width, correct=generator.correct_geometry)
    move: warp.Warp | None = None
    moved = placement.moved.tolist()
    if any(moved):
        how = generator.fill_mode, generator.cval, generator.interpolation_order
        move = warp.make_warp(placement, out.dtype, *how)
    step = max(1, min(count, _GROUP_PIXELS // max(1, height * width)))
    staged, made = np.empty((2, step, height, width, channels), np.float32)
    for first in range(0, count, step):
        target = targets[first : first + step]
        size = len(target)
        work = target if targets is out else made[:size]
        still = [at for at in range(size) if not moved[first + at]]
        if move is not None and len(still) < size:
            move(_as_floats(generator, images[first : first + size], staged[:size]), work, first)
        for at in still:
            warp.flip_into(_last(generator, images[first + at]), work[at], placement, first + at)
        _recolour(work, parameters, first)
        if work is not target:
            warp.copy(work, target)
        yield out[first : first + step]


def _as_floats(generator: Any, images: Any, spare: np.ndarray) -> np.ndarray:
    """`spare`, filled with the images as float32, channels last."""
    if len(images) == 1:
        images = images[0][None]
    if not isinstance(images, np.ndarray):
        images = np.array(images)
    # Even float32 is copied. A warp reads across rows, which is twice as slow from outside the CPU's cache.
    warp.copy(_last(generator, images), spare)
    return spare


def _recolour(images: np.ndarray, parameters: ParameterTable, first: int) -> None:
    if (shifts := parameters["channel_shift_intensity"]) is not None:
        colour.shift_each(images, shifts[first : first + len(images)])
    if (factors := parameters["brightness"]) is not None:
        colour.brighten_each(images, factors[first : first + len(images)])


def _spread(values: Any, x: np.ndarray) -> Any:
    """Values by channel, repeated along a row: numpy is slow to broadcast over a short last axis."""
    values = np.asarray(values) if isinstance(values, list | tuple) else values
    if isinstance(values, np.ndarray) and x.ndim >= 3 and values.shape == (1, 1, x.shape[-1]):
        return np.tile(values, (1, x.shape[-2], 1))
    return values


def normalise(generator: Any, x: Any, axes: tuple[int, ...] | None = None) -> Any:
    """What follows the user's function in `standardize`, mostly in place. A sample spans `axes`."""
    if generator.rescale:
        x *= generator.rescale
    if generator.samplewise_center:
        x -= np.mean(x, axes, keepdims=True)
    if generator.samplewise_std_normalization:
        x /= np.std(x, axes, keepdims=True) + EPSILON
    if generator.featurewise_center and generator.mean is not None:
        x -= _spread(generator.mean, x)
    if generator.featurewise_std_normalization and generator.std is not None:
        x /= _spread(generator.std + EPSILON, x)
    if generator.zca_whitening and generator.zca_whitening_matrix is not None:
        features = int(np.prod(x.shape[-3:]))
        x = (x.reshape(-1, features) @ generator.zca_whitening_matrix).reshape(x.shape)
    return x


def standardize_each(standardize: Callable[[Any], Any], images: np.ndarray) -> None:
    for at, image in enumerate(images):
        # A copy, because the function may keep what it is given.
        images[at] = standardize(image.copy())
