"""Spells activations, and the arithmetic between layers, with operators that have integer kernels.

    hard-swish   x * HardSigmoid(x)
    PReLU        x + Relu((slope - 1) * x), or LeakyRelu where all the slopes are equal
    a * x + b    BatchNormalization, or nothing where it changes nothing

The last node of the old spelling keeps its name and its result. This runs before calibration.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from eightfold.algorithms.affines import make_affine, new_affine, recast
from eightfold.arithmetic import Array
from eightfold.calibration.collect import Calibration
from eightfold.config.resolution import Resolver
from eightfold.graph.curves import Curve, curves_from, evaluated, layout_of
from eightfold.graph.editing import name_of, operand, values_by_name
from eightfold.graph.float_graph import FloatGraph, Fold
from eightfold.graph.folding import rules_allow_merge
from eightfold.passes import Draft, Rewriter
from eightfold.placement.place import place
from eightfold.statistics import Histogram

_PARTS = ("gate", "negative", "rectified", "sloped")
"""The roles of the nodes that a spelling adds, each named `<last node>/<role>`."""


def _hard_swish(rewriter: Rewriter, curve: Curve) -> None:
    host, x = curve.nodes[-1], curve.source
    gate = rewriter.add("HardSigmoid", [x], f"{host.name}/gate", alpha=1 / 6, beta=0.5)
    gate.type, gate.shape = x.type, x.shape
    recast(host, "Mul", [x, gate])


def _leaky(rewriter: Rewriter, curve: Curve) -> None:
    recast(curve.nodes[-1], "LeakyRelu", [curve.source], alpha=float(_slopes(curve)[0]))


def _prelu(rewriter: Rewriter, curve: Curve) -> None:
    """A slope above one needs a step more, since what it adds to `x` is negative."""
    host, x, slopes = curve.nodes[-1], curve.source, _slopes(curve)
    is_steep = slopes.max() > 1
    negative = new_affine(rewriter, x, f"{host.name}/negative", -1 if is_steep else slopes - 1)
    part = rewriter.add("Relu", [negative], f"{host.name}/rectified")
    part.type, part.shape = negative.type, negative.shape
    if is_steep:
        part = new_affine(rewriter, part, f"{host.name}/sloped", 1 - slopes)
    recast(host, "Add", [x, part])


def _affine(rewriter: Rewriter, curve: Curve) -> None:
    line = curve.line()
    assert line is not None
    make_affine(rewriter, curve.nodes[-1], curve.source, *line)


def _nothing(rewriter: Rewriter, curve: Curve) -> None:
    curve.result.replace_all_uses_with(curve.source)
    rewriter.graph.remove(curve.nodes[-1], safe=True)


def _slopes(curve: Curve) -> Array:
    slopes = curve.slopes()
    return np.zeros(1) if slopes is None else slopes


def _is_long_hard_swish(curve: Curve) -> bool:
    return len(curve.nodes) > 2 and curve.is_hard_swish()


def _is_prelu(curve: Curve) -> bool:
    is_bent = _slopes(curve).any() and curve.line() is None
    return bool(is_bent and [node.op_type for node in curve.nodes] != ["LeakyRelu"])


def _changes_nothing(curve: Curve) -> bool:
    line = curve.line()
    is_identity = line and (line[0] == 1).all() and not line[1].any()
    return bool(is_identity and not curve.result.is_graph_output())


def _is_affine(curve: Curve) -> bool:
    return len(curve.nodes) > (curve.nodes[0].op_type == "BatchNormalization") and bool(
        curve.line()
    )


@dataclass(frozen=True)
class _Spelling:
    """It applies where the target has `kernel`. If `in_float`, it is the faster one there too."""

    fits: Callable[[Curve], bool]
    write: Callable[[Rewriter, Curve], None]
    kernel: str
    in_float: bool = False


# Files hold these names, so they never change. The first one that fits is taken.
_SPELLINGS = {
    "hard_swish": _Spelling(_is_long_hard_swish, _hard_swish, "HardSigmoid", in_float=True),
    "leaky": _Spelling(lambda c: _is_prelu(c) and not np.ptp(_slopes(c)), _leaky, "LeakyRelu"),
    "prelu": _Spelling(_is_prelu, _prelu, "BatchNormalization"),
    "nothing": _Spelling(_changes_nothing, _nothing, "Mul", in_float=True),
    "affine": _Spelling(_is_affine, _affine, "BatchNormalization"),
}

_Found = tuple[str, str, list[str]]
"""The names of a spelling, of the tensor that it starts at, and of the nodes that it replaces."""


def respell(draft: Draft) -> Draft:
    """Take each spelling that brings its nodes into integers, and place the sites again."""
    found = list(_candidates(draft))
    while found:
        graph = _respelled(draft.graph, found)
        plan = place(graph, Resolver(draft.config, graph.scopes), draft.target)
        floats = plan.float_layers
        kept = [
            (form, source, nodes)
            for form, source, nodes in found
            if _SPELLINGS[form].in_float or nodes[-1] not in floats
        ]
        if kept == found:
            return replace(draft, graph=graph, plan=plan)
        found = kept
    return draft


def spell(rewriter: Rewriter, form: str, nodes: list[str]) -> None:
    """Replace the curve that `nodes` make."""
    rewriter.note("spell", form=form, nodes=nodes)
    old = [rewriter.nodes[name] for name in nodes]
    source = next(value for value in old[0].inputs if value and value.const_value is None)
    (curve,) = (curve for curve in curves_from(source) if {*curve.nodes} == {*old})
    _SPELLINGS[form].write(rewriter, curve)
    rewriter.graph.remove(old[:-1], safe=True)


def inherit_scopes(graph: FloatGraph) -> None:
    """The rules for a node govern the parts that it was spelled with, too."""
    for name in map(name_of, graph.graph):
        host, _, role = name.rpartition("/")
        if role in _PARTS and name not in graph.scopes and host in graph.scopes:
            graph.scopes[name] = graph.scopes[host]


def describe_new_tensors(draft: Draft, calibration: Calibration) -> Draft:
    """Saved statistics know only the source's tensors. The parts are monotonic in those."""
    statistics, values = draft.statistics.copy(), values_by_name(draft.graph.graph)
    for site in draft.plan.sites:
        value, steps = values.get(site.tensor), list[ir.Node]()
        while value and value.name not in statistics.extremes and (node := _part_before(value)):
            value, steps = operand(node), [node, *steps]
        if value and steps:
            seen, channels = statistics[name_of(value)], statistics.channels.get(name_of(value))
            ends = [channels.lows[0], channels.highs[0]] if channels else [[seen.low], [seen.high]]
            known: dict[ir.Value | None, Array] = {value: np.array(ends)}
            for step in steps:
                known[step.outputs[0]] = mapped = np.asarray(evaluated(step, known, value))
            statistics.set_range(site.tensor, mapped.min(), mapped.max())
            if site.quanter and site.quanter.needs_histogram:
                evenly = np.linspace(mapped.min(), mapped.max(), 1024, dtype=np.float32)
                statistics.histograms[site.tensor] = Histogram.of(evenly)
    return replace(draft, statistics=statistics)


