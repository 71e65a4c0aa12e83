"""Reads samples from arrays, files and loaders, as batches that fit a model's inputs."""

from eightfold.data.batch import Batch
from eightfold.data.dataset import Dataset
from eightfold.data.sources import Source
from eightfold.data.spec import InputSpec, is_structure, to_numpy

__all__ = ["Batch", "Dataset", "InputSpec", "Source", "is_structure", "to_numpy"]
