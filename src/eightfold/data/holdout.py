"""Parts a source's samples into those that calibrate and those that are held out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from eightfold.data.dataset import Dataset
from eightfold.data.sources import Source
from eightfold.data.spec import InputSpec

# Its multiples spread evenly and never repeat, so sorted and alternating classes are parted fairly.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def part_of(source: Source, share: float, held_out: bool = False) -> Source:
    """An evenly spread `share` of the samples, or with `held_out`, all the others."""

    def read(inputs: Sequence[InputSpec] | None) -> Iterator[Any]:
        if inputs is None:  # Only the shapes are wanted.
            yield from source.read(None)
            return
        for batch in Dataset(source, inputs):
            numbers = batch.first_sample + np.arange(batch.size)
            rows = np.flatnonzero((numbers * _GOLDEN_RATIO % 1 < share) != held_out)
            if len(rows):
                feeds = {name: x[rows] if x.ndim else x for name, x in batch.feeds.items()}
                yield feeds if batch.labels is None else (feeds, batch.labels[rows])

    return source if share == 1 and not held_out else Source(read)
