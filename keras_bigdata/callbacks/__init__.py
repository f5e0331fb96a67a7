"""Callbacks for long runs on big data."""

__all__: list[str] = []
