"""Choosing the order for a view, from its layout and options alone."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from keras_bigdata.arrays.disk_array import DiskArray
from keras_bigdata.loading.options import Options
from keras_bigdata.data.columns import Store
from keras_bigdata.order.balance import Balance
from keras_bigdata.order.window_shuffle import FEWEST_WHEN_GROWN, block_edges, target_rows
from keras_bigdata.order.plans import BalancedShuffle, FullShuffle, Order, WindowShuffle
from keras_bigdata.order.schedule import Schedule
from keras_bigdata.base.rows import Rows
from keras_bigdata.base.arguments import format_bytes

_FEWEST_TO_MIX = 8
_FAR_APART = 8


class Shuffle(NamedTuple):
    """What `shuffle=` and `memory=` came to. A state records this, and a loaded one wins."""

    kind: str  # "none", "global", "window", "files" or "balanced"
    window: int = 0  # bytes


def choose_shuffle(store: Store, options: Options, balance: Balance | None) -> Shuffle:
    window = max(options.memory // 4, 1)
    if balance is not None:
        return Shuffle("balanced")
    if options.shuffle is False:
        return Shuffle("none")
    if options.mix_files is not None:
        return Shuffle("files")
    if options.shuffle == "window" or (options.shuffle is True and _costly(store, window)):
        return Shuffle("window", window)
    return Shuffle("global")


def make_order(
    store: Store, rows: Rows, balance: Balance | None, options: Options, shuffle: Shuffle
) -> Order:
    count = len(rows if balance is None else balance)
    schedule = Schedule(count, options.batch_size, options.drop_remainder, options.rank, options.world_size)
    if not count:
        raise ValueError(f"There are no rows to serve from {store.lead._where()}. Give at least one sample.")
    if not schedule.batches_from(0):
        raise ValueError(
            f"drop_remainder=True leaves no batch: {store.lead._where()} gives {count:,} rows, and a step "
            f"takes {schedule.step:,}. Lower batch_size, or keep the remainder."
        )
    if balance is not None:
        return BalancedShuffle(balance, schedule, options.seed)
    if shuffle.kind == "none":
        return Order(rows, schedule)
    if shuffle.kind == "global":
        return FullShuffle(rows, schedule, options.seed)
    if options.mix_files is not None:
        edges = max((array._file_starts for array in store.arrays.values()), key=len)
        return WindowShuffle(rows, schedule, options.seed, edges, options.mix_files, exact=True)
    edges = window_edges(store, shuffle.window)
    largest = int(np.diff(edges).max()) * max(store.cached_row_bytes, 1)
    width = len(edges) if store.rows * store.cached_row_bytes <= shuffle.window else shuffle.window // largest
    return WindowShuffle(rows, schedule, options.seed, edges, max(width, 1))


def _costly(store: Store, window: int) -> list[DiskArray]:
    """The arrays in blocks, heaviest first. A light one beside a heavier is simply held in memory."""
    arrays = sorted(store.arrays.values(), key=lambda array: -array._cached_row_bytes)
    heavy = [a for a in arrays if a is arrays[0] or store.rows * a._cached_row_bytes > window // 4]
    # A deflated row that is a block by itself is cheap only while each has a checkpoint.
    thinned = store.checkpoint_step > 1
    return [a for a in heavy if a._block_bytes or (thinned and store.grains(a, window).max() > 1)]


def window_edges(store: Store, window: int) -> np.ndarray:
    """Blocks that, where the chunks allow, cut through no chunk of any costly array."""
    lead, *others = _costly(store, window) or [store.lead]
    sizes = store.grains(lead, window)
    fewest = _FEWEST_TO_MIX if store.checkpoint_step == 1 else FEWEST_WHEN_GROWN
    for other in others:
        if np.array_equal(other._starts, lead._starts):
            grains = store.grains(other, window)
            longer, common = np.maximum(sizes, grains), np.lcm(sizes, grains)
            joint = np.where(common <= 8 * longer, common, longer)
            roomy = joint * store.cached_row_bytes * fewest <= window
            sizes = np.where(roomy, joint, sizes)
    return block_edges(lead._starts, sizes, target_rows(store.rows, store.cached_row_bytes, window))


def _checkpoint_rows(store: Store) -> int:
    """The rows from one kept checkpoint of the heaviest array to the next; 0 if it has none."""
    pieces = max(store.arrays.values(), key=lambda array: array._cached_row_bytes)._pieces
    return max(
        (min(p.block_rows * store.checkpoint_step, len(p)) for p in pieces if p.checkpointed), default=0
    )


def warn_of_weakness(store: Store, order: Order, shuffle: Shuffle) -> None:
    """Say so if `memory` makes this order mix badly or read slowly."""
    where, memory = store.lead._where(), format_bytes(store.memory)
    if shuffle.kind == "balanced" and store.block_rows and store.rows * store.cached_row_bytes > store.memory:
        problem = (
            f"balanced() draws rows from all over {where}, and each one costs a block of "
            f"{store.block_rows:,} rows. Raise memory to hold the data, use class_weights() instead, or "
            "rewrite the data with `keras-bigdata repack`."
        )
    elif not isinstance(order, WindowShuffle):
        return
    elif shuffle.kind == "window" and order.width < min(_FEWEST_TO_MIX, order.blocks):
        needed = 4 * order.largest * store.cached_row_bytes * min(2 * _FEWEST_TO_MIX, order.blocks)
        problem = (
            f"A window of {format_bytes(shuffle.window)} (a quarter of memory) holds only {order.width} of the "
            f"{order.blocks:,} blocks of {where}, so batches will be poorly mixed. Raise memory to "
            f'"{math.ceil(needed / 1e6)}MB", pass shuffle="global" (slower), or rewrite the data with '
            "`keras-bigdata repack`."
        )
    elif shuffle.kind == "window" and (apart := _checkpoint_rows(store)) >= _FAR_APART * order.largest:
        needed = 4 * apart * store.cached_row_bytes * FEWEST_WHEN_GROWN
        problem = (
            f"The deflated data of {where} is too large for memory={memory}: each block that the shuffle "
            f"reads costs about {apart // order.largest // 2} times its size to inflate. Raise memory to "
            f'"{math.ceil(needed / 1e6)}MB", or rewrite the data with `keras-bigdata repack`.'
        )
    elif store.block_rows and (size := order.most_rows * store.cached_row_bytes) > store.memory * 3 // 4:
        if order.width == 1 and order.largest <= store.block_rows:
            return
        problem = (
            f"The shuffle mixes up to {format_bytes(size)} of {where} at a time, more than memory={memory} "
            "holds, so blocks will be decoded again and again. Raise memory, or lower mix_files."
        )
    else:
        return
    warnings.warn(problem, stacklevel=4)
