"""Nearest and bilinear warps in numpy alone, with float64 coordinates."""

import numpy as np

from keras_bigdata.image.geometry import Placement

_BAND_PIXELS = 1 << 14  # keeps a band's temporaries in the CPU's cache


def _fold(points: np.ndarray, size: int, mode: str) -> None:
    """Move the points along one axis into 0..size-1, as the fill mode says."""
    last = size - 1.0
    if mode == "reflect":
        numbering = np.rint((points + 0.5) / (2 * size))
        points -= numbering * (2 * size)
        np.maximum(points, -1 - points, out=points)
    elif mode == "wrap" and size > 1:
        # SciPy's period is size - 1, and a point that lands on the seam keeps the side it came from.
        numbering = np.trunc(points / last)
        numbering -= (points < 0) | (points == last)
        points -= numbering * last
    points.clip(0.0, last, out=points)


def wrapped(by_row: np.ndarray, by_column: np.ndarray, size: int) -> np.ndarray:
    """One coordinate of every pixel under fill_mode="wrap"."""
    points = by_row[..., :, None] + by_column[..., None, :]
    _fold(points, size, "wrap")
    return points


class NumpyWarp:
    def __init__(self, placement: Placement, mode: str, cval: float, order: int) -> None:
        self._by_row, self._by_column = placement.terms()
        self._mode, self._cval, self._order = mode, cval, order

    def __call__(self, source: np.ndarray, out: np.ndarray, first: int) -> None:
        count, height, width, channels = source.shape
        pixels = count * height * width
        # The tail lets the last pixel have neighbours, whose weight is zero.
        planes = np.empty((channels, pixels + width + 1), source.dtype)
        planes[:, :pixels] = source.reshape(pixels, channels).T
        planes[:, pixels:] = 0
        rows, images = max(1, _BAND_PIXELS // width), max(1, _BAND_PIXELS // (height * width))
        for at in range(0, count, images):
            these = slice(first + at, first + min(at + images, count))
            for top in range(0, height, rows):
                by_row = self._by_row[these, :, top : top + rows, None]
                by_column = self._by_column[these, :, None, :]
                xs, ys = by_row[:, 0] + by_column[:, 0], by_row[:, 1] + by_column[:, 1]
                self._band(planes, xs, ys, at, height, out[at : at + images, top : top + rows])

    def _band(
        self, planes: np.ndarray, xs: np.ndarray, ys: np.ndarray, at: int, height: int, out: np.ndarray
    ) -> None:
        width = out.shape[2]
        outside = None
        if self._mode == "constant":
            outside = (xs < 0) | (xs > width - 1) | (ys < 0) | (ys > height - 1)
        _fold(xs, width, self._mode)
        _fold(ys, height, self._mode)
        if self._order == 0:
            xs += 0.5
            ys += 0.5
        left, top = np.floor(xs), np.floor(ys)
        if self._order:
            xs -= left
            ys -= top
            across, down = xs.astype(planes.dtype, copy=False), ys.astype(planes.dtype, copy=False)
        top *= width
        top += left
        index = top.astype(np.intp)
        if at or len(out) > 1:
            index += (np.arange(at, at + len(out)) * (height * width))[:, None, None]
        for channel, plane in enumerate(planes):
            values = plane.take(index, mode="wrap")
            if self._order:
                _blend(values, plane[1:].take(index, mode="wrap"), across)
                below = plane[width:].take(index, mode="wrap")
                _blend(below, plane[width + 1 :].take(index, mode="wrap"), across)
                _blend(values, below, down)
            if outside is not None:
                values[outside] = self._cval
            out[..., channel] = values


def _blend(values: np.ndarray, others: np.ndarray, share: np.ndarray) -> None:
    others -= values
    others *= share
    values += others
