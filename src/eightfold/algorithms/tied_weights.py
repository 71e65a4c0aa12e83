"""Has an embedding table read the codes of the head that it is tied to, so one copy serves both.

Exporters often store the two apart, so ties are found by value. If smoothing has divided the head's
inputs by gains g, the table is head * g, and one Mul on the rows that are looked up restores it.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import onnx_ir as ir

from eightfold import arithmetic
from eightfold.arithmetic import Array
from eightfold.calibration.collect import Calibration
from eightfold.graph.editing import name_of
from eightfold.graph.weights import Weights, row_qparams, weighted_layers
from eightfold.passes import Draft, Rewriter, derive, recordable
from eightfold.plan import Layer, Plan, Site
from eightfold.quanters import Auto

_SAMPLED_ROWS = 1024
# The least SQNR of a table on its head's codes. Whisper's kept 33 dB and SmolLM2's 31, at no loss
# of either task. Weights that are not tied give about 0.
_LEAST_DB = 25.0


def share_tables(draft: Draft, calibration: Calibration) -> Draft:
    rewriter, plan = Rewriter(draft.graph), draft.plan
    for table, own, head, site, gain in list(_ties(draft)):
        if (gain != 1).any():
            plan = read_codes_of_head(rewriter, plan, own.layer, gain, site.layer)
        rewriter.set_constant(table.node, table.index, head.rows(), "table")
        plan = plan.updated([replace(own, format=site.format).with_qparams(*site.qparams)])
    rewriter.finish()
    return replace(draft, plan=plan)


def read_codes_of_head(
    rewriter: Rewriter, plan: Plan, table: str, gain: Array, head: str = "its head"
) -> Plan:
    """Give a table its head's gains, and return the plan with the Mul that undoes them."""
    mul, why = rescale_table(rewriter, table, gain), f"lets {table} read the codes of {head}"
    return replace(plan, layers=(*plan.layers, Layer(name_of(mul), "Mul", "float", why)))


def tied_tables(draft: Draft) -> set[str]:
    """The tables that would read a head's codes."""
    return {own.layer for _, own, *_ in _ties(draft)}


def tied_heads(draft: Draft) -> set[str]:
    """The layers whose codes a table will read too."""
    return {site.layer for *_, site, _ in _ties(draft)}


def _ties(draft: Draft) -> Iterator[tuple[Weights, Site, Weights, Site, Array]]:
    """Each table and its site, its head and that one's site, and the gains between them."""
    layers = [(w, x) for w, x, _ in weighted_layers(draft.graph, draft.plan) if may_share(x)]
    heads = [(w, site) for w, site in layers if w.node.op_type in ("Gemm", "MatMul")]
    for table, own in (layer for layer in layers if layer[0].node.op_type == "Gather"):
        for head, site in heads:
            if (gain := _gain_between(table, head, site)) is not None:
                yield table, own, head, site, gain
                break


def rescale_table(rewriter: Rewriter, gather: str, gain: Array) -> ir.Node:
    """Divide a table's columns by `gain`, and return the Mul that undoes that on its rows."""
    rewriter.note("rescale_table", gather=gather, gain=gain)
    table = Weights.of(node := rewriter.nodes[gather])
    assert table is not None
    rewriter.set_constant(node, table.index, table.array, "table")
    derive(table.value, partial(np.multiply, 1 / gain))
    rewriter.note_gain("input", [node], gain)
    rows, constant = node.outputs[0], rewriter.constant(f"{gather}/gain", gain)
    mul = rewriter.node("Mul", [None, constant], f"{gather}/restored")
    restored = mul.outputs[0]
    rows.replace_all_uses_with(restored, replace_graph_outputs=True)
    mul.replace_input_with(0, rows)
    restored.name, rows.name = rows.name, restored.name
    restored.type, restored.shape = rows.type, rows.shape
    return mul


def may_share(site: Site) -> bool:
    """A table has a scale for each row, as a head has for each output."""
    format = site.format
    is_plain = format.per_channel and format.symmetric and not format.is_packed
    return is_plain and isinstance(site.quanter, Auto) and site.quanter.bits == 8


def _gain_between(table: Weights, head: Weights, site: Site) -> Array | None:
    """The gains by which the head's codes give the table, if they give it well enough."""
    if table.shape != (head.shape[head.axis], head.input_channels):
        return None
    some = slice(None, None, -(-table.shape[0] // _SAMPLED_ROWS))
    wanted, rows = table.array[some].astype(float), head.rows()[some]
    energy = np.square(rows, dtype=float).sum(axis=0)
    gain = np.divide((wanted * rows).sum(axis=0), energy, np.ones_like(energy), where=energy > 0)
    gain = recordable(gain)
    given = arithmetic.fake_quantize(rows, *row_qparams(site, head, some), site.format) * gain
    sqnr = arithmetic.decibels(np.square(wanted).sum(), np.square(wanted - given).sum())
    return gain if sqnr > _LEAST_DB and gain.all() else None
