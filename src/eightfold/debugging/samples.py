"""What counts as a sample, and the few samples that are kept for the ranking."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from eightfold.data import Batch, Source
from eightfold.data.photos import PhotoFolder

MOST_KEPT = 32
_MOST_KEPT_BYTES = 64 << 20


def yields_samples(data: Any) -> bool:
    """As in TFLite, whatever an iterable yields is one sample. Arrays and files hold one a row."""
    table = data[0] if isinstance(data, tuple) and len(data) == 2 else data
    is_table = hasattr(table, "shape") or isinstance(table, Mapping)
    return not (is_table or isinstance(data, str | os.PathLike | PhotoFolder | Source))


@dataclass
class Reservoir:
    """A uniform draw from the rows seen so far, and the row that quantization hurt most."""

    _drawn: list[Batch] = field(default_factory=list)
    _worst: tuple[float, Batch] | None = None
    _seen: int = 0
    _random: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def add(self, row: Batch, noise: float, output_bytes: int) -> None:
        # A view would keep its whole batch alive.
        row = Batch({name: array.copy() for name, array in row.feeds.items()}, row.size)
        size = output_bytes + sum(array.nbytes for array in row.feeds.values())
        self._seen += 1
        if len(self._drawn) < min(MOST_KEPT, max(2, _MOST_KEPT_BYTES // size)):
            self._drawn.append(row)
        elif (slot := self._random.integers(self._seen)) < len(self._drawn):
            self._drawn[slot] = row
        if self._worst is None or noise > self._worst[0]:
            self._worst = noise, row

    def rows(self) -> list[Batch]:
        """The worst first, then the others in an order that mixes sorted data."""
        assert self._worst is not None
        order = np.random.default_rng(0).permutation(len(self._drawn))
        others = [self._drawn[i] for i in order if self._drawn[i] is not self._worst[1]]
        return [self._worst[1], *others]
