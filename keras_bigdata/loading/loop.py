"""A `for` loop over one epoch."""

from typing import Any, Self

from keras_bigdata.loading.course import following
from keras_bigdata.loading.run import RunCourse
from keras_bigdata.storage.errors import DataError


class Loop:
    """Not a generator, so that after an error `next` can try the same batch again."""

    def __init__(self, source: Any, course: RunCourse, *, subclassed: bool) -> None:
        self._source, self._course, self._subclassed = source, course, subclassed
        self._index = self._count = 0
        self._peeked: list[Any] = []
        course.begin()
        self._progress = course.run.progress
        with following(source, course):
            self._index, self._count = course.first, len(source)
        # A subclass may give its epochs another length than ours.
        self._own_count = len(course)

    def __iter__(self) -> Self:
        return self

    def __length_hint__(self) -> int:
        return self._count - self._index

    def _fetch(self, index: int) -> Any:
        if not self._subclassed:
            return self._course.run.batch(self._progress.point(index), self._count - index)
        with following(self._source, self._course):
            return self._source[index]

    def peek(self) -> Any:
        """What `next` will return, or None if it will raise. The position stays."""
        if not self._peeked and self._index < self._count and self._course.run.progress is self._progress:
            try:
                self._peeked.append(self._fetch(self._index))
            except Exception as error:
                self._peeked.append(error)
        return self._peeked[0] if self._peeked and not isinstance(self._peeked[0], Exception) else None

    def __next__(self) -> Any:
        index, run, progress = self._index, self._course.run, self._progress
        if index >= self._count:
            raise StopIteration
        if run.progress is not progress:
            raise RuntimeError(
                "The loader has moved to another epoch or state since this loop began. Start a new loop."
            )
        try:
            batch = self._peeked.pop() if self._peeked else self._fetch(index)
            if isinstance(batch, Exception):
                raise batch
        except DataError:
            progress.pin(index)
            raise
        except StopIteration as error:
            raise RuntimeError(
                "A transform raised StopIteration, which would cut the epoch short."
            ) from error
        self._index = index + 1
        progress.batch = (
            self._own_count if self._index == self._count else min(index + 1, self._own_count - 1)
        )
        return batch

    def __del__(self) -> None:
        if self._index < self._count:
            self._course.rest()
