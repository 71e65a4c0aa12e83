"""Chooses the nodes that run in integers.

Weighted layers do whenever their rules allow. Any other operator does only inside a region: its
inputs are integers anyway, and something after it wants integers. That keeps masks, a transformer's
residual stream and a detector's decoding in float without recognising any of them.
"""

import math
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, replace

import onnx_ir as ir

from eightfold.config.resolution import Resolution, Resolver
from eightfold.config.settings import Settings
from eightfold.graph.control_flow import Body, bodies_of, owner_name, repeats
from eightfold.graph.editing import (
    clamp_bounds,
    clamped_output,
    name_of,
    operand,
    operator_of,
    sole_consumer,
)
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.folding import rules_allow_merge
from eightfold.graph.states import is_cell_update
from eightfold.graph.weights import RECURRENT, Weights
from eightfold.placement.operators import (
    Role,
    activations,
    decodes_bins,
    generates_tokens,
    has_frames,
    has_plain_operands,
    is_residual,
    is_transformer,
    normalizes_joined_branches,
    operator_for,
)
from eightfold.placement.positions import position_products
from eightfold.placement.target import Target
from eightfold.plan import FASTER_IN_FLOAT, Origin
from eightfold.quanters import AUTO, Auto, Dynamic, PerToken
from eightfold.quanters.observers import AutoDynamic

# These gates have a known output range, so a squeeze-excite gate is always safe to quantize.
_GATES = ("HardSigmoid", "Sigmoid")
_NO_TOKENS = "only a matrix product or a 1-D convolution can have a range for each token"


@dataclass(frozen=True)
class Reach:
    """Where a quantizer can be put: everywhere, unless the model `trains` in its own framework.

    Attributes:
        output: Whether one can round a tensor for all its readers.
        edge: Whether one can round one input of a node.
        weight: Whether one can round a node's weights.
        attention: In training, whether a product of attention can be simulated in integers.
    """

    trains: bool = False
    output: Callable[[ir.Value], bool] = lambda value: True
    edge: Callable[[ir.Node, int], bool] = lambda node, index: True
    weight: Callable[[ir.Node], bool] = lambda node: True
    attention: Callable[[ir.Node], bool] = lambda node: False

    def allows_fold(self, host: ir.Node, guest: ir.Node) -> bool:
        """Whether a quantizer can still go on the host's output once `guest` is folded into it."""
        if guest.op_type == "Pad" or not self.output(host.outputs[0]):
            return True
        return self.output(clamped_output(guest)) or self.output(guest.outputs[0])

    def after_rewrites(self, graph: FloatGraph) -> "Reach":
        """This reach, plus the nodes that rewrites added, which get their sites after training."""
        if not self.trains:
            return self

        def edge(node: ir.Node, index: int) -> bool:
            is_rewired = graph.moved_edges.get((name_of(node), index)) == ()
            return graph.role_of(node) == "part" or (self.edge(node, index) and not is_rewired)

        def output(value: ir.Value) -> bool:
            return graph.role_of(value.producer()) == "part" or self.output(value)

        return replace(self, output=output, edge=edge)


