"""Warnings about settings that do something other than what they seem to."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from keras_bigdata.image.parameters import image_size, shifts

_FITTED = {
    "featurewise_center": "mean",
    "featurewise_std_normalization": "std",
    "zca_whitening": "zca_whitening_matrix",
}


def _once(generator: Any, topic: str, message: str) -> None:
    if topic not in generator._warned:
        generator._warned.add(topic)
        warnings.warn(message, stacklevel=4)


def first_only(given: dict[str, str], message: str) -> None:
    """Warn unless `given` holds a message already. Several threads may call this at once."""
    if given.setdefault("first", message) is message:
        warnings.warn(message, stacklevel=2)


def swapped_shifts(generator: Any, shape: Sequence[int]) -> None:
    if not generator.correct_geometry and "geometry" not in generator._warned:
        across, down = shifts(generator, shape)
        if across != down:
            _once(
                generator,
                "geometry",
                "As in the original ImageDataGenerator, height_shift_range moves these images sideways and "
                "width_shift_range moves them up and down. Pass correct_geometry=True to undo the swap.",
            )


def off_centre(generator: Any, shape: Sequence[int]) -> None:
    height, width = image_size(generator, shape)
    if height != width and not generator.correct_geometry:
        _once(
            generator,
            "geometry",
            f"As in the original ImageDataGenerator, these {height}x{width} images are turned, sheared and "
            "zoomed about a point that is not their centre. Pass correct_geometry=True to use the centre.",
        )


def geometry(generator: Any, shape: Sequence[int]) -> None:
    swapped_shifts(generator, shape)
    if generator.rotation_range or generator.shear_range or tuple(generator.zoom_range) != (1, 1):
        off_centre(generator, shape)


def blackout(generator: Any, images: Any) -> None:
    """For images that are about to have their brightness changed."""
    if "brightness" in generator._warned or not len(images) or images[0].dtype.kind != "f":
        return
    if all(image.max() <= 1 and image.min() >= 0 for image in images) and any(map(np.any, images)):
        _once(
            generator,
            "brightness",
            "brightness_range works on whole numbers from 0 to 255, so it turns these 0..1 images black. "
            "Give images in 0..255, with rescale=1/255.",
        )


def unfitted(generator: Any) -> None:
    for option, result in _FITTED.items():
        if getattr(generator, option) and getattr(generator, result) is None:
            message = f"{option} is skipped, because the generator hasn't been fit. Call its fit(x) first."
            warnings.warn(message, stacklevel=3)


def channels(shape: Sequence[int], data_format: str) -> None:
    count = shape[3 if data_format == "channels_last" else 1]
    if count not in (1, 3, 4):
        warnings.warn(
            f"With data_format={data_format!r}, an array of shape {tuple(shape)} has {count} channels, where "
            "pictures have 1, 3 or 4. Check that this is meant.",
            stacklevel=4,
        )


def scaling_in_augment(generator: Any) -> None:
    names = ("rescale", "samplewise_center", "featurewise_center")
    if name := next((name for name in names if getattr(generator, name)), None):
        _once(
            generator,
            "augment",
            f"augment= runs only in training, so validation and predict will not get this generator's "
            f"{name}. Scale the images in transform= or in the model instead.",
        )
