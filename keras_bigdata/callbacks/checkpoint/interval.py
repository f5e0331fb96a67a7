"""What `every` means."""

import re
from typing import Any

from keras_bigdata.base.arguments import is_whole

_SECONDS = {
    "ms": 0.001,
    "s": 1,
    "sec": 1,
    "second": 1,
    "m": 60,
    "min": 60,
    "minute": 60,
    "h": 3600,
    "hour": 3600,
}


def parse_interval(every: Any) -> tuple[int | None, float | None]:
    """The steps and the seconds between two saves."""
    if is_whole(every, 1):
        return int(every), None
    if every == "epoch":
        return None, None
    match = re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*([a-z]+)\s*", every) if isinstance(every, str) else None
    unit = match and (_SECONDS.get(match[2]) or _SECONDS.get(match[2].removesuffix("s")))
    if match and unit and float(match[1]):
        return None, float(match[1]) * unit
    raise ValueError(
        f"every={every!r} is not an interval. Give 'epoch', a number of steps, "
        "or a time such as '30s', '10min' or '2h'."
    )
