"""The transforms of a single image, as plain functions. Their default axes are channels first."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_bigdata.image import colour, defaults, randomness
from keras_bigdata.image.geometry import Placement
from keras_bigdata.image.parameters import NEUTRAL, columns
from keras_bigdata.image.warp import warp_one


def flip_axis(x: Any, axis: int) -> np.ndarray:
    """A view of `x` that runs backwards along `axis`.

    >>> mirrored = flip_axis(image, 1)
    """
    return np.flip(np.asarray(x), axis)


def channels_last(x: Any, axes: Sequence[int]) -> np.ndarray:
    """A view of one image as (rows, columns, channels), given where those three axes are."""
    if sorted(axes) != [0, 1, 2] or axes[2] == 1:
        raise ValueError(
            f"row_axis, col_axis and channel_axis are {tuple(axes)}. They must be 0, 1 and 2 in some "
            "order, with the channels first or last."
        )
    if x.ndim != 3:
        raise ValueError(f"One image has three axes, channels included, but this array has shape {x.shape}.")
    return np.asarray(x).transpose(axes)


def apply_affine_transform(
    x: Any,
    theta: float = 0,
    tx: float = 0,
    ty: float = 0,
    shear: float = 0,
    zx: float = 1,
    zy: float = 1,
    row_axis: int = 1,
    col_axis: int = 2,
    channel_axis: int = 0,
    fill_mode: str = "nearest",
    cval: float = 0.0,
    order: int = 1,
    *,
    correct_geometry: bool = False,
) -> np.ndarray:
    """Turn, shift, shear and zoom an image.

    Angles are in degrees and shifts in pixels. `tx` and `zx` act across the image, `ty` and `zy` down it.
    `correct_geometry` puts the fixed point of a non-square image at its centre.

    >>> turned = apply_affine_transform(image, theta=30, row_axis=0, col_axis=1, channel_axis=2)
    """
    axes = row_axis, col_axis, channel_axis
    image = channels_last(x, axes)
    parameters = NEUTRAL | {"theta": theta, "tx": tx, "ty": ty, "shear": shear, "zx": zx, "zy": zy}
    placement = Placement(columns(parameters), *image.shape[:2], correct=correct_geometry)
    return warp_one(image, placement, fill_mode, cval, order).transpose(np.argsort(axes))


def apply_channel_shift(x: Any, intensity: float, channel_axis: int = 0) -> np.ndarray:
    """Add `intensity` to every channel, without leaving the image's own range of values.

    >>> lighter = apply_channel_shift(image, 20.0)
    """
    x = np.asarray(x)
    if not -x.ndim <= channel_axis < x.ndim:
        raise np.exceptions.AxisError(channel_axis, x.ndim)
    return colour.shift_channels(x, intensity)


def apply_brightness_shift(x: Any, brightness: float, scale: bool = True) -> np.ndarray:
    """Multiply an image by `brightness` in 8 bits. `scale` first stretches its values over 0..255.

    >>> darker = apply_brightness_shift(image, 0.5, scale=False)
    """
    x = np.asarray(x)
    first = x.ndim == 3 and defaults.layout() == "channels_first"
    image = colour.brighten(x.transpose(1, 2, 0) if first else x, brightness, scale=scale)
    dtype = np.promote_types(image.dtype, defaults.floatx())
    return (image.transpose(2, 0, 1) if first else image).astype(dtype, copy=False)


def _pair(name: str, value: Sequence[float]) -> Sequence[float]:
    if len(value) != 2:
        raise ValueError(f"{name}={value!r} must be two numbers: the least and the greatest.")
    return value


def _either_way(extent: float) -> float:
    return randomness.current().uniform(-extent, extent)


def random_rotation(
    x: Any,
    rg: float,
    row_axis: int = 1,
    col_axis: int = 2,
    channel_axis: int = 0,
    fill_mode: str = "nearest",
    cval: float = 0.0,
    interpolation_order: int = 1,
) -> np.ndarray:
    """Turn an image by up to `rg` degrees either way.

    >>> turned = random_rotation(image, 20, row_axis=0, col_axis=1, channel_axis=2)
    """
    how = row_axis, col_axis, channel_axis, fill_mode, cval, interpolation_order
    return apply_affine_transform(x, _either_way(rg), 0, 0, 0, 1, 1, *how)


def random_shift(
    x: Any,
    wrg: float,
    hrg: float,
    row_axis: int = 1,
    col_axis: int = 2,
    channel_axis: int = 0,
    fill_mode: str = "nearest",
    cval: float = 0.0,
    interpolation_order: int = 1,
) -> np.ndarray:
    """Shift an image. As in the original, `hrg` x height moves it sideways and `wrg` x width vertically.

    >>> moved = random_shift(image, 0.1, 0.1, row_axis=0, col_axis=1, channel_axis=2)
    """
    how = row_axis, col_axis, channel_axis, fill_mode, cval, interpolation_order
    across, down = _either_way(hrg) * x.shape[row_axis], _either_way(wrg) * x.shape[col_axis]
    return apply_affine_transform(x, 0, across, down, 0, 1, 1, *how)


def random_shear(
    x: Any,
    intensity: float,
    row_axis: int = 1,
    col_axis: int = 2,
    channel_axis: int = 0,
    fill_mode: str = "nearest",
    cval: float = 0.0,
    interpolation_order: int = 1,
) -> np.ndarray:
    """Shear an image by up to `intensity` degrees either way.

    >>> slanted = random_shear(image, 10, row_axis=0, col_axis=1, channel_axis=2)
    """
    how = row_axis, col_axis, channel_axis, fill_mode, cval, interpolation_order
    return apply_affine_transform(x, 0, 0, 0, _either_way(intensity), 1, 1, *how)


def random_zoom(
    x: Any,
    zoom_range: Sequence[float],
    row_axis: int = 1,
    col_axis: int = 2,
    channel_axis: int = 0,
    fill_mode: str = "nearest",
    cval: float = 0.0,
    interpolation_order: int = 1,
) -> np.ndarray:
    """Zoom each axis by its own factor from `zoom_range`. A factor below 1 magnifies.

    >>> zoomed = random_zoom(image, (0.8, 1.2), row_axis=0, col_axis=1, channel_axis=2)
    """
    how = row_axis, col_axis, channel_axis, fill_mode, cval, interpolation_order
    low, high = _pair("zoom_range", zoom_range)
    across, down = (1, 1) if low == high == 1 else randomness.current().uniform(low, high, 2)
    return apply_affine_transform(x, 0, 0, 0, 0, across, down, *how)


def random_channel_shift(x: Any, intensity_range: float, channel_axis: int = 0) -> np.ndarray:
    """Add one amount, of up to `intensity_range` either way, to every channel.

    >>> shifted = random_channel_shift(image, 20.0)
    """
    return apply_channel_shift(x, _either_way(intensity_range), channel_axis)


def random_brightness(x: Any, brightness_range: Sequence[float], scale: bool = True) -> np.ndarray:
    """Change an image's brightness by a factor from `brightness_range`.

    >>> relit = random_brightness(image, (0.7, 1.3), scale=False)
    """
    factor = randomness.current().uniform(*_pair("brightness_range", brightness_range))
    return apply_brightness_shift(x, factor, scale)
