"""The workers, the cache and the buffers of one flow."""

import functools
import math
import time
from collections.abc import Callable, Hashable, Iterable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np

from keras_bigdata.base.arguments import parse_bytes
from keras_bigdata.base.forks import Lock, after_fork
from keras_bigdata.base.threads import close_with, cores
from keras_bigdata.image import randomness
from keras_bigdata.image.randomness import Rng, State
from keras_bigdata.image.renderer import Renderer
from keras_bigdata.storage.buffers import BufferPool
from keras_bigdata.storage.cache import BlockCache
from keras_bigdata.storage.stats import InputStats
from keras_bigdata.workers.pool import Lookahead, WorkerPool, again_if_killed

_AUTOMATIC_THREADS = 4


class Settings(NamedTuple):
    """What work done ahead of time rests on, apart from the generator."""

    source: Hashable
    shape: tuple[int, ...]
    dtype: Any
    work_dtype: Any
    batch_size: int
    workers: int | None
    use_multiprocessing: bool
    max_queue_size: int | None
    memory: float | str


class Recipe(NamedTuple):
    """How a flow's batches are made just now. It omits the flow, so that no worker keeps that alive."""

    generator: Any
    load: Callable[[Any, BlockCache, InputStats], Any]
    settings: Settings

    @classmethod
    def of(cls, flow: Any, load: Any, shape: Iterable[int], work_dtype: Any, source: Hashable) -> "Recipe":
        pool = flow._workers, flow.use_multiprocessing, flow.max_queue_size, flow.memory
        settings = Settings(source, tuple(shape), flow.dtype, work_dtype, flow.batch_size, *pool)
        return cls(flow.image_data_generator, load, settings)


class Job:
    """A batch to make: its rows, and the seed of its draws or the `state` that drawing the order left."""

    def __init__(self, rows: Any, seed: int, state: State | None = None) -> None:
        self.rows, self._seed, self._state = np.array(rows), seed, state
        self._key = seed, state and state[2], self.rows.tobytes()

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Job) and self._key == other._key

    def seeded(self, source: Rng) -> Rng:
        if self._state is None:
            source.seed(self._seed)
        else:
            source.set_state(self._state)
        return source


class _Made(NamedTuple):
    """Finished images and the random state after them; with no `state`, stored images yet to be rendered."""

    images: Any
    state: State | None
    cost: InputStats


class _NoEvictionCache(BlockCache):
    """Stops taking when full. A pass wants everything once, so evicting would lose what comes next."""

    def put(self, key: Hashable, block: np.ndarray) -> None:
        if self.size + block.nbytes + 1024 <= self.capacity:
            super().put(key, block)


