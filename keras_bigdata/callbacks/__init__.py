"""Callbacks for long runs on big data."""

from keras_bigdata.callbacks.checkpoint import Checkpoint
from keras_bigdata.callbacks.exact_accumulation import ExactAccumulation

__all__ = ["Checkpoint", "ExactAccumulation"]
