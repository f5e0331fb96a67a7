"""Each contender is a function of a case that returns an endless iterator of materialised batches."""

import functools
import itertools
import mmap
import os
import threading
import time
import zlib

import deflate
import h5py
import numpy as np

import keras_bigdata as kbd


def light(x, y):
    """The transform of the process-worker case: cheap, so that the transport is what is measured."""
    x[:, 0, 0, 0] += 1
    return x, y


def to_floats(x, y):
    """The commonest transform. Its result is new memory, which numpy aligns for neither JAX nor TensorFlow."""
    return np.multiply(x, 1 / 255, dtype="float32"), y


def ours(case, kind=None, **options):
    data = case.data
    described = {"dtype": data.dtype, "shape": (-1, *data.shape)} if data.kind == "raw" else {}
    x = kbd.open_array(data.paths, **described)
    return (kind or kbd.Loader)(
        x, data.labels, batch_size=data.batch_size, memory=case.memory, **case.options, **options
    )


class Rows:
    """What a careful user writes, and what every peer calls: one shuffled batch in one call."""

    def __init__(self, case):
        self.data, self.labels, self.transform = case.data, case.data.labels, case.options.get("transform")
        self.paths, self.process = case.data.paths, None
        self.kept = max(case.memory // (self.data.rows_per_file * self.data.row_bytes), 1)

    def open(self, number):
        data, path = self.data, self.paths[number]
        if data.kind == "raw":
            return np.asarray(np.memmap(path, data.dtype, "r").reshape(-1, *data.shape))
        if data.kind == "npy":
            return np.asarray(np.load(path, mmap_mode="r"))
        if data.kind == "hdf5":
            return h5py.File(path, "r", rdcc_nbytes=32 << 20)["x"]
        return np.load(path, allow_pickle=True).item()["x"] if data.kind == "dict" else np.load(path)["x"]

    def prepare(self):
        if self.process != os.getpid():
            # These formats can only be loaded whole, so they get the same memory as we do.
            self.whole = self.data.kind in ("stored", "deflated", "dict")
            cached = functools.lru_cache(self.kept)(self.open)
            self.file = cached if self.whole else [self.open(n) for n in range(self.data.files)].__getitem__
            self.process = os.getpid()
        return self

    def __call__(self, rows):
        data, file = self.data, self.prepare().file
        rows = np.sort(rows)
        numbers, within = np.divmod(rows, data.rows_per_file)
        x = np.empty((len(rows), *data.shape), data.dtype)
        for slot, (number, row) in enumerate(zip(numbers.tolist(), within.tolist(), strict=True)):
            x[slot] = file(number)[row]
        return (self.transform or (lambda *batch: batch))(x, self.labels[rows])


def shuffled_batches(data):
    return (
        np.random.default_rng(0)
        .permutation(data.rows // data.batch_size * data.batch_size)
        .reshape(-1, data.batch_size)
    )


def hand_sequence(case, **options):
    import keras

    rows, batches = Rows(case).prepare(), shuffled_batches(case.data)

    class Hand(keras.utils.Sequence):
        def __len__(self):
            return len(batches)

        def __getitem__(self, index):
            return rows(batches[index])

    return Hand(**options)


def hand(case):
    sequence = hand_sequence(case)
    return (sequence[index] for index in itertools.cycle(range(len(sequence))))


def keras_workers(case):
    from keras.src.trainers.data_adapters.py_dataset_adapter import PyDatasetAdapter

    processes = case.options.get("use_multiprocessing", False)
    adapter = PyDatasetAdapter(hand_sequence(case, workers=2, use_multiprocessing=processes))

    def epochs():
        while True:
            adapter.on_epoch_begin()
            yield from adapter.get_numpy_iterator()
            adapter.on_epoch_end()

    return epochs()


def torch_dataloader(case):
    import torch

    rows, batches = Rows(case).prepare(), shuffled_batches(case.data)

    class Batches(torch.utils.data.Dataset):
        def __len__(self):
            return len(batches)

        def __getitem__(self, index):
            return rows(batches[index])

    return torch.utils.data.DataLoader(Batches(), batch_size=None, num_workers=2, persistent_workers=True)


def tf_dataset(case):
    import tensorflow as tf

    rows, data = Rows(case).prepare(), case.data

    def read(batch):
        x, y = tf.numpy_function(rows, [batch], [case.dtype, "int32"])
        return tf.ensure_shape(x, (data.batch_size, *data.shape)), tf.ensure_shape(y, (data.batch_size,))

    batches = tf.data.Dataset.from_tensor_slices(shuffled_batches(data))
    return batches.map(read, num_parallel_calls=2).prefetch(2)


def grain_dataset(case):
    import grain

    batches = grain.MapDataset.source(shuffled_batches(case.data)).map(Rows(case).prepare())
    return batches.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=4))


