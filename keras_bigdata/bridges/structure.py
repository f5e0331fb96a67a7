"""Walking the tuples, lists and dicts of a batch."""

from collections.abc import Callable, Mapping
from typing import Any


def map_leaves(function: Callable[..., Any], *batches: Any, lists: type = list) -> Any:
    """`function` of the matching leaves of equally built batches, built alike. Lists become `lists`."""
    first = batches[0]
    if first is None:
        return None
    if isinstance(first, Mapping):
        return {key: map_leaves(function, *(batch[key] for batch in batches), lists=lists) for key in first}
    if not isinstance(first, tuple | list):
        return function(*batches)
    parts = [map_leaves(function, *part, lists=lists) for part in zip(*batches, strict=True)]
    if hasattr(first, "_fields"):
        return type(first)(*parts)
    return tuple(parts) if isinstance(first, tuple) else lists(parts)
