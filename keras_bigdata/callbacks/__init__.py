"""Callbacks for long runs on big data."""

from keras_bigdata.callbacks.checkpoint import Checkpoint
from keras_bigdata.callbacks.exact_accumulation import ExactAccumulation
from keras_bigdata.callbacks.input_monitor import InputMonitor
from keras_bigdata.callbacks.memory_guard import MemoryGuard

__all__ = ["Checkpoint", "ExactAccumulation", "InputMonitor", "MemoryGuard"]
