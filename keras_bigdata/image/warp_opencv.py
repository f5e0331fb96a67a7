"""Bilinear warps of float32 images with OpenCV 5, held to SciPy's idea of each fill mode."""

import functools
import math
from typing import Any

import numpy as np

from keras_bigdata.image.geometry import Placement
from keras_bigdata.image.warp_numpy import wrapped

# OpenCV's coordinates are float32. Up to this many pixels their rounding moves a value by under 0.02 in 255,
# so larger images are warped in tiles, each measured from its own corner.
_REACH = 440
_SMALL = 48  # no map that `suits` takes an image of this side much beyond the reach


@functools.cache
def opencv() -> Any:
    """The cv2 module, or None. Before version 5 it rounds positions to 1/32 of a pixel."""
    try:
        import cv2
    except ImportError:
        return None
    return cv2 if int(cv2.__version__.split(".")[0]) >= 5 else None


def _bounds(maps: np.ndarray, height: int, width: int) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest source point, as (column, row), of outputs of this size."""
    travel = maps[..., :2] * (width - 1, height - 1)
    return maps[..., 2] + np.minimum(travel, 0).sum(-1), maps[..., 2] + np.maximum(travel, 0).sum(-1)


def suits(placement: Placement, mode: str) -> bool:
    """Whether OpenCV is there, and precise enough for these maps."""
    side = max(placement.height, placement.width)
    if opencv() is None or side >= 1 << 13 or (mode == "wrap" and side > _REACH):
        return False
    if mode == "wrap":
        return min(placement.height, placement.width) > 1
    # Far outside the image, a mirrored border would be huge and the tiles tiny.
    return bool((np.abs(placement.maps) < (4, 4, 3 * side)).all())


class OpenCVWarp:
    def __init__(self, placement: Placement, mode: str, cval: float) -> None:
        self._cv2 = cv2 = opencv()
        self._flags = cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP
        self._mode, self._cval = mode, cval
        height, width = placement.height, placement.width
        if mode == "wrap":
            self._terms = placement.terms()
            # A position as a 32-bit fraction of the period, from its middle: a sum of two wraps by itself.
            self._periods = np.array([width - 1.0, height - 1.0])[:, None]
            numbering = self._terms[0] / self._periods - 0.5, self._terms[1] / self._periods
            self._phases = [np.rint(part * 2.0**32).astype(np.int64).astype(np.int32) for part in numbering]
            return
        self._maps = placement.flipped_maps()
        self._small = max(height, width) <= _SMALL
        if not self._small:
            self._low, self._high = _bounds(self._maps, height, width)
            reach = np.maximum(self._high, max(height, width)) - np.minimum(self._low, 0)
            self._whole = (reach.max(axis=1) <= _REACH).tolist()
        if mode == "constant":
            self._spans, self._filling = placement.spans(), np.empty(0, np.float32)

    def __call__(self, source: np.ndarray, out: np.ndarray, first: int) -> None:
        if source.shape[3] not in (1, 3, 4):
            # Other channel counts get OpenCV's coarser arithmetic.
            plane = np.empty((*out.shape[:3], 1), np.float32)
            for channel in range(source.shape[3]):
                self(np.ascontiguousarray(source[..., channel, None]), plane, first)
                out[..., channel, None] = plane
        elif self._mode == "wrap":
            self._wrap(source, out, first)
        else:
            self._affine(source, out, first)
            if self._mode == "constant":
                self._fill(out, first)

    def _affine(self, source: np.ndarray, out: np.ndarray, first: int) -> None:
        cv2, flags = self._cv2, self._flags
        height, width = source.shape[1:3]
        reflect = self._mode == "reflect"
        border = cv2.BORDER_REFLECT if reflect and self._small else cv2.BORDER_REPLICATE
        warp, size = cv2.warpAffine, (width, height)
        for at, (image, target, matrix) in enumerate(
            zip(source, out, self._maps[first:], strict=False), first
        ):
            if reflect and not self._small:
                # Mirroring the border once is faster than OpenCV's mirroring at each pixel.
                image, matrix = self._mirror_border(image, at)
            if self._small or self._whole[at]:
                warp(image, matrix, size, target, flags, border)
            else:
                self._tiles(image, matrix, target)

    def _mirror_border(self, image: np.ndarray, at: int) -> tuple[np.ndarray, np.ndarray]:
        left, top = (max(0, 1 - math.floor(low)) for low in self._low[at])
        right, bottom = (max(0, math.ceil(high) + 2) for high in self._high[at] - image.shape[1::-1])
        matrix = self._maps[at].copy()
        matrix[:, 2] += left, top
        return self._cv2.copyMakeBorder(image, top, bottom, left, right, self._cv2.BORDER_REFLECT), matrix

    def _tiles(self, image: np.ndarray, matrix: np.ndarray, target: np.ndarray) -> None:
        side = int(0.8 * _REACH / max(1.0, np.abs(matrix[:, :2]).sum(axis=1).max()))
        last = np.array(image.shape[1::-1]) - 1
        for top in range(0, target.shape[0], side):
            for left in range(0, target.shape[1], side):
                tile = target[top : top + side, left : left + side]
                local = matrix.copy()
                local[:, 2] += matrix[:, :2] @ (left, top)
                low, high = _bounds(local, *tile.shape[:2])
                x0, y0 = np.clip(low - 1, 0, last).astype(int)
                x1, y1 = np.clip(high + 2, 0, last).astype(int) + 1
                local[:, 2] -= x0, y0
                size, border = tile.shape[1::-1], self._cv2.BORDER_REPLICATE
                self._cv2.warpAffine(image[y0:y1, x0:x1], local, size, tile, self._flags, border)

    def _fill(self, out: np.ndarray, first: int) -> None:
        # OpenCV's own constant border would blend the fill into the edge pixels.
        count, height, width, channels = out.shape
        start, stop = (ends[first : first + count].reshape(-1, 1) for ends in self._spans)
        columns = np.arange(width, dtype=np.int16)
        outside = (columns < start) | (columns >= stop)
        rows = out.reshape(count * height, width, channels)
        if self._filling.size < rows.size:
            self._filling = np.full_like(rows, self._cval)
        self._cv2.copyTo(self._filling[: len(rows)], outside.view(np.uint8), rows)

    def _wrap(self, source: np.ndarray, out: np.ndarray, first: int) -> None:
        these = slice(first, first + len(source))
        phases = self._phases[0][these, :, :, None] + self._phases[1][these, :, None, :]
        on_seam = (phases.min(axis=(2, 3)) < 4 - 2**31) | (phases.max(axis=(2, 3)) > 2**31 - 4)
        points = phases.astype(np.float32)
        points *= (self._periods[:, None] / 2**32).astype(np.float32)
        points += (self._periods[:, None] / 2).astype(np.float32)
        # On the seam, only exact arithmetic tells which edge of the image a pixel shows.
        for at, axis in np.argwhere(on_seam):
            by_row, by_column = (term[first + at, axis] for term in self._terms)
            points[at, axis] = wrapped(by_row, by_column, source.shape[2 - axis])
        cv2 = self._cv2
        for image, target, (xs, ys) in zip(source, out, points, strict=True):
            cv2.remap(image, xs, ys, cv2.INTER_LINEAR, target, cv2.BORDER_REPLICATE)
