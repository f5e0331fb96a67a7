"""The workers that run users' functions, and the work that is started ahead on them."""

from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import Future
from typing import Any, Generic, TypeVar

from keras_bigdata.base.forks import Lock
from keras_bigdata.base.threads import Threads
from keras_bigdata.workers.processes import Processes, WorkerDied

Task = TypeVar("Task", bound=Hashable)
Result = TypeVar("Result")

_TRIES = 3


class WorkerPool:
    """`count` threads. If given a function, they can hand each call of it to as many processes."""

    def __init__(self, count: int, remote: Callable[..., Any] | None = None) -> None:
        self.count = count
        self._threads = Threads(count)
        self._remote = remote if count else None
        self._processes: Processes | None = None
        self._lock = Lock()

    def submit(self, function: Callable[..., Result], *args: Any) -> Future[Result]:
        return self._threads.submit(function, *args)

    def processes(self) -> Processes | None:
        if self._remote is None:
            return None
        with self._lock:
            self._processes = self._processes or Processes(self._remote, self.count)
            return self._processes

    def join(self, seconds: float) -> None:
        """After `close`: wait this long at most for the calls under way."""
        self._threads.join(seconds)

    def close(self, *, wait: bool = True) -> None:
        """End all threads and processes. They start again if there is more work."""
        self._threads.close(wait=False)
        processes, self._processes = self._processes, None
        if processes is not None:
            processes.close()
        self._threads.close(wait=wait)


class Lookahead(Generic[Task, Result]):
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
