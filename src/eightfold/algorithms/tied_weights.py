"""Lets an embedding table share the quantized weights of the output head that it is tied to.

Exporters often store the two apart, so ties are found by value. If smoothing has divided the head's
inputs by scales s, the table is head * s, and one Mul on the rows that are looked up restores it.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from eightfold import arithmetic
from eightfold.arithmetic import Array
from eightfold.calibration.collect import Calibration
from eightfold.graph.weights import Weights, weighted_layers
from eightfold.passes import Choices, Draft, Pass
from eightfold.plan import Origin, Site
from eightfold.quanters import Auto
from eightfold.rewrites.base import recordable
from eightfold.rewrites.constants import RoundWeights, ShareWeights
from eightfold.rewrites.smoothing import ScaleInputs, ScaleTable

_SAMPLED_ROWS = 1024


@dataclass(frozen=True)
class ShareTables(Pass):
    """Gives each tied embedding table the quantized weights of its output head.

    Attributes:
        least_sqnr: Of a table on its head's weights, in dB. Weights that are not tied give about 0.
            They are compared before rounding, whose error depends on the bits and the smoothing.
    """

    least_sqnr: float = 40

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        for table, head, scales in list(self.ties(draft)):
            yield from _shared(table, head, scales)
            yield replace(table, format=head.format).with_qparams(*head.qparams)

    def ties(self, draft: Draft) -> Iterator[tuple[Site, Site, Array]]:
        """Yield each tied embedding's site, its head's site, and the smoothing scales between."""
        layers = [(weights, site) for weights, site, _ in weighted_layers(draft.graph, draft.plan)]
        heads = [(w, site) for w, site in layers if w.node.op_type in ("Gemm", "MatMul")]
        for table, own in (layer for layer in layers if layer[0].node.op_type == "Gather"):
            for head, site in heads:
                is_alike = table.shape == (head.shape[head.axis], head.input_channels)
                if is_alike and _takes_format(table, own, site, draft):
                    scales, sqnr = _fit_column_scales(table, head)
                    if sqnr > self.least_sqnr and scales.all():
                        yield own, site, scales
                        break


def with_tied_tables(choices: Choices, ties: Sequence[tuple[Site, Site, Array]]) -> Choices:
    """Pass `choices` on, and have each table follow its head as they smooth and round that.

    A head that is rounded to 4 bits is too far from its table for the tie to be found again.
    """
    smoothing: dict[str, Array] = {}
    for choice in choices:
        yield choice
        if isinstance(choice, ScaleInputs):
            smoothing |= dict.fromkeys(choice.readers, choice.gain)
        for table, head, scales in ties:
            if isinstance(choice, RoundWeights) and choice.site.tensor == head.tensor:
                yield from _shared(table, head, recordable(scales * smoothing.get(head.layer, 1)))


def _shared(table: Site, head: Site, scales: Array) -> Choices:
    if (scales != 1).any():
        yield ScaleTable(table.layer, scales)
    yield ShareWeights(table.layer, head.layer)


def _takes_format(table: Weights, own: Site, head: Site, draft: Draft) -> bool:
    """Whether a table may take its head's format: no rule asks otherwise, and it has a form."""
    if may_share(own) and may_share(head):
        return True
    if draft.placement.reach.trains or not (head.format.per_channel and head.format.bits <= 4):
        return False
    size = head.format.block_size
    has_form = draft.target.takes_blocks(table, size) if size else head.format.symmetric
    return has_form and (own.origin is Origin.GLOBAL or own.format == head.format)


def may_share(site: Site) -> bool:
    """Whether training can tie the weights: `Auto`, 8-bit, symmetric, with a scale for each row."""
    format = site.format
    is_plain = format.per_channel and format.symmetric and not format.is_packed
    return is_plain and isinstance(site.quanter, Auto) and site.quanter.bits == 8


def _fit_column_scales(table: Weights, head: Weights) -> tuple[Array, float]:
    """The least-squares column scales from the head's weights to the table's, and their SQNR."""
    some = slice(None, None, -(-table.shape[0] // _SAMPLED_ROWS))
    wanted, rows = table.array[some].astype(float), head.rows()[some]
    energy, products = np.square(rows, dtype=float).sum(axis=0), (wanted * rows).sum(axis=0)
    scales = recordable(np.divide(products, energy, np.ones_like(energy), where=energy > 0))
    noise = np.square(wanted - rows * scales).sum()
    return scales, arithmetic.decibels(np.square(wanted).sum(), noise)
