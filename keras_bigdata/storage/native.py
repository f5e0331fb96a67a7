"""The optional C module. Whatever it does is also done in Python, with the same result."""

import os
from importlib import import_module
from typing import Any


def _load() -> Any:
    if os.environ.get("KERAS_BIGDATA_NO_NATIVE"):
        return None
    try:
        return import_module("keras_bigdata.storage._native")
    except ImportError:
        return None


module = _load()
