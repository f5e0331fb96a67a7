"""Keras's default image layout and float type, found without importing Keras."""

import json
import os
import sys
from pathlib import Path


def _configured(name: str, default: str) -> str:
    config = getattr(sys.modules.get("keras"), "config", None)
    if config is not None:
        return getattr(config, name)()
    folder = os.environ.get("KERAS_HOME") or os.path.expanduser("~/.keras")
    try:
        return json.loads(Path(folder, "keras.json").read_text()).get(name, default)
    except (OSError, ValueError):
        return default


def layout(data_format: str | None = None) -> str:
    """`data_format` once checked, or Keras's `image_data_format()` for None."""
    if data_format is None:
        return _configured("image_data_format", "channels_last")
    if data_format not in ("channels_last", "channels_first"):
        raise ValueError(f"data_format={data_format!r} is unknown. Use 'channels_last' or 'channels_first'.")
    return data_format


def floatx() -> str:
    return _configured("floatx", "float32")
