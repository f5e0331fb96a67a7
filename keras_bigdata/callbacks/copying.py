"""Deep copies of a callback, which KerasTuner makes for each trial."""

import copy
from typing import Any, TypeVar

Callback = TypeVar("Callback")


def copy_of(callback: Callback, memo: dict[int, Any], shared: tuple[str, ...]) -> Callback:
    """A deep copy, but for the attributes named in `shared`: a copied sequence is not the one that fit gets."""
    twin = memo[id(callback)] = copy.copy(callback)
    for name, value in vars(callback).items():
        vars(twin)[name] = memo.get(id(value), value) if name in shared else copy.deepcopy(value, memo)
    return twin
