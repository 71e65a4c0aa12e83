"""What `inspect` shows: a row for each layer of our own files, float models and foreign files."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import onnx_ir as ir

from eightfold.api import convert
from eightfold.backends import artifact_of, is_quantized
from eightfold.backends.base import LAYER_OPERATORS, Artifact, has_weights
from eightfold.config.settings import Settings
from eightfold.evaluate.summary import named_operators as named_operators
from eightfold.frontends import is_qat
from eightfold.frontends.signatures import several_in, split, within
from eightfold.frontends.tflite import Signature
from eightfold.graph.editing import name_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.qdq.reader import QdqNode, quantized_kind, unquantized
from eightfold.job import Job
from eightfold.pipeline import Pipeline
from eightfold.placement.place import NothingToQuantizeError
from eightfold.plan import Origin, Plan, Site
from eightfold.quant_config import QuantConfig


@dataclass(frozen=True)
class Row:
    """One layer. `inputs` and `weights` are formats, and empty where nothing is quantized."""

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
    outside_xnnpack: dict[str, str] = field(default_factory=dict)


def inspect_model(model: Any, config: QuantConfig) -> Inspection:
    """Inspect a path or a framework's model. `config` matters only for a float model."""
    if signatures := several_in(model):
        return _inspect_signatures(signatures, config)
    subject = Job(model, None).only()
    opened = subject.model
    if is_qat(opened):
        return _inspect_quantized_file(convert(opened).artifact)
    if isinstance(opened, ir.Model) and is_quantized(opened):
        return _inspect_quantized_file(artifact_of(opened))
    return _inspect_float_model(subject.graph, config)


def _inspect_quantized_file(artifact: Artifact) -> Inspection:
    plan, graph = artifact.plan, artifact.as_qdq().graph
    rows = list(_layer_rows_from_plan(plan, graph) if plan else _rows_from_foreign_file(artifact))
    target = artifact.backend.target.name
    # A file for microcontrollers has no plan, but only Eightfold marks a file as being one.
    is_ours = plan or artifact.backend.writes_arrays
    return Inspection("eightfold" if is_ours else "foreign", target, rows, artifact.undelegated())


def _inspect_float_model(graph: FloatGraph, config: Settings) -> Inspection:
    draft = Pipeline(graph).placed(config)
    rows = list(_layer_rows_from_plan(draft.plan, draft.graph.graph))
    return Inspection("float", draft.plan.target, rows)


def _inspect_signatures(signatures: Mapping[str, Signature], config: QuantConfig) -> Inspection:
    """The rows of every signature that has any to show, each named `key/layer`."""
    found = {}
    if next(iter(signatures.values())).is_in_quantized_file:
        for key, signature in signatures.items():
            with within(key):
                found[key] = _inspect_quantized_file(artifact_of(signature.lifted))
    else:
        for key, part in split(signatures, None, config).items():
            with within(key), suppress(NothingToQuantizeError):
                if part.has_weights:
                    found[key] = _inspect_float_model(part.graph, part.config)
    rows = [replace(row, name=f"{key}/{row.name}") for key, x in found.items() for row in x.layers]
    outside = {
        f"{key}/{k}": kind for key, x in found.items() for k, kind in x.outside_xnnpack.items()
    }
    first = min(
        found.values(),
        key=lambda x: x.kind != "eightfold",
        default=Inspection("float", config.target, []),
    )
    return replace(first, layers=rows, outside_xnnpack=outside)


def _layer_rows_from_plan(plan: Plan, graph: ir.Graph) -> Iterator[Row]:
    nodes = {node.name: node for node in graph.all_nodes()}
    for layer in plan.layers:
        node = nodes.get(layer.name)
        edges = enumerate(node.inputs if node and layer.status != "float" else ())
        read = [plan.site_for((layer.name, i), unquantized(x).name) for i, x in edges if x]
        sites = [site for site in read if site]
        ruled = [site for site in sites if site.origin is not Origin.GLOBAL]
        weight = plan.weight_site(layer.name)
        yield Row(
            layer.name,
            layer.op_type,
            layer.status,
            inputs=_describe_site_formats(site for site in sites if site.kind != "weight"),
            weights=_describe_site_formats([weight] if weight else []),
            rule=", ".join(sorted({s.rule for s in ruled if s.layer == layer.name})),
            reason=layer.reason,
        )


def _describe_site_formats(sites: Iterable[Site]) -> str:
    return "; ".join(dict.fromkeys(str(site.format) for site in sites))


def _rows_from_foreign_file(artifact: Artifact) -> Iterator[Row]:
    in_float = set(artifact.kernels().float_layers)
    for node in artifact.as_qdq().graph.all_nodes():
        name = name_of(node)
        if (kind := quantized_kind(node)) in ("integer", "weights"):
            yield Row(name, node.op_type, "partial" if kind == "weights" else "integer")
        elif node.op_type in LAYER_OPERATORS and has_weights(node):
            inputs, weights = (_describe_qdq_format(value) for value in node.inputs[:2])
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


def _describe_qdq_format(value: ir.Value | None) -> str:
    if (dq := QdqNode.feeding(value)) is None:
        return ""
    name = dq.code_type.name.lower() if dq.code_type else "integer"
    return f"{name} per channel" if dq.has_many_scales else name