class _Workers:
    """All that makes batches under one generator setting and one `Settings`."""

    def __init__(self, recipe: Recipe, cache: BlockCache) -> None:
        self.settings = settings = recipe.settings
        self.renderer = Renderer(recipe.generator, settings.shape, settings.work_dtype)
        self.cache = cache
        count = settings.workers
        if count is None:
            count = 1 if self.renderer.has_user_code else min(cores(), _AUTOMATIC_THREADS)
        remote = settings.use_multiprocessing and recipe.generator is not None
        self.pool = WorkerPool(count, self.renderer if remote else None)
        self.processes = self.pool.processes()
        self.queues: dict[str, Lookahead[Job, _Made]] = {}

        memory = parse_bytes(settings.memory)
        size = max(1, settings.batch_size * math.prod(settings.shape) * np.dtype(settings.dtype).itemsize)
        wanted = count + 1 if settings.max_queue_size is None else settings.max_queue_size
        self.depth = max(1, min(wanted, memory // 2 // size)) if count else 0
        # Beside the queue, one batch is being handed out and the caller still holds the last.
        self.buffers = BufferPool((self.depth + 2) * size)
        cache.resize(max(memory - self.buffers.capacity, memory // 4))

    def close(self, *, wait: bool = True) -> None:
        self.queues.clear()
        self.pool.close(wait=wait)

    def load(self, recipe: Recipe, rows: Any, cost: InputStats) -> Any:
        images = recipe.load(rows, self.cache, cost)
        self.renderer.review(images)
        return images

    def empty(self, count: int) -> np.ndarray:
        return self.buffers.empty((count, *self.settings.shape), self.settings.dtype)

    def render(self, images: Any, source: Rng, cost: InputStats) -> np.ndarray:
        began, out = time.perf_counter(), self.empty(len(images))
        self.renderer.render(images, out, source)
        cost.transform_s += time.perf_counter() - began
        return out

    def make(self, recipe: Recipe, job: Job) -> _Made:
        """What a background thread does."""
        cost = InputStats()
        images = self.load(recipe, job.rows, cost)
        began, source = time.perf_counter(), job.seeded(randomness.scratch())
        if self.processes is not None and len(images):
            out, state = again_if_killed(functools.partial(self._remotely, images, source.get_state()))
        elif self.renderer.draws is False and self.renderer.attempt(
            images, out := self.empty(len(images)), source
        ):
            state = source.get_state()
        else:
            return _Made(images, None, cost)
        cost.transform_s += time.perf_counter() - began
        return _Made(out, state, cost)

    def _remotely(self, images: Any, start: State, _again: bool) -> tuple[np.ndarray, State]:
        assert self.processes is not None
        shape = (len(images), *self.settings.shape)
        shared = self.processes.empty(shape, np.result_type(*{image.dtype for image in images}))
        np.stack(images, out=shared)
        return self.processes.call(shared, self.processes.empty(shape, self.settings.dtype), start)


class ImagePrefetcher:
    """Makes a flow's images, on the caller's thread or ahead of it."""

    def __init__(self, *, evicting: bool = False) -> None:
        self._cache = BlockCache(0) if evicting else _NoEvictionCache(0)
        self._lock = Lock()
        self._after_fork()
        after_fork(self)

    def _after_fork(self) -> None:
        self._workers: _Workers | None = None

    def _open(self, recipe: Recipe) -> _Workers:
        with self._lock:
            workers = self._workers
            if (
                workers is None
                or workers.settings != recipe.settings
                or not workers.renderer.is_current(recipe.generator)
            ):
                if workers is not None:
                    self._shut(workers)
                    if workers.settings.source != recipe.settings.source:
                        self._cache.clear()
                self._workers = workers = _Workers(recipe, self._cache)
                self._finalizer = close_with(self, workers)
            return workers

    def _shut(self, workers: _Workers, *, wait: bool = True) -> None:
        self._finalizer.detach()
        workers.close(wait=wait)
        self._workers = None

    def here(self, recipe: Recipe, rows: Any, source: Rng) -> np.ndarray:
        workers, cost = self._open(recipe), InputStats()
        return workers.render(workers.load(recipe, rows, cost), source, cost)

    def ahead(
        self, reader: str, recipe: Recipe, job: Job, upcoming: Iterable[Job], stats: InputStats
    ) -> tuple[np.ndarray, State]:
        """The images of `job` and the state of the random state after them. Work starts on the `upcoming` jobs."""
        began = time.perf_counter()
        with self._lock:
            workers = self._open(recipe)
            untried = workers.renderer.draws is None and workers.processes is None
            jobs = [job, *islice(upcoming, 0 if untried else workers.depth)]
            queue = workers.queues.setdefault(reader, Lookahead())
            try:
                images, state, cost = queue.get(
                    jobs, functools.partial(workers.pool.submit, workers.make, recipe)
                )
            except KeyboardInterrupt:
                # A worker may be stuck in the user's function, so the next batch gets new ones.
                self._shut(workers, wait=False)
                raise
        if state is None:
            source = job.seeded(np.random.RandomState())
            images, state = workers.render(images, source, cost), source.get_state()
        cost.samples, cost.wait_s = len(images), time.perf_counter() - began
        stats.add(cost)
        return images, state

    def stop_prefetch(self, reader: str) -> None:
        with self._lock:
            if self._workers is not None and reader in self._workers.queues:
                self._workers.queues.pop(reader).clear()

    def close(self) -> None:
        with self._lock:
            if self._workers is not None:
                self._shut(self._workers)
            self._cache.clear()
