"""Checkpoints from which a killed run goes on as if nothing had happened."""

from keras_bigdata.callbacks.checkpoint.callback import Checkpoint

__all__ = ["Checkpoint"]
