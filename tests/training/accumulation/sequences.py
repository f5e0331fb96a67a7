"""Sequences of uneven lengths, and batches of them that are padded to their longest."""

import keras
import numpy as np

from tests.training.accumulation.helpers import dense, with_fixed_weights

TOKENS = 7
# In micro-batches of 2 and groups of 3: lengths that rise and fall, then a short group with a short batch.
LENGTHS = (2, 1, 5, 3, 2, 2, 5, 5, 1, 2, 2, 1, 1, 2, 5)


def tokens(lengths=LENGTHS, width=5):
    """x, y and a weight for each step. All three are 0 after a sequence's end."""
    rng = np.random.RandomState(0)
    real = np.arange(width) < np.array(lengths)[:, None]
    x, y = (rng.randint(1, TOKENS, real.shape) * real for _ in range(2))
    return x.astype("int32"), y.astype("int32"), (rng.uniform(0.2, 2, real.shape) * real).astype("float32")


def tagger(first=None, model_class=keras.Model, outputs=1, **options):
    inputs = keras.Input((None,), dtype="int32")
    hidden = (first or keras.layers.Embedding(TOKENS, 3))(inputs)
    heads = [dense(TOKENS, kernel_regularizer=keras.regularizers.L2(0.05), **options) for _ in range(outputs)]
    results = [head(hidden) for head in heads]
    return with_fixed_weights(model_class(inputs, results if outputs > 1 else results[0]))


def masking():
    return keras.layers.Embedding(TOKENS, 3, mask_zero=True)


def crossentropy(**options):
    return keras.losses.SparseCategoricalCrossentropy(from_logits=True, **options)


class Trimmed(keras.utils.PyDataset):
    """Batches that are cut to their longest sequence."""

    def __init__(self, arrays, size):
        super().__init__()
        self.arrays, self.size = arrays, size

    def __len__(self):
        return -(-len(self.arrays[0]) // self.size)

    def __getitem__(self, index):
        rows = slice(index * self.size, (index + 1) * self.size)
        longest = np.count_nonzero(self.arrays[0][rows], axis=1).max(initial=1)
        return tuple(array[rows, :longest] for array in self.arrays)
