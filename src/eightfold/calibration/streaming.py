"""`Calibration`: the samples, and the values that they give any tensor of a float graph."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from eightfold.arithmetic import Array
from eightfold.data import Batch, Dataset
from eightfold.graph.editing import values_by_name
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.session import Session


@dataclass(frozen=True)
class Calibration:
    """`dataset` is `None` for a config that needs no data, or when statistics stand in for it."""

    dataset: Dataset | None = None

    def stream(
        self, graph: FloatGraph, tensors: Sequence[str], description: str
    ) -> Iterator[tuple[Batch, dict[str, Array]]]:
        """Each batch with the values of `tensors`. Sequences come joined, without padding."""
        assert self.dataset is not None
        values = values_by_name(graph.graph)
        mask = [graph.padding_mask] if graph.padding_mask in values else []
        inner = [name for name in dict.fromkeys([*tensors, *mask]) if values[name].producer()]
        session = Session(graph.model, inner) if inner else None
        for batch in self.dataset.tracked(description):
            seen = batch.feeds | dict(
                zip(inner, session.run(batch.feeds) if session else (), strict=True)
            )
            real = seen[mask[0]] != 0 if mask else None
            yield batch, {name: _without_padding(seen[name], real) for name in tensors}
            del seen


def _without_padding(tensor: Array, real: Array | None) -> Array:
    if real is None or tensor.ndim != 3 or tensor.shape[:2] != real.shape or not real.any():
        return tensor
    return tensor if real.all() else np.asarray(tensor[real][None])
