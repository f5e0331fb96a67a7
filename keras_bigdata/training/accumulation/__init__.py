"""Gradient accumulation that equals the big batch."""

from keras_bigdata.training.accumulation.optimizer import GradientAccumulation

__all__ = ["GradientAccumulation"]
