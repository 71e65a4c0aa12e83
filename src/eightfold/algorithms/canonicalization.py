"""Brings activations, and the arithmetic between layers, into forms that have integer kernels.

Exporters write one function in many ways, so `graph/curves.py` finds each by its values.
`rewrites/activations.py` has the forms.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.calibration.collect import Calibration
from eightfold.config.resolution import Resolver
from eightfold.graph.curves import GRID, Curve, curves_from, evaluated, layout_of
from eightfold.graph.editing import name_of, operand, values_by_name
from eightfold.graph.folding import rules_allow_merge
from eightfold.passes import Choices, Draft, Pass
from eightfold.rewrites.activations import FORMS, Canonicalize
from eightfold.rewrites.base import replay
from eightfold.rewrites.constants import SetRange
from eightfold.statistics import Histogram

_LINEAR = ("Add", "BatchNormalization", "Div", "Mul", "Neg", "Sub")


@dataclass(frozen=True)
class CanonicalizeActivations(Pass):
    """Rewrites each activation into a canonical form, where that lets it run in integers."""

    before_calibration, uses_data = True, False

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        found = list(_find_activation_rewrites(draft))
        # One canonical form may run in integers only beside another, so they are placed together.
        while any(not FORMS[each.form].helps_in_float for each in found):
            replay(graph := draft.graph.copy(), found)
            floats = draft.placement(graph).float_layers
            kept = [x for x in found if FORMS[x.form].helps_in_float or x.nodes[-1] not in floats]
            if len(kept) == len(found):
                break
            found = kept
        yield from found


@dataclass(frozen=True)
class InferPartRanges(Pass):
    """Gives a range to each tensor inside a canonical form that the statistics lack.

    Saved statistics and training know only the source's tensors. Each part is monotonic in its
    input, so its range follows from that one's.
    """

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        statistics, values = draft.statistics, values_by_name(draft.graph.graph)
        for site in draft.plan.sites:
            value, parts = values.get(site.tensor), list[ir.Node]()
            while value and value.name not in statistics.extremes:
                node = value.producer()
                if node is None or draft.graph.role_of(node) != "part":
                    break
                value, parts = operand(node), [node, *parts]
            if not (value and parts):
                continue
            seen, channels = statistics[name_of(value)], statistics.channels.get(name_of(value))
            ends = [channels.lows[0], channels.highs[0]] if channels else [[seen.low], [seen.high]]
            known: dict[ir.Value | None, Array] = {value: np.array(ends)}
            for part in parts:
                known[part.outputs[0]] = mapped = np.asarray(evaluated(part, known, value))
            histogram = None
            if site.quanter and site.quanter.needs_histogram:
                histogram = Histogram.of(np.linspace(mapped.min(), mapped.max(), 1024, dtype="f"))
            yield SetRange(site.tensor, mapped.min(), mapped.max(), histogram)


def _find_activation_rewrites(draft: Draft) -> Iterator[Canonicalize]:
    """Yield a rewrite for the longest elementwise function after each convolution's result."""
    resolver = Resolver(draft.config, draft.graph.scopes)
    after_convolution: set[ir.Node] = set()
    taken: set[ir.Node] = set()
    for node in draft.graph.graph:
        is_product = node.op_type in ("Gemm", "MatMul")
        is_fed = not is_product and not after_convolution.isdisjoint(node.predecessors())
        if not (is_fed or node.op_type == "Conv") or not node.outputs:
            continue
        after_convolution.add(node)
        if (layout_of(node.outputs[0]) or (0, 0))[0] < 3:
            continue
        curves = [
            curve
            for curve in curves_from(node.outputs[0])
            if taken.isdisjoint(curve.nodes)
            # A compiler merges such nodes into the layer before, whatever their form.
            and not any(map(draft.target.fuses, curve.nodes))
            and _rules_allow_merging(resolver, curve.nodes)
        ]
        if draft.placement.reach.trains:
            curves = [x for x in curves if _keeps_form_in_training(x, curves)]
        for name, form in FORMS.items():
            fitting = list(filter(form.fits, curves))
            has_own_kernel = name == "prelu" and "PRelu" in draft.target.kernels
            if (
                fitting
                and not has_own_kernel
                and form.kernel in draft.target.kernels
                and _helps(draft, name, fitting[-1])
            ):
                taken.update(fitting[-1].nodes)
                yield Canonicalize(name, [*map(name_of, fitting[-1].nodes)])
                break


def _helps(draft: Draft, form: str, curve: Curve) -> bool:
    if form == "nothing":  # QAT may move constants that are an identity so far.
        return not draft.placement.reach.trains
    # One scalar operator that has a kernel already is faster than an affine for each channel.
    is_fast = len(curve.nodes) == 1 and curve.nodes[0].name not in draft.plan.float_layers
    return form != "affine" or not is_fast


def _keeps_form_in_training(curve: Curve, curves: Sequence[Curve]) -> bool:
    """Whether the function keeps its form when training moves the constants in it.

    A learnable `1 * x + 0` beside an activation, or a PReLU of slope 1, is a no-op only so far.
    """
    if curve.affine():
        return all(node.op_type in _LINEAR for node in curve.nodes)
    shorter = [x for x in curves if len(x.nodes) < len(curve.nodes)]
    return not any(curve.equals(x.values) or x.equals(GRID) for x in shorter)


def _rules_allow_merging(resolver: Resolver, nodes: Sequence[ir.Node]) -> bool:
    """Whether the rules let the nodes merge into the last, and none targets one of its inputs."""
    rule = resolver(name_of(nodes[-1]))
    are_merged = all(rules_allow_merge(resolver, nodes[-1], guest) for guest in nodes[:-1])
    return are_merged and not rule.forced and rule.setting.activation is not None
