"""Callbacks for long runs on big data."""

from keras_bigdata.callbacks.exact_accumulation import ExactAccumulation

__all__ = ["ExactAccumulation"]
