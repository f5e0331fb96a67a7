"""The statistics behind featurewise normalisation and ZCA, gathered a few images at a time."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from keras_bigdata.base.arguments import overridden
from keras_bigdata.data.statistics import Moments
from keras_bigdata.image import cautions, parameters, randomness, stored, transforms
from keras_bigdata.image.randomness import Rng

_SLAB_VALUES = 1 << 21


def fit(generator: Any, x: Any, augment: bool, rounds: int, seed: int | None) -> None:
    x = stored.lazy(x)
    stored.check_rank(x.shape)
    cautions.channels(x.shape, generator.data_format)
    centre, scale = generator.featurewise_center, generator.featurewise_std_normalization
    # Even with nothing to find, unseeded transforms move np.random, and so decide the flows that follow.
    if not (centre or scale or generator.zca_whitening or (augment and seed is None)):
        return
    if not len(x) or (augment and rounds < 1):
        raise ValueError("fit needs at least one image and one round.")
    moments = Moments(axis=(0, generator.row_axis, generator.col_axis))
    scatter = _Scatter(math.prod(x.shape[1:]))
    source = randomness.current() if seed is None else np.random.RandomState(seed)
    for slab in _slabs(generator, x, rounds if augment else 1):
        if augment:
            slab = _augmented(generator, slab, source)
        moments.add(slab)
        if generator.zca_whitening:
            scatter.add(slab.reshape(len(slab), -1))

    result = moments.result()
    shape = [-1 if axis == generator.channel_axis else 1 for axis in (1, 2, 3)]
    mean, std = np.reshape(result.mean, shape), np.reshape(result.std, shape)
    dtype = generator.dtype if np.dtype(generator.dtype).kind == "f" else np.float64
    if centre:
        generator.mean = mean.astype(dtype)
    if scale:
        generator.std = std.astype(dtype)
    if generator.zca_whitening:
        origin = np.broadcast_to(mean if centre else 0.0, x.shape[1:]).ravel()
        unit = np.broadcast_to(std + transforms.EPSILON if scale else 1.0, x.shape[1:]).ravel()
        directions, spreads = scatter.principal_axes(origin, unit)
        gains = math.sqrt(scatter.count) / (spreads + generator.zca_epsilon)
        generator.zca_whitening_matrix = (directions * gains) @ directions.T


def _slabs(generator: Any, x: Any, rounds: int) -> Iterator[np.ndarray]:
    for _ in range(rounds):
        for images in stored.slabs(x, range(len(x)), _SLAB_VALUES):
            slab = images.astype(generator.dtype, copy=False)
            if generator.rescale:
                slab *= generator.rescale
            yield slab


def _augmented(generator: Any, slab: np.ndarray, source: Rng) -> np.ndarray:
    out = np.empty_like(slab)
    methods = ("random_transform", "get_random_transform", "apply_transform")
    if slab.dtype != np.float32 or any(overridden(generator, name) for name in methods):
        with randomness.lent(source):
            for at, image in enumerate(slab):
                out[at] = generator.random_transform(image)
        return out
    cautions.geometry(generator, slab.shape[1:])
    if generator.brightness_range is not None:
        cautions.blackout(generator, slab)
    drawn = parameters.TransformSampler(generator, slab.shape[1:]).draw(source, len(slab))
    for _ in transforms.transform_many(generator, slab, out, drawn):
        pass
    return out


class _Scatter:
    """Rows of `width` values, or, once there are more than `width` of them, only their sums and products."""

    def __init__(self, width: int) -> None:
        self.count = 0
        self._width = width
        self._rows: list[np.ndarray] = []
        self._products: np.ndarray | None = None

    def add(self, rows: np.ndarray) -> None:
        self.count += len(rows)
        self._rows.append(rows)
        if self.count <= self._width:
            return
        if self._products is None:
            # Products about a nearby point lose no digits to a large mean.
            self._pivot = self._rows[0].mean(axis=0, dtype=np.float64)
            self._sums, self._products = np.zeros(self._width), np.zeros((self._width, self._width))
        while self._rows:
            shifted = self._rows.pop() - self._pivot
            self._sums += shifted.sum(axis=0)
            self._products += shifted.T @ shifted

    def principal_axes(self, origin: np.ndarray, unit: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The right singular vectors, as columns, and the singular values of (rows - origin) / unit."""
        if self._products is None:
            _, spreads, directions = np.linalg.svd(
                (np.vstack(self._rows) - origin) / unit, full_matrices=False
            )
            return directions.T, spreads
        offset = self._pivot - origin
        cross = np.outer(self._sums + offset * (self.count / 2), offset)
        squares, directions = np.linalg.eigh((self._products + cross + cross.T) / np.outer(unit, unit))
        return directions, np.sqrt(np.maximum(squares, 0))
