"""The inputs of a sequence as `predict` would see them."""

from typing import Any

from keras_bigdata.loading.cursor import following


class OnePass:
    """One pass over a Loader or an image flow in file order, without `augment`. Its position stays."""

    def __init__(self, source: Any) -> None:
        self._source = source
        self._course = source._course(measuring=True)
        self._course.begin()
        self.rows: int = len(source._rows) if hasattr(source, "_rows") else source.n

    def __len__(self) -> int:
        return len(self._course)

    def x(self, index: int) -> Any:
        """The model's input in batch `index`. A subclass's `__getitem__` has its say."""
        with following(self._source, self._course):
            batch = self._source[index]
        return batch[0] if isinstance(batch, tuple | list) else batch

    def describe(self) -> dict[str, Any]:
        """What the batches depend on, as JSON-safe values."""
        return self._course.state(0)

    def close(self) -> None:
        self._course.rest()
