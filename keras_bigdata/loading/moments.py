"""Stored pickles of what `statistics` returns name this module."""

from keras_bigdata.data.statistics import Statistics

__all__ = ["Statistics"]
