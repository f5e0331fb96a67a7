"""Importing a library that only an extra installs."""

from importlib import import_module
from types import ModuleType


def require(module: str, *, extra: str, purpose: str) -> ModuleType:
    """Import `module`, or say which extra brings it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"{purpose} needs {module}, which is not installed. Install keras-bigdata with its "
            f'"{extra}" extra: pip install ".[{extra}]" in its folder.'
        ) from error
