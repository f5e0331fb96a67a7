"""The generator as the `augment=` of a Loader: batches of images or video clips, and their masks."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_bigdata.base.arguments import overridden
from keras_bigdata.base.nests import leaves, map_nest
from keras_bigdata.image import cautions, parameters, randomness, transforms, warp
from keras_bigdata.image.geometry import Placement


def augment(generator: Any, batch: tuple[Any, ...], rng: Any, *, masks: bool) -> tuple[Any, ...]:
    if not batch or (masks and len(batch) < 2):
        raise ValueError("with_mask needs batches of (images, masks): give the masks as y.")
    cautions.scaling_in_augment(generator)
    x, *rest = batch
    x = map_nest(np.asarray, x)
    least = 4 if isinstance(x, tuple | dict) else 3
    lead = next((part for part in leaves(x) if part.ndim >= least), None)
    if lead is None:
        raise ValueError(
            f"To augment, x must hold images (samples, rows, columns, channels) or clips (samples, frames, "
            f"rows, columns, channels), but its shape is {' and '.join(str(p.shape) for p in leaves(x))}."
        )
    lead = _with_channels(generator, lead) if lead.ndim == 3 else lead
    size = parameters.image_size(generator, lead.shape[-3:])
    source = randomness.current() if rng is None else np.random.RandomState(rng.integers(1 << 32, size=4))
    with randomness.using(source):
        drawn = [generator.get_random_transform(lead.shape[-3:]) for _ in lead]
        x = _each(x, least, lambda part: _images(generator, part, drawn, size))
    if masks:
        rest[0] = map_nest(np.asarray, rest[0])
        if not any(part.ndim >= 3 for part in leaves(rest[0])):
            raise ValueError("with_mask needs masks as y, with the rows and columns of the images.")
        rest[0] = _each(rest[0], 3, lambda part: _masks(generator, part, drawn, lead.shape))
    return x, *rest


def _each(value: Any, least_axes: int, change: Callable[[np.ndarray], np.ndarray]) -> Any:
    return map_nest(lambda part: change(part) if part.ndim >= least_axes else part, value)


def _with_channels(generator: Any, array: np.ndarray) -> np.ndarray:
    return np.expand_dims(array, generator.channel_axis - 4)


def _columns(drawn: list[dict[str, Any]], frames: int) -> parameters.ParameterTable:
    table = {name: [row.get(name, neutral) for row in drawn] for name, neutral in parameters.NEUTRAL.items()}
    return {name: None if None in values else np.repeat(values, frames) for name, values in table.items()}


def _images(generator: Any, x: np.ndarray, drawn: list[dict[str, Any]], size: tuple[int, int]) -> np.ndarray:
    shaped = _with_channels(generator, x) if x.ndim == 3 else x
    if parameters.image_size(generator, shaped.shape[-3:]) != size:
        raise ValueError(
            f"The inputs of a sample get one transform, so each must be {size[0]}x{size[1]}, but one has "
            f"shape {x.shape}. Call the generator on each from a function of your own."
        )
    frames = shaped.reshape(-1, *shaped.shape[-3:])
    out = np.empty(frames.shape, generator.dtype)
    if not len(frames):
        return out.reshape(x.shape)
    length = len(frames) // len(x)
    if generator.brightness_range is not None:
        cautions.blackout(generator, frames)
    if out.dtype == np.float32 and not any(
        overridden(generator, n) for n in ("apply_transform", "get_random_transform")
    ):
        for group in transforms.transform_many(generator, frames, out, _columns(drawn, length)):
            transforms.standardize_each(generator.standardize, group)
    else:
        for at, frame in enumerate(frames):
            moved = generator.apply_transform(frame.astype(out.dtype), drawn[at // length])
            out[at] = generator.standardize(moved)
    return out.reshape(x.shape)


def _masks(generator: Any, y: np.ndarray, drawn: list[dict[str, Any]], shape: tuple[int, ...]) -> np.ndarray:
    """The images' geometry alone, with nearest interpolation and in the masks' own dtype."""
    size = parameters.image_size(generator, shape[-3:])
    one_a_frame = y.shape == (*shape[:-3], *size)
    if (
        not one_a_frame
        and 4 <= y.ndim <= len(shape)
        and parameters.image_size(generator, y.shape[-3:]) == size
    ):
        shaped = np.moveaxis(y, generator.channel_axis - 4, -1)
    elif y.shape[-2:] == size:
        shaped = y[..., None]
    else:
        raise ValueError(f"Masks of shape {y.shape} do not have the rows and columns of the images, {shape}.")
    frames = np.ascontiguousarray(shaped).reshape(-1, *shaped.shape[-3:])
    out = np.empty_like(frames)
    if len(frames):
        placement = Placement(
            _columns(drawn, len(frames) // len(y)), *size, correct=generator.correct_geometry
        )
        move = warp.make_warp(placement, frames.dtype, generator.fill_mode, 0, 0)
        move(frames, out, 0)
    out = out.reshape(shaped.shape)
    if shaped.ndim > y.ndim:
        return out[..., 0]
    return np.ascontiguousarray(np.moveaxis(out, -1, generator.channel_axis - 4))
