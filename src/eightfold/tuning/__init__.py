"""Finds the fastest quantized model that meets an accuracy budget."""

from eightfold.tuning.tuner import TunedModel, tune

__all__ = ["TunedModel", "tune"]
