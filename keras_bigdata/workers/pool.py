"""Starting on the batches that come next."""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from typing import Generic, TypeVar

from keras_bigdata.workers.processes import WorkerDied

Task = TypeVar("Task", bound=Hashable)
Result = TypeVar("Result")

_TRIES = 3


class Ahead(Generic[Task, Result]):
    """The work under way for one consumer. Each result is handed out once."""

    def __init__(self) -> None:
        self._started: dict[Task, Future[Result]] = {}

    def get(self, tasks: Iterable[Task], start: Callable[[Task], Future[Result]]) -> Result:
        """The result of the first of `tasks`. The others are started, in order; any not among them is dropped."""
        wanted = list(tasks)
        for task in self._started.keys() - set(wanted):
            self._started.pop(task).cancel()
        for task in wanted:
            if task not in self._started:
                self._started[task] = start(task)
        return self._started.pop(wanted[0]).result()

    def clear(self) -> None:
        while self._started:
            self._started.popitem()[1].cancel()


def again_if_killed(attempt: Callable[[bool], Result]) -> Result:
    """Call `attempt(False)`, and `attempt(True)` if its worker process dies, which must make its input anew."""
    for tried in range(_TRIES):
        try:
            return attempt(tried > 0)
        except WorkerDied as error:
            last = str(error)
    raise WorkerDied(
        f"A worker process died {_TRIES} times on the same batch. {last} If memory ran out, lower workers "
        "or batch_size; to find a crash in your function, run it with use_multiprocessing=False."
    )
