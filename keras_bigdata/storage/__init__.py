"""Byte sources and where they lie; retries, caches and buffers."""
