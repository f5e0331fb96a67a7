"""A keyed permutation of range(n) that needs no table.

Saved states and splits rest on these exact numbers: nothing here may change.
"""

import hashlib
import math

import numpy as np

from keras_bigdata.storage import native

_SLAB = 16384


def derive(*parts: int | str) -> int:
    """A 64-bit key from several values. With a plain sum, seed 1's second pass would be seed 2's first."""
    text = "/".join(part if isinstance(part, str) else str(int(part)) for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "little")


def permutation(n: int, key: int) -> np.ndarray:
    """All of range(n), in the order that `key` gives."""
    return permute(np.arange(n), n, key)


def permute(positions: np.ndarray, n: int, key: int) -> np.ndarray:
    """The values at `positions`, each in range(n), of `permutation(n, key)`.

    A Feistel network shuffles a grid of high x low >= n cells. A value that lands past n goes through again.
    """
    result = np.array(positions, np.int64, order="C")
    values = result.reshape(-1).view(np.uint64)
    if not len(values):
        return result
    if int(values.max()) >= n:
        raise IndexError(f"Positions must lie in range({n}).")
    high = math.isqrt(n - 1) + 1
    low = -(-n // high)
    # A small grid has few values to hash in each round, and needs more rounds to mix as well.
    rounds = 6 if n > 1 << 16 else 16
    digest = hashlib.shake_128(int(key).to_bytes(8, "little")).digest(8 * rounds)
    keys = np.frombuffer(digest, "<u8").astype(np.uint64)
    if native.module is not None:
        native.module.permute(values, n, high, low, keys)
        return result
    for start in range(0, len(values), _SLAB):
        slab = values[start : start + _SLAB]
        slab[:] = _encipher(slab, high, low, keys)
        while len(outside := np.flatnonzero(slab >= np.uint64(n))):
            slab[outside] = _encipher(slab[outside], high, low, keys)
    return result


def _encipher(values: np.ndarray, high: int, low: int, keys: np.ndarray) -> np.ndarray:
    left, right = np.divmod(values, np.uint64(low))
    for left_key, right_key in keys.reshape(-1, 2):
        left = _shifted(left, right, left_key, np.uint64(high))
        right = _shifted(right, left, right_key, np.uint64(low))
    return left * np.uint64(low) + right


def _shifted(half: np.ndarray, other: np.ndarray, key: np.uint64, size: np.uint64) -> np.ndarray:
    bits = np.uint64(32)
    mixed = (other + key) * np.uint64(0xBF58476D1CE4E5B9)
    mixed = (mixed ^ mixed >> bits) * np.uint64(0x94D049BB133111EB)
    total = half + ((mixed >> bits) * size >> bits)
    # Where total < size the difference wraps round to a huge number, so this is total % size.
    return np.minimum(total, total - size)


def shuffled(run: slice, count: int, key: int) -> np.ndarray:
    """One run of the permutation of `count` items that `key` gives."""
    return permute(np.arange(run.start, run.stop, dtype=np.int64), count, key)
