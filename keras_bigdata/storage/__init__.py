"""Open files, positional reads, caches and buffers."""
