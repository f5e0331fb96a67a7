"""`smart_resize`, with the sampling of `tf.image.resize` and no need of TensorFlow."""

import sys
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np


def _cubic(b: float, c: float) -> Callable[[np.ndarray], np.ndarray]:
    """The Mitchell-Netravali family."""
    near = [12 - 9 * b - 6 * c, -18 + 12 * b + 6 * c, 0, 6 - 2 * b]
    far = [-b - 6 * c, 6 * b + 30 * c, -12 * b - 48 * c, 8 * b + 24 * c]
    return lambda d: np.where(d < 1, np.polyval(near, d), np.polyval(far, d) * (d < 2))


_KERNELS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "bilinear": lambda d: np.maximum(1 - d, 0),
    "bicubic": lambda d: _cubic(0, 0.5)(np.rint(d * 1024) / 1024),  # TensorFlow reads it from a table
    "mitchellcubic": _cubic(1 / 3, 1 / 3),
    "lanczos3": lambda d: np.sinc(d) * np.sinc(d / 3) * (d < 3),
    "lanczos5": lambda d: np.sinc(d) * np.sinc(d / 5) * (d < 5),
    "gaussian": lambda d: np.exp(-2 * d * d) * (d < 1.5),
}
_METHODS = ("nearest", "area", *_KERNELS)


def _resample(images: np.ndarray, axis: int, size: int, method: str) -> np.ndarray:
    old = images.shape[axis]
    step = np.float32(old) / np.float32(size)
    centres = (np.arange(size, dtype=np.float32) + np.float32(0.5)) * step
    if method == "nearest":
        return images.take(np.minimum(centres.astype(int), old - 1), axis)
    distances = np.abs(centres[:, None] - (np.arange(old) + 0.5))
    if method == "area":
        weights = np.clip((step + 1) / 2 - distances, 0, min(float(step), 1))
    else:
        weights = _KERNELS[method](distances)
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)
    return np.moveaxis(np.tensordot(weights, images.astype(np.float32, copy=False), (1, axis)), 0, axis)


def smart_resize(x: Any, size: Sequence[int], interpolation: str = "bilinear") -> Any:
    """Resize a channels-last image or batch to (height, width), cropping its middle so as not to distort it.

    A TensorFlow tensor stays one, so this also works in `tf.data`. Anything else gives a numpy array.

    >>> smart_resize(np.zeros((480, 640, 3)), (224, 224)).shape
    (224, 224, 3)
    """
    if len(size) != 2:
        raise ValueError(f"size={size!r} must be (height, width).")
    if interpolation not in _METHODS:
        raise ValueError(f"interpolation={interpolation!r} is unknown. Use one of {', '.join(_METHODS)}.")
    tf: Any = sys.modules.get("tensorflow")
    is_tensor = tf is not None and tf.is_tensor(x)
    images: Any = x if is_tensor else np.asarray(x)
    rank = images.shape.rank if is_tensor else images.ndim
    if rank not in (None, 3, 4):
        raise ValueError(f"smart_resize takes an image or a batch of them, not the shape {images.shape}.")
    shape, least = (tf.shape(images), tf.minimum) if is_tensor else (images.shape, min)
    height, width = shape[-3], shape[-2]
    down, across = least(height, width * size[0] // size[1]), least(width, height * size[1] // size[0])
    top, left = (height - down) // 2, (width - across) // 2
    middle = images[..., top : top + down, left : left + across, :]
    if is_tensor:
        return tf.image.resize(middle, size, interpolation)
    for axis, length in enumerate(size, images.ndim - 3):
        middle = _resample(middle, axis, length, interpolation)
    return np.ascontiguousarray(middle)
