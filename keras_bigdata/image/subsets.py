"""`validation_split`: the head of the data is for validation, and the rest for training."""

from typing import Any


def subset_rows(count: int, subset: str | None, generator: Any) -> range:
    if subset is None:
        return range(count)
    if subset not in ("training", "validation"):
        raise ValueError(f"subset={subset!r} is unknown. Use 'training' or 'validation'.")
    cut = int(count * (generator._validation_split or 0))
    return range(cut) if subset == "validation" else range(cut, count)
