"""A layer's weights as integer codes, worked out in slabs so that large ones need no copies."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from eightfold import arithmetic
from eightfold.arithmetic import Array
from eightfold.graph.weights import Weights
from eightfold.plan import Site

_SLAB_ELEMENTS = 1 << 20


def slabs(rows: Array) -> Iterator[slice]:
    """Cuts the first axis into parts of bounded size."""
    step = max(1, _SLAB_ELEMENTS * len(rows) // rows.size)
    return (slice(start, start + step) for start in range(0, len(rows), step))


def row_qparams(site: Site, weights: Weights, part: slice = slice(None)) -> tuple[Array, Array]:
    """A weight site's scale and zero point, shaped to broadcast over `weights.rows()[part]`."""
    scale, zero_point = site.qparams
    if size := site.format.block_size:
        blocks = (scale.T if weights.axis else scale)[part]
        return np.repeat(blocks, size, 1)[:, : weights.input_channels], np.zeros((1, 1), np.float32)
    shape = (weights.shape[weights.axis], 1)
    scale, zero_point = (
        np.broadcast_to(x.reshape(-1, 1), shape)[part] for x in (scale, zero_point)
    )
    return scale, zero_point.astype(np.float32)


def code_rows(site: Site, weights: Weights) -> Array:
    """The codes, laid out as `weights.rows()`."""
    rows = weights.rows()
    codes = np.empty_like(rows, site.format.storage)
    for part in slabs(rows):
        codes[part] = arithmetic.quantize(
            rows[part], *row_qparams(site, weights, part), site.format
        )
    return codes