class Regions:
    """Decides, on construction, which nodes run in integers and which get quantized weights.

    Attributes:
        weighted: The nodes whose weights are quantized.
        integer: The nodes that run in integers.
        reasons: Why a rule or a limit left a node out, by its name.
        pinned: The names of the nodes that a rule keeps out of integer kernels.
    """

    def __init__(
        self,
        source: FloatGraph,
        config: Settings,
        target: Target,
        reach: Reach,
        faster_in_float: Collection[str] = (),
    ) -> None:
        graph, resolver = source.graph, Resolver(config, source.scopes)
        self.source, self.graph, self.resolver = source, graph, resolver
        self.target, self.reach = target, reach.after_rewrites(source)
        # Where no float is allowed, a state needs 16 bits, or its errors would build up.
        cells = (x for x in graph if is_cell_update(x) and not source.role_of(x))
        self._is_wide = target.integers_only and (bool(source.states) or any(cells))
        self.rules = {node: self._resolve_node_rule(node) for node in graph}
        self.weighted: dict[ir.Node, list[Weights]] = {}
        self.integer: set[ir.Node] = set()
        self.reasons: dict[str, str] = {}
        self.pinned: set[str] = set()
        self._without_tokens: set[ir.Node] = set()
        is_ort_model = any(node.domain == "com.microsoft" for node in graph.all_nodes())
        self._has_contrib_ops = target.contrib_ops and (config.contrib_ops or is_ort_model)
        bodies, self._positional = bodies_of(graph), position_products(graph)
        if target.takes_dynamic and not reach.trains:
            self._round_by_token()
        if target.dynamic_transformers and not reach.trains and is_transformer(graph):
            self._prefer_dynamic_ranges()
        for node in graph:
            if source.role_of(node) == "helper":
                self.reasons[name_of(node)] = source.edits[name_of(node)].reason
            elif repeats(bodies[node]) or node.name in source.uncalibrated:
                self._make_dynamic_or_float(node, bodies[node])
            else:
                self._set_precision_by_rule(node)
            if node.name in faster_in_float:
                self.integer.discard(node)
                self.reasons[name_of(node)] = FASTER_IN_FLOAT
        for node in self._without_tokens & self.weighted.keys():
            self.reasons[name_of(node)] = _NO_TOKENS
        self._select_integer_candidates(self._find_integer_candidates())

    def result_of(self, node: ir.Node) -> ir.Value:
        """The node's output, or that of the Relu or Clip that it absorbs."""
        clamp = sole_consumer(node.outputs[0])
        absorbs = clamp and clamp_bounds(clamp) and rules_allow_merge(self.resolver, node, clamp)
        moves_only = operator_for(node).role is Role.PASSES
        return clamp.outputs[0] if clamp and absorbs and not moves_only else node.outputs[0]

    def is_dynamic(self, node: ir.Node) -> bool:
        return isinstance(self.rules[node].activation(0), Dynamic)

    def is_fused(self, node: ir.Node) -> bool:
        """Whether the target merges this node into its neighbours, with no Q/DQ of its own."""
        if node in self.integer or not self.target.fuses(node):
            return False
        return node.op_type in ("Add", "Mul") or not self.target.kernel(node)

    def _resolve_node_rule(self, node: ir.Node) -> Resolution:
        """The node's rule. One that targeted an input covers all the inputs of a rewritten node."""
        rule, role = self.resolver(name_of(node)), self.source.role_of(node)
        if (
            (self._is_wide or role == "step")
            and rule.setting.activation == AUTO
            and rule.origin is Origin.GLOBAL
        ):
            rule = replace(rule, setting=replace(rule.setting, activation=Auto(bits=16)))
        if role == "recast" and rule.forced:
            return replace(rule, forced=frozenset(activations(node)))
        return replace(rule, forced_only=False) if role == "part" else rule

    def _round_by_token(self) -> None:
        """Make `PerToken` the default of a language model, and keep it to the products it fits."""
        by_default = generates_tokens(self.graph) and not self.resolver.config.integer_io
        for node, rule in self.rules.items():
            quanter = rule.setting.activation
            is_default = rule.origin is Origin.GLOBAL and quanter in (AUTO, Dynamic())
            if isinstance(quanter, PerToken) or (by_default and is_default):
                is_product = node.op_type in ("Gemm", "MatMul") and Weights.of(node)
                fits = is_product and not node.attributes.get_int("transA", 0)
                if fits or (quanter == PerToken() and has_frames(node)):
                    quanter = quanter if isinstance(quanter, PerToken) else PerToken()
                elif Weights.all_of(node) and node.op_type != "Gather":
                    quanter = None
                    self._without_tokens.add(node)
                elif not isinstance(quanter, PerToken):
                    quanter = Dynamic()  # Nothing between the products may get a fixed range.
                self.rules[node] = replace(rule, setting=replace(rule.setting, activation=quanter))

    def _prefer_dynamic_ranges(self) -> None:
        for node, rule in self.rules.items():
            is_product = node.op_type in ("Gemm", "MatMul") and Weights.of(node)
            is_original = self.source.role_of(node) is None
            if is_product and is_original and rule.setting.activation == AUTO:
                setting = replace(rule.setting, activation=AutoDynamic())
                self.rules[node] = replace(rule, setting=setting)

    def _make_dynamic_or_float(self, node: ir.Node, body: Body) -> None:
        """Make an uncalibrated product dynamic. Convolutions stay float, as dynamic is slower."""
        rule = self.rules[node]
        if rule.setting.activation is None or self.is_dynamic(node):
            self._set_precision_by_rule(node)
            return
        is_product = Weights.of(node) and node.op_type in ("Gemm", "MatMul")
        has_kernel = is_product or (node.op_type in RECURRENT and self.target.dynamic_recurrence)
        quanter = Dynamic() if has_kernel and self.target.takes_dynamic else None
        self.rules[node] = replace(rule, setting=replace(rule.setting, activation=quanter))
        self._set_precision_by_rule(node)
        if rule.setting.weight and (node in self.weighted or not Weights.all_of(node)):
            where = "does not see inside" if repeats(body) else "never took its branch of"
            why = f"{where} {owner_name(body)}" if body else "never took a branch that feeds it"
            self.reasons[name_of(node)] = f"calibration {why}"
            self.pinned.discard(name_of(node))

    def _set_precision_by_rule(self, node: ir.Node) -> None:
        rule, name, inputs = self.rules[node], name_of(node), activations(node)
        if (
            node in self._positional
            and not self.target.fixed_sizes
            and not (rule.singled_out or rule.forced)
        ):
            self.reasons[name] = "it computes positions, which a longer input takes past any range"
            return
        stays_float = decodes_bins(node) and "Softmax" not in self.target.kernels
        if stays_float and not (rule.singled_out or rule.forced):
            self.reasons[name] = "it decodes a box's sides, which need more than 8 bits"
            return
        kernel = self.target.kernel(node)
        is_allowed = bool(inputs) and all(rule.activation(index) for index in inputs)
        if weights := Weights.all_of(node):
            if why := self._why_weights_stay_float(weights):
                self.reasons[name] = why
            else:
                self.weighted[node] = weights
            if kernel and is_allowed and not why:
                self.integer.add(node)
            elif is_allowed and not why and self._has_recurrent_kernel(node):
                dynamic = replace(rule.setting, activation=Dynamic())
                self.rules[node] = replace(
                    rule, setting=dynamic, forced=frozenset([0]), forced_only=True
                )
                self.integer.add(node)
        elif kernel and is_allowed and has_plain_operands(node, kernel.constants):
            is_attention = operator_for(node).role is Role.WEIGHTED and self.target.attention
            before = next(iter(inputs.values())).producer()
            is_absorbed = (
                before in self.integer and before and self.result_of(before) in node.outputs
            )
            stands_alone = (
                kernel.standalone and self._is_quantizable(node, inputs) and not is_absorbed
            )
            if rule.forced >= set(inputs) or is_attention or stands_alone:
                self.integer.add(node)
        if (inputs and not is_allowed) or (weights and not rule.setting.weight):
            self.reasons[name] = f"kept in float by the rule: {rule.rule}"
            if operator_of(node) in self.target.kernels and (weights or rule.layer):
                self.pinned.add(name)

    def _has_recurrent_kernel(self, node: ir.Node) -> bool:
        if self.target.dynamic_recurrence:
            return node.op_type in RECURRENT
        is_plain_lstm = node.op_type == "LSTM" and not node.attributes.get_int("layout", 0)
        return self._has_contrib_ops and is_plain_lstm

    def _why_weights_stay_float(self, weights: list[Weights]) -> str:
        rule = self.rules[node := weights[0].node]
        is_grouped_transpose = node.op_type == "ConvTranspose" and weights[0].groups > 1
        size = sum(math.prod(each.shape) for each in weights)
        is_small = size < self.resolver.config.min_weight_elements
        quanter = rule.setting.weight
        obstacles = {
            "its rule keeps its weights in float": quanter is None,
            "it has fewer weights than min_weight_elements": is_small and not rule.singled_out,
            "the target has no integer kernel for a grouped ConvTranspose": is_grouped_transpose
            and not self.target.grouped_transposes,
            "the target cannot look up rows in a table of integers": node.op_type == "Gather"
            and not self.target.embeddings,
            "the target reads a recurrent layer's weights only as floats": node.op_type in RECURRENT
            and not self.target.folds_weights,
            "blocks are for MatMul weights only": quanter
            and quanter.block_size
            and not isinstance(quanter, Auto)
            and node.op_type not in ("Gemm", "MatMul"),
            "training cannot reach its weights": not self.reach.weight(node),
        }
        return next((why for why, applies in obstacles.items() if applies), "")

    def _find_integer_candidates(self) -> set[ir.Node]:
        """Forward sweep: the nodes that could run in integers, as their inputs already are."""
        seeds = [node for node in self.integer if not self.is_dynamic(node)]
        read = {value for node in seeds for value in activations(node).values()}
        made: set[ir.Value] = set()
        candidates = set()
        for node in self.graph:
            inputs = activations(node)
            is_fed = bool(inputs) and all(v in made or v in read for v in inputs.values())
            if node in self.integer:
                if not (self._starts_float_stream(node) or self.is_dynamic(node)):
                    made.add(self.result_of(node))
            elif self.is_fused(node):
                made.update(node.outputs if is_fed or node.op_type in _GATES else ())
            elif is_fed and self._may_join_integer_region(node, made):
                candidates.add(node)
                made.update([self.result_of(node), *node.outputs[1:]])
        return candidates

    def _starts_float_stream(self, node: ir.Node) -> bool:
        """Whether a layer's result stays float: transformers and vocoders need its precision."""
        weights, kernel = Weights.of(node), self.target.kernel(node)
        upsamples_sound = node.op_type == "ConvTranspose" and weights and len(weights.shape) == 3
        is_free = kernel is not None and kernel.output == "optional"
        is_product = node.op_type == "MatMul" and not self.target.integers_only
        return is_product or bool(upsamples_sound and is_free)

    def _may_join_integer_region(self, node: ir.Node, made: set[ir.Value]) -> bool:
        role = operator_for(node).role
        if role is Role.WEIGHTED or name_of(node) in self.reasons or self.is_dynamic(node):
            return False
        kernel = self.target.kernel(node)
        if not kernel or not has_plain_operands(node, kernel.constants):
            return False
        writes_codes = self.target.writes_codes(node)
        # A gate's own affine only undoes the smoothing of its input, and magnifies nothing.
        is_smoothed = ("tensor", operand(node).name) in self.source.smoothing
        undoes_smoothing = is_smoothed and self.source.role_of(node)
        if writes_codes and normalizes_joined_branches(node) and not undoes_smoothing:
            return False
        needs_site = [i for i, v in activations(node).items() if not (writes_codes and v in made)]
        is_reachable = self._is_quantizable(node, needs_site)
        if not is_reachable:
            self.reasons[name_of(node)] = "training cannot reach its inputs or its output"
        return is_reachable

    def _is_quantizable(self, node: ir.Node, inputs: Iterable[int]) -> bool:
        """Whether quantizers can go on these inputs, and on the result if that needs one."""
        needs_result = self.target.writes_codes(node) and operator_for(node).role is not Role.PASSES
        has_result = not needs_result or self.reach.output(self.result_of(node))
        return has_result and all(self.reach.edge(node, index) for index in inputs)

    def _select_integer_candidates(self, candidates: set[ir.Node]) -> None:
        """Backward sweep: make integer the candidates whose output an integer node reads."""
        wanted: set[ir.Value] = set()
        before_layer: set[ir.Value | None] = set()
        for node in reversed(self.graph):
            is_wanted = any(value in wanted for value in (self.result_of(node), *node.outputs))
            has_layer_after = any(value in before_layer for value in node.outputs)
            if node in candidates and (is_wanted or (has_layer_after and is_residual(node))):
                self.integer.add(node)
            is_reader = node in self.integer and not self.is_dynamic(node)
            if is_reader or (is_wanted and self.is_fused(node)):
                wanted.update(activations(node).values())
            if has_layer_after or node in self.weighted:
                before_layer.update(node.inputs)
