"""Leaves a detector's last logits unrounded in a .tflite file, where codes would hide their sign.

An app thresholds such logits near zero, while the background's reach minus hundreds. MediaPipe's
face detector gets a step of 1.6 that way, so a score of 0.31 becomes 0.5, and a false face. SQNR
does not show it, since the background makes nearly all of the signal.
"""

import onnx_ir as ir

from eightfold.backends import backend_named
from eightfold.errors import listing
from eightfold.graph.editing import name_of
from eightfold.pipeline import Pipeline
from eightfold.placement.operators import Role, operator_for
from eightfold.plan import Origin
from eightfold.quant_config import QuantConfig
from eightfold.quanters import AUTO
from eightfold.search.repair import repairs

_SKEW_RATIO = 16  # A range this many times longer below zero leaves at most 15 codes above zero.


def with_unrounded_scores(
    pipeline: Pipeline, config: QuantConfig
) -> tuple[QuantConfig, tuple[str, ...]]:
    """Add a rule that keeps a detector's logits in float. Returns the config and a repair note."""
    is_free = repairs(config) and config.activation == AUTO and not config.integer_io
    if not (is_free and backend_named(config.target).target.thresholded_logits):
        return config, ()
    draft, paths = pipeline.observed(config), []
    for node in draft.graph.graph:
        site = draft.plan.output_site(node.outputs[0].name)
        if node.op_type == "Conv" and site and site.origin is Origin.GLOBAL and _is_last(node):
            seen = draft.statistics[site.tensor]
            if seen.low < 0 and seen.high * _SKEW_RATIO < -seen.low:
                paths.append(draft.graph.scopes[name_of(node)][-1].path)
    if not paths:
        return config, ()
    config = config.replace()
    config.add_layer_config(paths, activation=None, weight=config.weight)
    why = "codes would be too coarse for the scores above zero"
    return config, (f"{listing(paths)}: float activations, with integer weights ({why}).",)


def _is_last(node: ir.Node) -> bool:
    """Whether the node's result is only reshaped and concatenated on its way to the outputs."""
    return all(
        reader.op_type == "Shape"
        or (operator_for(reader).role in (Role.PASSES, Role.JOINS) and _is_last(reader))
        for reader in node.successors()
    )
