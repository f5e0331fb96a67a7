"""Changes of value: channel shifts and brightness."""

from typing import Any

import numpy as np


def shift_channels(image: np.ndarray, intensity: Any) -> np.ndarray:
    """Add `intensity`, within the range of values that the image has."""
    return (image + intensity).clip(image.min(), image.max())


def shift_each(images: np.ndarray, intensities: np.ndarray) -> None:
    """`shift_channels` in place, for C-ordered float32 images."""
    values = images.reshape(len(images), -1)
    low, high = values.min(axis=1, keepdims=True), values.max(axis=1, keepdims=True)
    values += intensities.astype(np.float32)[:, None]
    np.minimum(np.maximum(values, low, out=values), high, out=values)


def stretch(image: np.ndarray) -> np.ndarray:
    """A copy whose values span 0..255, unless they are all equal."""
    image = image - image.min()
    if top := image.max():
        image /= top
    image *= 255
    return image


def _check_channels(shape: tuple[int, ...]) -> None:
    if len(shape) != 3 or shape[2] not in (1, 3, 4):
        raise ValueError(
            f"Brightness needs an image with 1, 3 or 4 channels, but its (rows, columns, channels) are "
            f"{shape}. Check data_format."
        )


def _multiply(images: np.ndarray, factors: np.ndarray) -> None:
    """Pillow's brightness, in place, on float32 images that are first cut to 8 bits."""
    np.floor(images, out=images)
    alpha = images[..., 3].copy() if images.shape[3] == 4 else None
    images *= factors.astype(np.float32)[:, None, None, None]
    np.floor(images.clip(0, 255, out=images), out=images)
    if alpha is not None:
        images[..., 3] = alpha


def brighten(image: np.ndarray, factor: float, *, scale: bool = False) -> np.ndarray:
    """Change the brightness of a channels-last image. Values beyond 0..255 go there and back."""
    _check_channels(image.shape)
    low, high = image.min(), image.max()
    beyond = low < 0 or high > 255
    values = image.astype(np.float32)
    if scale or beyond:
        values = stretch(values)
    _multiply(values[None], np.array([factor]))
    return values / 255 * (high - low) + low if beyond and not scale else values


def brighten_each(images: np.ndarray, factors: np.ndarray) -> None:
    """`brighten` in place, for float32 images."""
    _check_channels(images.shape[1:])
    if images.min() >= 0 and images.max() <= 255:
        _multiply(images, factors)
    else:
        for image, factor in zip(images, factors, strict=True):
            image[...] = brighten(image, factor)
