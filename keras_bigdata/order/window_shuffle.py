"""Cutting files into the blocks that a window shuffle moves whole. Saved states rest on these rules."""

import numpy as np

from keras_bigdata.base.rows import Rows

_BLOCKS_A_WINDOW = 256
_FEWEST_A_WINDOW = 32
_MOST_BLOCKS = 1 << 17
# Fewer than formats/decoded.py keeps, which leaves some for a validation set.
_CHECKPOINTS = 1024
#: Blocks grow by doubling, so this stands for "about 32".
FEWEST_WHEN_GROWN = 28


def target_rows(rows: int, row_bytes: int, window: int) -> int:
    """The rows of a block: small enough to mix well, large enough to keep the table of blocks short."""
    fitting = window // max(row_bytes, 1)
    for_mixing = min(fitting, rows) // _BLOCKS_A_WINDOW
    return max(for_mixing, min(rows // _MOST_BLOCKS, fitting // _FEWEST_A_WINDOW), 1)


def checkpoint_step(grains: np.ndarray) -> int:
    """Every how many grains a checkpoint can be kept, in streams of so many `grains` each: a power of two."""
    step = 1
    while ((grains - 1) // step).sum() > _CHECKPOINTS:
        step *= 2
    return step


def grown(grain: int, step: int, row_bytes: int, window: int) -> int:
    """`grain` rows, doubled toward `step` times as many for as long as a window holds enough such blocks."""
    while step > 1 and grain * step * row_bytes * FEWEST_WHEN_GROWN > window:
        step //= 2
    return grain * step


def block_edges(starts: np.ndarray, grains: np.ndarray, target: int) -> np.ndarray:
    """The first row of each block, then the number of rows.

    File i runs from `starts[i]` to `starts[i + 1]` and decodes `grains[i]` rows at a time. Its blocks are
    whole grains, about `target` rows long.
    """
    sizes = np.maximum(target // grains, 1) * grains
    counts = -(-np.diff(starts) // sizes)
    edges = np.arange(counts.sum() + 1, dtype=np.int64)
    edges[:-1] -= np.repeat(np.cumsum(counts) - counts, counts)
    edges[:-1] *= np.repeat(sizes, counts)
    edges[:-1] += np.repeat(starts[:-1], counts)
    edges[-1] = starts[-1]
    return edges


def rows_before(rows: Rows, edges: np.ndarray) -> np.ndarray:
    """For each edge, how many of the ascending `rows` lie before it."""
    if isinstance(rows, range):
        return np.clip(-((rows.start - edges) // rows.step), 0, len(rows))
    # Edges of a wider type would have numpy copy the whole table to match.
    inside = edges <= rows[-1]
    return np.where(inside, np.searchsorted(rows, np.where(inside, edges, 0).astype(rows.dtype)), len(rows))
