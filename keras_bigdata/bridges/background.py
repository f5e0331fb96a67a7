"""Working on the next batch while the model has the current one."""

from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import closing
from typing import Any

from keras_bigdata.base.threads import Threads


def one_ahead(
    batches: Iterator[Any], work: Callable[[Any], Any], is_slow: Callable[[Any], bool]
) -> Iterator[Any]:
    """`work` of each batch. From the first slow one on, it runs on another thread, one batch ahead.

    The batches are fetched on the caller's thread, and an error comes when its batch is due.
    """
    for batch in batches:
        if is_slow(batch):
            break
        yield work(batch)
    else:
        return
    with closing(Threads(1)) as thread:
        started: list[Future[Any]] = [thread.submit(work, batch)]
        while True:
            try:
                batch = next(batches)
            except StopIteration:
                break
            except Exception:
                yield started.pop().result()
                raise
            started.append(thread.submit(work, batch))
            yield started.pop(0).result()
        last = started.pop().result()
    yield last
