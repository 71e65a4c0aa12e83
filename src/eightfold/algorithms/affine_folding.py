"""Folds each integer BatchNormalization into the one convolution that reads it.

W * (a x + b) = (W a) * x + W * b, unless the convolution pads: its zeros would get no b.
"""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from eightfold.calibration.collect import Calibration
from eightfold.graph.editing import is_padded, name_of, operand, operator_of, sole_consumer
from eightfold.graph.folding import affine_of
from eightfold.graph.weights import Weights
from eightfold.passes import Choices, Draft, Pass
from eightfold.plan import Origin, Site
from eightfold.quanters import Auto
from eightfold.rewrites.affines import FoldForward


@dataclass(frozen=True)
class FoldAffines(Pass):
    """Folds BatchNormalization into the next convolution. QAT cannot simulate this fold.

    Attributes:
        widest_spread: Channel scales further apart would cost the weights more than two bits.
    """

    trains = False
    widest_spread: float = 4

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        plan, integer = draft.plan, draft.plan.integer_layers
        for node in list(draft.graph.graph):
            conv = self._foldable_conv_after(node) if node.name in integer else None
            if conv is None or conv.name not in integer:
                continue
            sites = (
                plan.site_for((name_of(node), 0), operand(node).name),
                plan.output_site(node.outputs[0].name),
                plan.weight_site(name_of(conv)),
            )
            if all(map(_has_default_quanter, sites)):
                yield FoldForward(name_of(node))

    def _foldable_conv_after(self, node: ir.Node) -> ir.Node | None:
        affine = affine_of(node) if operator_of(node) == "BatchNormalization" else None
        reader = sole_consumer(node.outputs[0]) if affine else None
        conv = Weights.of(reader) if reader and reader.op_type == "Conv" else None
        if not (affine and conv and conv.takes_bias and sole_consumer(conv.value)):
            return None
        sizes = np.abs(affine[0])
        is_even = 0 < sizes.max() <= self.widest_spread * sizes.min()
        return reader if is_even and not (is_padded(conv.node) and affine[1].any()) else None


def _has_default_quanter(site: Site | None) -> bool:
    return bool(site and site.origin is Origin.GLOBAL and isinstance(site.quanter, Auto | None))
