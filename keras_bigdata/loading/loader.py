"""Batches from arrays on disk, for any framework."""

import operator
from collections.abc import Callable, Iterator
from dataclasses import replace
from importlib import import_module
from typing import Any, Self

import numpy as np

from keras_bigdata.arrays.disk_array import row_numbers
from keras_bigdata.loading.cursor import followed
from keras_bigdata.data.labels import Labels
from keras_bigdata.loading.iteration import Loop
from keras_bigdata.loading.options import PUBLIC, Options, whole
from keras_bigdata.loading.position import Position, files_read, position
from keras_bigdata.loading.pipeline import Run, RunCourse
from keras_bigdata.data.columns import Store, open_store
from keras_bigdata.loading.views import MEASURING, Views
from keras_bigdata.order.balance import Balance
from keras_bigdata.base.rows import Rows, at, smallest_type


def _setting(name: str, doc: str) -> Any:
    def change(loader: "Loader", value: Any) -> None:
        options = replace(loader._options, **{name: value})
        if getattr(options, name) != getattr(loader._options, name):
            loader._run.change(options)
            loader._measuring = None

    return property(lambda loader: getattr(loader._options, name), change, doc=doc)


class Loader(Views):
    """Shuffled batches of `(x, y)`, `(x, y, sample_weight)` or `(x,)`, read ahead in flat memory.

    x, y and sample_weight are each a `DiskArray`, anything that `open_array` takes, an array-like, or a
    tuple or dict of those.

    >>> loader = kbd.Loader("x_train/", "y_train/", batch_size=64)
    >>> for epoch in range(10):
    ...     for x, y in loader:
    ...         train_step(x, y)

    Args:
        batch_size: Samples in a batch; for a shard, on each rank.
        shuffle: True picks "global" where a row can be read cheaply, and "window" where it costs a
            compressed block. False is file order.
        seed: Decides the order, and the `rng` of `augment`.
        drop_remainder: Leave out the short batch at the end of each pass.
        steps_per_epoch: Make an epoch this many batches of the endless run of passes.
        mix_files: Shuffle this many files at a time.
        augment: `augment(*batch, rng=rng)` returns the batch; for training only.
        transform: `transform(*batch)` returns the batch; runs after `augment`, and always.
        class_names: "infer" or a list; labels become places in it.
        pad_to: "longest" or a length, for samples whose first axis varies.
        pad_value: What padding is filled with.
        memory: The bound on caches, windows and queued batches together: bytes, or such as "512MB".
        workers: How many calls of `augment` and `transform` run at once. None is one at a time, in
            order, in the background; 0 does everything on the calling thread.
        use_multiprocessing: Make those calls in processes, for functions that hold the GIL.
        max_queue_size: The most batches to make ahead. None leaves it to `memory`.
    """

    def __init__(
        self,
        x: Any,
        y: Any = None,
        sample_weight: Any = None,
        *,
        batch_size: int = 32,
        shuffle: bool | str = True,
        seed: int = 0,
        drop_remainder: bool = False,
        steps_per_epoch: int | None = None,
        mix_files: int | None = None,
        augment: Callable[..., Any] | None = None,
        transform: Callable[..., Any] | None = None,
        class_names: Any = None,
        pad_to: int | str | None = None,
        pad_value: Any = 0,
        memory: int | str = "1GB",
        workers: int | None = None,
        use_multiprocessing: bool = False,
        max_queue_size: int | None = None,
    ) -> None:
        given = locals()
        options = Options(**{name: given[name] for name in PUBLIC})
        store = open_store(x, y, sample_weight, options.memory, pad_to is not None)
        self._start(store, range(store.rows), None, _labels(store, options), options)

    def _start(
        self, store: Store, rows: Rows, balance: Balance | None, labels: Labels | None, options: Options
    ) -> None:
        self._data, self._rows, self._balance, self._labels = store, rows, balance, labels
        self._run = Run(store, rows, balance, labels, options)
        self._measuring: Run | None = None

    workers = _setting("workers", "How many calls of the user's functions run at once.")
    use_multiprocessing = _setting("use_multiprocessing", "Whether workers are processes.")
    max_queue_size = _setting("max_queue_size", "The most batches to make ahead.")

    @property
    def _options(self) -> Options:
        return self._run.options

    @property
    def _workers(self) -> int | None:
        return self._options.workers

    @property
    def _varying_lengths(self) -> bool:
        ragged = any(array.dtype == object for array in self._data.arrays.values())
        return ragged and self._options.pad_to in (None, "longest")

    def _course(self, *, measuring: bool = False, steps: int | None = None) -> RunCourse:
        if not measuring:
            return RunCourse(self._run, steps or self._options.steps_per_epoch)
        # Kept, so that worker processes for validation start once too.
        if self._measuring is None:
            options = replace(self._options, **MEASURING)
            self._measuring = Run(self._data, self._rows, None, self._labels, options)
        course = RunCourse(self._measuring, None)
        course.set_epoch(0)
        return course

    def _current(self) -> Any:
        """The course that `fit` is following on this thread, or else the loader's own."""
        course = followed(self)
        return self._course() if course is None else course

    def __len__(self) -> int:
        return len(self._current())

    def __getitem__(self, index: int) -> Any:
        """Batch `index` of the current epoch. The position stays where it is."""
        return self._current().batch(operator.index(index), ahead=followed(self) is not None)

    def __iter__(self) -> Iterator[Any]:
        own = type(self).__getitem__ is Loader.__getitem__ and type(self).__len__ is Loader.__len__
        return Loop(self, self._course(), subclassed=not own)

    def indices(self, index: int) -> np.ndarray:
        """The rows of batch `index` of the current epoch.

        >>> x[loader.indices(0)]
        """
        return self._current().indices(operator.index(index))

    def on_epoch_end(self) -> None:
        """Move to the next epoch, and so to a new order. `fit` and `for` loops need no such call."""
        course = followed(self)
        if course is None:
            self._run.progress = self._run.progress.next_epoch()
        else:
            course.next_epoch()

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of an epoch, counted from 0.

        >>> loader.set_epoch(7)
        """
        self._course().set_epoch(whole("epoch", epoch, 0))

    @property
    def position(self) -> Position:
        """`epoch`, `batch`, `samples`, and the `file` and `row` of the next sample."""
        return position(self._run.progress, self._run.order, self._data.lead)

    def files_read(self) -> dict[str, tuple[int, int]]:
        """For each file of x: the rows served from it in this pass, and the rows that this view has in it.

        >>> finished = [path for path, (served, rows) in loader.files_read().items() if served == rows]
        """
        return files_read(self._run.progress, self._run.order, self._data.lead, self._rows)

    def state_dict(self) -> dict[str, Any]:
        """The position as a small JSON-safe dict.

        >>> Path("state.json").write_text(json.dumps(loader.state_dict()))
        """
        return RunCourse(self._run, self._run.progress.steps).state()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Seek to a saved position; the next loop or `fit` goes on from there.

        >>> loader.load_state_dict(json.loads(Path("state.json").read_text()))
        """
        self._run.load(state)

    def _view(self, *, rows: Rows | None = None, balance: Balance | None = None, **changes: Any) -> Self:
        options = replace(self._options, **changes)
        store = self._data.like(options.memory, options.pad_to is not None)
        labels = _labels(store, options) if "class_names" in changes else self._labels
        if balance is None and rows is None and changes.get("shuffle") is not False:
            balance = self._balance
        view = object.__new__(type(self))
        vars(view).update(vars(self))
        view._start(store, self._rows if rows is None else rows, balance, labels, options)
        return view

    def with_options(self, **options: Any) -> Self:
        """A view of the same rows with other options, at its own epoch 0.

        >>> in_order = loader.with_options(shuffle=False, batch_size=256)
        """
        if unknown := sorted(options.keys() - set(PUBLIC)):
            raise TypeError(f"{', '.join(unknown)} is not an option. The options are {', '.join(PUBLIC)}.")
        return self._view(**options)

    def subset(self, rows: Any) -> Self:
        """A view of some of this loader's rows: numbers, a slice or a mask. Unshuffled, it keeps their order.

        >>> first_hundred = loader.subset(range(100))
        """
        if self._balance is not None:
            raise ValueError("A balanced loader has no fixed rows to choose from. Take the subset first.")
        own = self._rows
        if isinstance(rows, range) and rows.step > 0 and 0 <= rows.start <= rows.stop <= len(own):
            rows = slice(rows.start, rows.stop, rows.step)
        if isinstance(rows, slice):
            return self._view(rows=own[rows])
        places = row_numbers(sorted(rows) if isinstance(rows, set | frozenset) else rows, len(own))
        if places.ndim != 1:
            raise IndexError(f"subset takes a flat list of rows, not one of shape {places.shape}.")
        return self._view(rows=at(own, places).astype(smallest_type(self._data.rows)))

    def shard(self, rank: int | None = None, world_size: int | None = None) -> Self:
        """One rank's share of every pass. With no arguments, they come from the running engine.

        >>> model.fit(train.shard(), epochs=10)
        """
        if rank is None and world_size is None:
            rank, world_size = _bridge("engines").rank_and_world_size()
        elif rank is None or world_size is None:
            raise ValueError(
                "Give both rank and world_size, or neither to take them from the running engine."
            )
        own = self._options.rank, self._options.world_size
        if own not in ((0, 1), (rank, world_size)):
            raise ValueError(f"This loader is already rank {own[0]} of {own[1]}. Shard the original instead.")
        return self._view(rank=rank, world_size=world_size)

    def _become_shard(self, rank: int, world_size: int) -> None:
        self._run.shard(rank, world_size)
        self._measuring = None

    def to_torch(self, *, pin_memory: bool = False) -> Any:
        """These batches as tensors, for a PyTorch loop.

        >>> for x, y in loader.to_torch():
        ...     loss = criterion(network(x), y)
        """
        return _bridge("torch_loader").TorchLoader(self, pin_memory=pin_memory)

    def to_tf(self) -> Any:
        """These batches as a `tf.data.Dataset`, in a new order on each iteration.

        >>> model.fit(loader.to_tf(), epochs=10)
        """
        return _bridge("tf_dataset").dataset(self)

    def close(self) -> None:
        """End the workers, close the files and free the caches. Using the loader again reopens them."""
        for run in filter(None, (self._run, self._measuring)):
            run.close()
        self._data.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __copy__(self) -> Self:
        view = self._view()
        view._run.change(self._options, self._run.shuffle, self._run.order)
        view._run.progress = replace(self._run.progress)
        return view

    def __repr__(self) -> str:
        options, store, kind = self._options, self._data, self._run.shuffle.kind
        arrays = ", ".join(f"{name} {array.shape[1:]} {array.dtype}" for name, array in store.arrays.items())
        order = {"none": "file order", "files": f"{options.mix_files} files mixed"}.get(
            kind, f"{kind} shuffle"
        )
        rank = f", rank {options.rank} of {options.world_size}" if options.world_size > 1 else ""
        return (
            f"<{type(self).__name__}: {len(self._rows):,} samples of {arrays} in {store.lead._where()}; "
            f"{len(self._course()):,} batches of {options.batch_size}, {order}{rank}; epoch {self._run.progress.epoch}>"
        )


def _labels(store: Store, options: Options) -> Labels | None:
    return None if options.class_names is None else Labels(store.y, options.class_names)


def _bridge(name: str) -> Any:
    """The bridges stand above this layer, and import their framework."""
    return import_module(f"keras_bigdata.bridges.{name}")
