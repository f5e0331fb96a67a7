"""A `for` loop over one epoch."""

from typing import Any, Self

from keras_bigdata.loading.cursor import following
from keras_bigdata.loading.pipeline import RunCourse
from keras_bigdata.base.errors import DataError


class Loop:
    """Not a generator, so that after an error `next` can try the same batch again."""

    def __init__(self, source: Any, course: RunCourse, *, subclassed: bool) -> None:
        self._source, self._course, self._subclassed = source, course, subclassed
        self._index = self._count = 0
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

    def __next__(self) -> Any:
        index, run, progress = self._index, self._course.run, self._progress
        if index >= self._count:
            raise StopIteration
        if run.progress is not progress:
            raise RuntimeError(
                "The loader has moved to another epoch or state since this loop began. Start a new loop."
            )
        try:
            if self._subclassed:
                with following(self._source, self._course):
                    batch = self._source[index]
            else:
                batch = run.batch(progress.point(index), self._count - index)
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
