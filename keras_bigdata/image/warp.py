"""Moving and flipping images, by the fastest means that gives the original's pixels."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_bigdata.base.errors import require
from keras_bigdata.image import warp_opencv
from keras_bigdata.image.geometry import Placement
from keras_bigdata.image.warp_numpy import NumpyWarp

_OWN_MODES = ("nearest", "constant", "reflect", "wrap")
_SCIPY_MODES = ("mirror", "grid-constant", "grid-mirror", "grid-wrap")

# Fills `out` from `source`: C-ordered (images, rows, columns, channels), from a Placement's image `first` on.
Warp = Callable[[np.ndarray, np.ndarray, int], None]


def make_warp(placement: Placement, dtype: Any, mode: str, cval: float, order: int) -> Warp:
    """A warp for images of a float dtype. It includes the flips."""
    # RuntimeError is what SciPy raises for these, and so what callers of the original catch.
    if mode not in _OWN_MODES + _SCIPY_MODES:
        raise RuntimeError(f"fill_mode={mode!r} is unknown. Use one of {', '.join(_OWN_MODES)}.")
    if order not in range(6):
        raise RuntimeError(
            f"The interpolation order is {order!r}, but it must be a whole number from 0 to 5."
        )
    if order > 1 or mode in _SCIPY_MODES:
        return _spline_warp(placement, mode, cval, order)
    if order == 1 and dtype == np.float32 and warp_opencv.suits(placement, mode):
        return warp_opencv.OpenCVWarp(placement, mode, cval)
    return NumpyWarp(placement, mode, cval, order)


def _spline_warp(placement: Placement, mode: str, cval: float, order: int) -> Warp:
    ndimage = require("scipy.ndimage", extra="image", purpose=f"Order {order} with fill_mode={mode!r}")

    def warp(source: np.ndarray, out: np.ndarray, first: int) -> None:
        for at, (image, target) in enumerate(zip(source, out, strict=True), first):
            matrix, offset = placement.maps[at, ::-1, 1::-1], placement.maps[at, ::-1, 2]
            target = flipped(target, placement, at)
            for channel in range(image.shape[2]):
                target[..., channel] = ndimage.affine_transform(
                    image[..., channel], matrix, offset, order=order, mode=mode, cval=cval
                )

    return warp


def flipped(image: np.ndarray, placement: Placement, at: int) -> np.ndarray:
    """A view of a channels-last image under the flips of image `at`."""
    return image[:: -1 if placement.upended[at] else 1, :: -1 if placement.mirrored[at] else 1]


def flip_into(image: np.ndarray, out: np.ndarray, placement: Placement, at: int) -> None:
    """Copy or cast a channels-last image that is not warped."""
    cv2 = warp_opencv.opencv()
    if placement.mirrored[at] and cv2 is not None and image.shape[2] <= 4:
        copy(image, out)
        cv2.flip(out, -1 if placement.upended[at] else 1, out)
    else:
        copy(flipped(image, placement, at), out)


def copy(source: np.ndarray, out: np.ndarray) -> None:
    """Copy or cast channels-last images."""
    if source.strides[-2] == source.shape[-1] * source.itemsize and out.flags.c_contiguous:
        out[...] = source
    else:
        # numpy would run its inner loop over the few channels of each pixel.
        for channel in range(source.shape[-1]):
            out[..., channel] = source[..., channel]


def warp_one(image: np.ndarray, placement: Placement, mode: str, cval: float, order: int) -> np.ndarray:
    """Warp and flip a channels-last image of any dtype, and keep that dtype."""
    if not placement.moved[0]:
        return flipped(image, placement, 0)
    whole = image.dtype.kind in "iu"
    source = np.empty((1, *image.shape), np.float32 if image.dtype == np.float32 else np.float64)
    copy(image, source[0])
    out = np.empty_like(source)
    make_warp(placement, source.dtype, mode, cval, order)(source, out, 0)
    if whole:
        limits = np.iinfo(image.dtype)
        out = np.trunc(out + np.copysign(0.5, out)).clip(limits.min, limits.max)
    return out[0].astype(image.dtype, copy=False)
