"""What `fit` and the callbacks need from a source of batches, be it a Loader or an image flow."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass
class Meter:
    """Running totals over the batches handed out. Times of work are summed over all workers."""

    samples: int = 0
    bytes_read: int = 0
    wait_s: float = 0.0
    read_s: float = 0.0
    decode_s: float = 0.0
    transform_s: float = 0.0


class Course(Protocol):
    """One way through the data, epoch after epoch."""

    meter: Meter

    @property
    def epoch(self) -> int:
        """The number of the current epoch."""

    @property
    def first(self) -> int:
        """The batch at which a loop over this epoch starts: 0, or the place of a loaded state."""

    @property
    def unused(self) -> bool:
        """Whether no epoch has been finished or chosen, and no state loaded."""

    def __len__(self) -> int:
        """The batches in the current epoch, those before `first` included."""

    def begin(self) -> None:
        """Get ready for a loop: move on if the epoch is finished, and go back to `first` if it is not."""

    def batch(self, index: int, *, ahead: bool = False) -> Any:
        """Batch `index` of this epoch; `ahead` starts work on those that follow. The position stays."""

    def served(self, count: int) -> None:
        """Put the position after the first `count` batches of this epoch."""

    def next_epoch(self) -> None:
        """Move to the start of the next epoch."""

    def set_epoch(self, epoch: int) -> None:
        """Move to the start of the given epoch."""

    def state(self, count: int | None = None) -> dict[str, Any]:
        """The JSON-safe state at the position, or after `count` batches of this epoch."""

    def load_state(self, state: dict[str, Any]) -> None:
        """Seek to a state, or raise an error that names what differs."""

    def rest(self) -> None:
        """Stop reading ahead and give up what was read. The course can still be used."""


class Source(Protocol):
    """A sequence that `fit` can drive."""

    def _course(self, *, measuring: bool = False, steps: int | None = None) -> Course:
        """The training course, or a new one for a single pass in file order without `augment`.

        All training courses of a source share its position and meter. `steps` is fit's `steps_per_epoch`.
        """


_thread = threading.local()


@contextmanager
def following(source: Source, course: Course) -> Iterator[None]:
    """On this thread, make `source[i]`, `len(source)` and its epoch hooks act on `course`, reading ahead.

    This is how a subclass's `super().__getitem__(i)` gets the batch that the running call is due.
    """
    before = getattr(_thread, "followed", None)
    _thread.followed = (source, course)
    try:
        yield
    finally:
        _thread.followed = before


def followed(source: Source) -> Course | None:
    """The course that `following` has set for `source` on this thread."""
    pair = getattr(_thread, "followed", None)
    return pair[1] if pair is not None and pair[0] is source else None
