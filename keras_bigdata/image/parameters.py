"""Drawing the parameters of a random transform.

The order and number of draws are what make a seed give the original's images: do not change them.
"""

import numbers
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from keras_bigdata.image.randomness import Rng

NEUTRAL: dict[str, Any] = {
    "theta": 0,
    "tx": 0,
    "ty": 0,
    "shear": 0,
    "zx": 1,
    "zy": 1,
    "flip_horizontal": 0,
    "flip_vertical": 0,
    "channel_shift_intensity": None,
    "brightness": None,
}

ParameterTable = dict[str, Any]  # the same keys, each with an array of one value an image, or None


class _Uniform(NamedTuple):
    low: float
    high: float
    scale: int = 1

    def value(self, unit: Any) -> Any:
        return (self.low + (self.high - self.low) * unit) * self.scale


class _Coin(NamedTuple):
    enabled: bool

    def value(self, unit: Any) -> Any:
        return (unit < 0.5) * self.enabled


class _Pick(NamedTuple):
    """One of some distances, in either direction."""

    options: Sequence[Any]
    scale: int


def _shift(extent: Any, size: int) -> _Uniform | _Pick | None:
    if np.ndim(extent):
        options = np.asarray(extent).tolist()
        return _Pick(options, size if max(options) < 1 else 1) if options else None
    if not extent:
        return None
    if isinstance(extent, numbers.Integral) and int(extent) > 0:
        return _Pick(range(int(extent)), 1)
    return _Uniform(-float(extent), float(extent), size if extent < 1 else 1)


def _around_zero(extent: Any) -> _Uniform | None:
    return _Uniform(-float(extent), float(extent)) if extent else None


def image_size(generator: Any, shape: Sequence[int]) -> tuple[int, int]:
    return shape[generator.row_axis - 1], shape[generator.col_axis - 1]


def shifts(generator: Any, shape: Sequence[int]) -> list[_Uniform | _Pick | None]:
    """The laws of the shift across the image and of the shift down it."""
    height, width = image_size(generator, shape)
    laws = [_shift(generator.height_shift_range, height), _shift(generator.width_shift_range, width)]
    return laws[::-1] if generator.correct_geometry else laws


def _laws(generator: Any, shape: Sequence[int]) -> list[tuple[str, Any]]:
    zoom, light = generator.zoom_range, generator.brightness_range
    scaling = None if zoom[0] == zoom[1] == 1 else _Uniform(float(zoom[0]), float(zoom[1]))
    laws = [
        _around_zero(generator.rotation_range),
        *shifts(generator, shape),
        _around_zero(generator.shear_range),
        scaling,
        scaling,
        _Coin(bool(generator.horizontal_flip)),
        _Coin(bool(generator.vertical_flip)),
        _around_zero(generator.channel_shift_range),
        None if light is None else _Uniform(float(light[0]), float(light[1])),
    ]
    return [(name, law) for name, law in zip(NEUTRAL, laws, strict=True) if law is not None]


def _sample(law: Any, rng: Rng) -> Any:
    if isinstance(law, _Pick):
        return law.options[rng.randint(len(law.options))] * (2 * rng.randint(2) - 1) * law.scale
    return law.value(rng.random_sample())


def draw(generator: Any, shape: Sequence[int], rng: Rng) -> dict[str, Any]:
    """The parameters for one image."""
    return NEUTRAL | {name: _sample(law, rng) for name, law in _laws(generator, shape)}


class TransformSampler:
    """Draws for many images at once what that many calls of `draw` would give."""

    def __init__(self, generator: Any, shape: Sequence[int]) -> None:
        laws = _laws(generator, shape)
        self._names, self._laws = zip(*laws, strict=True)
        self._fixed = {name: value for name, value in NEUTRAL.items() if name not in self._names}
        self._picks = any(isinstance(law, _Pick) for law in self._laws)
        # A coin is thrown by comparing the unit draw, which this uniform law leaves as it is.
        spans = [law if isinstance(law, _Uniform) else _Uniform(0, 1) for law in self._laws]
        self._uniform = _Uniform(*np.array(spans).T[:, :, None])
        self._coins = [(name, law) for name, law in laws if isinstance(law, _Coin)]

    def draw(self, rng: Rng, count: int) -> ParameterTable:
        shape = count, len(self._laws)
        if self._picks:
            table = np.array([_sample(law, rng) for _ in range(count) for law in self._laws], float)
            drawn = dict(zip(self._names, table.reshape(shape).T, strict=True))
        else:
            drawn = dict(zip(self._names, self._uniform.value(rng.random_sample(shape).T), strict=True))
            drawn |= {name: coin.value(drawn[name]) for name, coin in self._coins}
        return drawn | columns(self._fixed, count)


def columns(parameters: dict[str, Any], count: int = 1) -> ParameterTable:
    """The same parameters for `count` images."""
    return {name: None if value is None else np.full(count, value) for name, value in parameters.items()}
