"""Speeds up a model's first layers: transpose hoisting, stem unrolling, and short frames."""

from dataclasses import dataclass

import numpy as np

from eightfold.arithmetic import LARGEST_PAIR_SUM
from eightfold.calibration.collect import Calibration
from eightfold.graph.editing import constant_of, name_of, operand, operator_of, sole_consumer
from eightfold.graph.weights import Weights, code_rows, weighted_layers
from eightfold.passes import Choices, Draft, Pass
from eightfold.placement.operators import has_frames
from eightfold.plan import Site
from eightfold.rewrites.images import TransposeEarly, UnrollRows, arithmetic_before, image_size
from eightfold.rewrites.windows import MultiplyFrames

_MOST_COLOURS = 4
_LANES = 4  # The fast integer convolutions read this many channels at a time.
_EMPTY = -1


@dataclass(frozen=True)
class HoistTransposes(Pass):
    """Moves an image's Transpose to NCHW before its normalization, which is then far faster."""

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        rounded = {site.tensor for site in draft.plan.sites}
        for node in list(draft.graph.graph):
            arithmetic = arithmetic_before(node) if operator_of(node) == "Transpose" else []
            constants = [constant_of(each.inputs[1]) for each in arithmetic]
            is_slow = any(c is not None and 1 < c.size <= _MOST_COLOURS for c in constants)
            tensors = [x.name for each in arithmetic for x in (operand(each), each.outputs[0])]
            if is_slow and rounded.isdisjoint(tensors):
                yield TransposeEarly(name_of(node))


@dataclass(frozen=True)
class UnrollStems(Pass):
    """Unrolls each first convolution, whose three channels fit no vector kernel.

    Attributes:
        fewest_pixels: On smaller images, the added operators cost what the rewrite saves.
        fewest_outputs: The same holds for a layer with fewer output channels.
    """

    fewest_pixels: int = 96 * 96
    fewest_outputs: int = 16

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        integer = draft.plan.integer_layers
        for weights, site, source in list(weighted_layers(draft.graph, draft.plan)):
            if not source or source.edges != ((site.layer, 0),) or site.layer not in integer:
                continue
            is_plain = source.format.bits == 8 and not source.format.dynamic
            if is_plain and site.format.symmetric and self._is_slow_stem(weights):
                yield UnrollRows(site.layer, _pair_safe_channel_order(weights, site))

    def _is_slow_stem(self, weights: Weights) -> bool:
        node = weights.node
        if node.op_type != "Conv" or np.prod(image_size(node)) < self.fewest_pixels:
            return False
        is_narrow = weights.groups == 1 and weights.input_channels < _LANES
        # Windows that do not overlap already run as one efficient matrix product.
        overlaps = weights.shape[2] > node.attributes.get_ints("strides", [1])[0]
        is_wide = weights.shape[0] >= self.fewest_outputs
        return is_narrow and overlaps and is_wide and bool(sole_consumer(weights.value))


@dataclass(frozen=True)
class ShortFramesToProduct(Pass):
    """Runs a float 1-D convolution over many short samples as one product.

    The runtime packs the weights again for each sample, which takes as long as 15 positions.

    Attributes:
        most_positions: With more, cutting the frames costs what the product saves.
        least_packing: Samples times weights. Less takes no longer than the added operators.
    """

    most_positions: int = 8
    least_packing: int = 300_000

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        for weights, site, source in list(weighted_layers(draft.graph, draft.plan)):
            node = weights.node
            is_float = not (source or draft.plan.output_site(node.outputs[0].name))
            if (
                is_float
                and draft.config.activation
                and has_frames(node)
                and (shapes := draft.shapes())
            ):
                samples, *_, positions = shapes.of(node.outputs[0])
                packing = samples * np.prod(weights.shape)
                if positions <= self.most_positions and packing >= self.least_packing:
                    yield MultiplyFrames(site.layer)


def _pair_safe_channel_order(weights: Weights, site: Site) -> list[int]:
    """An order of the new channels in which no pair of neighbours can saturate 16 bits."""
    codes = weights.from_rows(code_rows(site, weights)).astype(np.int16)
    planes = codes.transpose(1, 2, 0, 3).reshape(codes.shape[1] * codes.shape[2], -1)
    clashes = np.abs(planes[:, None] + planes).max(axis=2) > LARGEST_PAIR_SUM
    clashes &= site.format.pair_safe
    slots: list[int] = []
    waiting = list(range(len(planes)))
    while waiting:
        # The channel with the most clashes is paired first, with its hardest compatible partner.
        waiting.sort(key=dict(enumerate(-clashes[:, waiting].sum(axis=1))).__getitem__)
        first = waiting.pop(0)
        second = next((other for other in waiting if not clashes[first, other]), _EMPTY)
        waiting = [other for other in waiting if other != second]
        slots += [first, second]
    return slots + [_EMPTY] * (-len(slots) % _LANES)
