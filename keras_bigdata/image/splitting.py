"""`flow.split`, which is both the original's attribute and a method like `Loader.split`."""

from collections.abc import Callable
from typing import Any

import numpy as np

from keras_bigdata.loading.loader import Loader


class _NoBounds:
    """None in all but identity, since None itself cannot be called."""

    def __init__(self, split: Callable[..., Any]) -> None:
        self._split = split

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self._split(*arguments, **options)

    def __bool__(self) -> bool:
        return False

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, _NoBounds)

    def __hash__(self) -> int:
        return hash(None)

    def __repr__(self) -> str:
        return "None"

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


class _Bounds(tuple[float, ...]):
    split: Callable[..., Any]

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        return self.split(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, (tuple(self),)


def callable_as(value: Any, split: Callable[..., Any]) -> Any:
    """The attribute's value, made to call `split`. What a subclass has stored there is left as it is."""
    if value is None:
        return _NoBounds(split)
    if type(value) is not tuple:
        return value
    bounds = _Bounds(value)
    bounds.split = split
    return bounds


def split_rows(count: int, labels: Any, fractions: Any, **options: Any) -> list[np.ndarray]:
    """The rows of each part, as a Loader of these samples would choose them."""
    if isinstance(options.get("groups"), str):
        raise ValueError("Each sample of this flow is a file of its own. Give groups an id for each sample.")
    with Loader(np.arange(count), labels, batch_size=max(count, 1), shuffle=False) as loader:
        return [part.indices(0) for part in loader.split(fractions, **options)]