def _part_before(value: ir.Value) -> ir.Node | None:
    node = value.producer()
    is_part = node and node.op_type in ("BatchNormalization", "HardSigmoid", "Relu")
    return node if node and is_part and name_of(node).rpartition("/")[2] in _PARTS else None


def _candidates(draft: Draft) -> Iterator[_Found]:
    resolver, target = Resolver(draft.config, draft.graph.scopes), draft.target
    after_convolution: set[ir.Node] = set()
    taken: set[ir.Node] = set()
    for node in draft.graph.graph:
        is_fed = node.op_type not in ("Gemm", "MatMul") and after_convolution & {
            *node.predecessors()
        }
        if not (is_fed or node.op_type == "Conv") or not node.outputs:
            continue
        after_convolution.add(node)
        source = node.outputs[0]
        if (layout_of(source) or (0, 0))[0] < 3:
            continue
        curves = [
            curve
            for curve in curves_from(source)
            if taken.isdisjoint(curve.nodes)
            # A compiler merges such nodes into the layer before, however they are spelled.
            and not any(map(target.fuses, curve.nodes))
            and _rules_allow(resolver, curve.nodes)
        ]
        for form, spelling in _SPELLINGS.items():
            fitting = list(filter(spelling.fits, curves))
            if fitting and spelling.kernel in target.kernels and _is_slow(draft, form, fitting[-1]):
                taken.update(nodes := fitting[-1].nodes)
                yield form, name_of(source), [name_of(each) for each in nodes]
                break


def _is_slow(draft: Draft, form: str, curve: Curve) -> bool:
    """One scalar step that has a kernel already is faster than a step for each channel."""
    return (
        form != "affine" or len(curve.nodes) > 1 or curve.nodes[0].name in draft.plan.float_layers
    )


def _rules_allow(resolver: Resolver, nodes: Sequence[ir.Node]) -> bool:
    """Whether the last node may stand for them all, and no rule picks among its inputs."""
    rule = resolver(name_of(nodes[-1]))
    are_merged = all(rules_allow_merge(resolver, nodes[-1], guest) for guest in nodes[:-1])
    return are_merged and not rule.forced and rule.setting.activation is not None


def _respelled(original: FloatGraph, found: Sequence[_Found]) -> FloatGraph:
    graph = original.copy()
    rewriter = Rewriter(graph)
    for form, _, nodes in found:
        gone, host = (nodes, "") if form == "nothing" else (nodes[:-1], nodes[-1])
        host = host or name_of(next(iter(rewriter.nodes[nodes[0]].predecessors())))
        graph.folds |= {name: Fold(host, rewriter.nodes[name].op_type) for name in gone}
        spell(rewriter, form, nodes)
    rewriter.finish()
    inherit_scopes(graph)
    return graph
