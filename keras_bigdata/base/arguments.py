"""Checking what callers pass: whole numbers, sizes in bytes, and methods of their own."""

import math
import numbers
import re
from typing import Any

_POWERS = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


def is_whole(value: Any, least: int) -> bool:
    """Whether `value` is an integer of Python or numpy from `least` up. True and False are not."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool) and int(value) >= least


def whole(name: str, value: Any, least: int) -> int:
    """`value` as an int, or an error that names the option."""
    if not is_whole(value, least):
        raise ValueError(f"{name}={value!r} must be a whole number from {least} up.")
    return int(value)


def parse_bytes(value: float | str, name: str = "memory") -> int:
    """Turn a number, "512MB" or "2GiB" into bytes; `name` is the option to blame."""
    size = 0.0
    if isinstance(value, str):
        if match := re.fullmatch(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", value.lower()):
            size = float(match[1]) * (1024 if match[3] else 1000) ** _POWERS[match[2] or ""]
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        size = float(value)
    if not 1 <= size < math.inf:
        raise ValueError(f"{name}={value!r} is not a size. Give bytes, or text such as '512MB' or '2GiB'.")
    return int(size)


def format_bytes(size: float) -> str:
    """A size that `parse_bytes` reads back, to three digits."""
    for unit in ("B", "kB", "MB", "GB"):
        if size < 999.5:
            return f"{size:.3g}{unit}"
        size /= 1000
    return f"{size:,.1f}TB"


def overridden(owner: Any, name: str) -> bool:
    """Whether a method of a loader, a flow or a generator is the user's own."""
    method = getattr(owner, name, None)
    # Not __module__, which functools.wraps copies.
    home = getattr(method, "__globals__", {}).get("__name__", "")
    return not home.startswith("keras_bigdata.") or getattr(method, "__self__", None) is not owner