def unshuffled_slabs(case):
    """h5py at its best, in file order."""
    data, rows = case.data, Rows(case).prepare()
    step = max(rows.file(0).chunks[0], data.batch_size)
    places = [(n, start) for n in range(data.files) for start in range(0, data.rows_per_file, step)]
    return ((rows.file(n)[start : start + step],) for n, start in itertools.cycle(places))


def endless(make):
    def contender(case):
        return itertools.chain.from_iterable(itertools.repeat(make(case)))

    return contender


CONTENDERS = {
    "ours": endless(ours),
    "hand Sequence": hand,
    "Keras workers": keras_workers,
    "torch DataLoader": endless(torch_dataloader),
    "tf.data": endless(tf_dataset),
    "Grain": endless(grain_dataset),
    "h5py unshuffled": unshuffled_slabs,
}


def limit(case, seconds):
    """Samples a second of the bare operation on all cores: inflate, a sequential cold read, or a copy."""
    data, cores = case.data, len(os.sched_getaffinity(0))
    compressed = data.kind == "deflated" or data.chunks is not None
    work = _inflating(data) if compressed else _reading(data, cores) if case.cold else _copying(data)
    done, began = [0] * cores, time.perf_counter()

    def run(core):
        for size in work(core):
            done[core] += size
            if time.perf_counter() - began > seconds:
                return

    threads = [threading.Thread(target=run, args=(core,)) for core in range(cores)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    return sum(done) / data.row_bytes / (time.perf_counter() - began)


def _inflating(data):
    if data.kind == "hdf5":
        with h5py.File(data.paths[0]) as file:
            x = file["x"].id
            packed = [x.read_direct_chunk(x.get_chunk_info(n).chunk_offset)[1] for n in range(64)]
    else:
        packed = [zlib.compress(np.load(data.paths[0])["x"][:8])]
    size = len(zlib.decompress(packed[0]))
    return lambda core: (len(deflate.zlib_decompress(chunk, size)) for chunk in itertools.cycle(packed))


def _reading(data, cores):
    step, size = 8 << 20, os.path.getsize(data.paths[0])
    pieces = [(path, start) for path in data.paths for start in range(0, size, step)]

    def work(core):
        buffer = mmap.mmap(-1, step, flags=mmap.MAP_PRIVATE)
        buffer.madvise(mmap.MADV_HUGEPAGE)
        for path, start in pieces[core::cores]:
            descriptor = os.open(path, os.O_RDONLY | (os.O_DIRECT if data.kind == "raw" else 0))
            yield os.preadv(descriptor, [buffer], start)
            os.close(descriptor)

    return work


def _copying(data):
    source = np.ones((min(data.rows, (1 << 30) // data.row_bytes), data.row_bytes), np.uint8)
    count = max((4 << 20) // data.row_bytes, 1)
    batches = np.random.default_rng(0).integers(0, len(source), (1000, count))

    def work(core):
        out = np.ones((count, data.row_bytes), np.uint8)
        for rows in itertools.cycle(batches[core::2]):
            yield np.take(source, rows, axis=0, out=out, mode="clip").nbytes

    return work
