"""What `inspect` shows: a row for each layer of our own files, float models and foreign files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import onnx_ir as ir

from eightfold import pipeline, stages
from eightfold.backends.kernels import LAYER_OPERATORS, has_weights, onnxruntime_kernels
from eightfold.config import QuantConfig
from eightfold.graph.editing import constant_of, input_of, name_of, operand
from eightfold.graph.qdq.reader import stored_plan
from eightfold.models import is_qat, open_float, open_onnx
from eightfold.plan import Plan, Site

_QUANTIZED_LAYERS = (
    "QLinear",
    "QGemm",
    "QAttention",
    "DynamicQuantizeLSTM",
    "DynamicQuantizeMatMul",
)
_QUANTIZED_SUFFIXES = ("Integer", "IntegerToFloat", "NBits")


@dataclass(frozen=True)
class Row:
    """One layer. `inputs` and `weights` are formats, and empty where nothing is rounded."""

    name: str
    op_type: str
    status: str
    inputs: str = ""
    weights: str = ""
    rule: str = ""
    reason: str = ""


@dataclass(frozen=True)
class Inspection:
    kind: Literal["eightfold", "float", "foreign"]
    target: str
    layers: list[Row]


def inspect_model(model: Any, config: QuantConfig) -> Inspection:
    """`model` is what `inputs.open_model` gave. `config` matters only for a float model."""
    if is_qat(model):
        model = pipeline.open_quantized(model)
    elif isinstance(model, Path):
        model = open_onnx(model)
    if isinstance(model, ir.Model):
        if plan := stored_plan(model):
            return Inspection("eightfold", plan.target, list(_planned_rows(plan, model.graph)))
        if any(
            n.op_type == "DequantizeLinear" or _is_quantized(n) for n in model.graph.all_nodes()
        ):
            return Inspection("foreign", "onnxruntime", list(_foreign_rows(model)))
    draft = stages.decide(open_float(model), config)
    return Inspection(
        "float", draft.plan.target, list(_planned_rows(draft.plan, draft.graph.graph))
    )


def _planned_rows(plan: Plan, graph: ir.Graph) -> Iterator[Row]:
    nodes = {node.name: node for node in graph.all_nodes()}
    for layer in plan.layers:
        node = nodes.get(layer.name)
        edges = enumerate(node.inputs if node and layer.status != "float" else ())
        read = [plan.site_for((layer.name, index), _source(value)) for index, value in edges]
        sites = [site for site in read if site]
        weight = plan.weight_site(layer.name)
        yield Row(
            layer.name,
            layer.op_type,
            layer.status,
            inputs=_formats(site for site in sites if site.kind != "weight"),
            weights=_formats([weight] if weight else []),
            rule=", ".join(sorted({s.rule for s in sites if s.layer == layer.name} - {"global"})),
            reason=layer.reason,
        )


def _formats(sites: Iterable[Site]) -> str:
    return "; ".join(dict.fromkeys(str(site.format) for site in sites))


def _source(value: ir.Value | None) -> str | None:
    """The name of the tensor as the plan knows it, before the emitter rounded it."""
    if value is not None and (node := _dequantizer(value)):
        value = operand(node)
        while (step := value.producer()) and step.op_type in ("Clip", "QuantizeLinear"):
            value = operand(step)
            if step.op_type == "QuantizeLinear":
                break
    return None if value is None else value.name


def _foreign_rows(model: ir.Model) -> Iterator[Row]:
    in_float = set(onnxruntime_kernels(model).float_layers)
    for node in model.graph.all_nodes():
        name = name_of(node)
        if _is_quantized(node):
            yield Row(name, node.op_type, "partial" if "NBits" in node.op_type else "integer")
        elif node.op_type in LAYER_OPERATORS and has_weights(node):
            inputs, weights = (_stored_format(value) for value in node.inputs[:2])
            if name not in in_float:
                status, reason = "integer", ""
            elif inputs and weights:
                status, reason = "partial", "the runtime did not fuse it"
            elif inputs or weights:
                status = "partial"
                reason = f"only its {'inputs' if inputs else 'weights'} are quantized"
            else:
                status, reason = "float", "it has no Q/DQ"
            yield Row(name, node.op_type, status, inputs, weights, reason=reason)


def _stored_format(value: ir.Value | None) -> str:
    node = None if value is None else _dequantizer(value)
    if node is None:
        return ""
    types = (given.dtype for given in (input_of(node, 2), operand(node)) if given is not None)
    scale = constant_of(operand(node, 1))
    name = next((dtype.name.lower() for dtype in types if dtype), "integer")
    return f"{name} per channel" if scale is not None and scale.size > 1 else name


def _dequantizer(value: ir.Value) -> ir.Node | None:
    node = value.producer()
    return node if node and node.op_type == "DequantizeLinear" else None


def _is_quantized(node: ir.Node) -> bool:
    return node.op_type.startswith(_QUANTIZED_LAYERS) or node.op_type.endswith(_QUANTIZED_SUFFIXES)
