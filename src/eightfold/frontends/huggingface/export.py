"""Exports a model through `transformers.exporters`, with the names that its clients expect."""

import inspect
import io
import re
from collections.abc import Mapping
from contextlib import redirect_stdout
from typing import Any

import onnx_ir as ir
import torch
from transformers import DynamicCache, EncoderDecoderCache
from transformers.exporters import OnnxConfig, OnnxExporter
from transformers.modeling_outputs import BaseModelOutput

from eightfold.errors import ModelError
from eightfold.evaluate.generation import ENCODER_MASK, ENCODER_STATES, PAST, PRESENT
from eightfold.frontends.huggingface.loading import quiet
from eightfold.frontends.huggingface.merging import merged
from eightfold.frontends.huggingface.samples import Sample
from eightfold.frontends.torch.export import detach, silenced
from eightfold.graph.editing import Editor, name_of
from eightfold.graph.exported_transformers import divide_by_roots, share_grouped_heads
from eightfold.graph.float_graph import MODULE_PATHS
from eightfold.graph.plain_forms import make_plain
from eightfold.graph.simplify import normalized
from eightfold.graph.storage import name_everything
from eightfold.progress import step

Axes = dict[int, str]
"""The names of a tensor's dynamic axes."""

BATCH = "batch_size"
# PyTorch takes a size of 0 or 1 for a constant, and equal sizes for one.
_ROWS, _PAST_TOKENS, _NEW_TOKENS = 2, 5, 3
_TOKENS = {0: BATCH, 1: "sequence_length"}
_ENCODED = {0: BATCH, 1: "encoder_sequence_length"}
_CACHE = re.compile(r"(?:(self|cross)_attention_cache\.)?layers\.(\d+)\.(key|value)s$")
_SIDES = {None: "", "self": "decoder.", "cross": "encoder."}
_RENAMED = {"decoder_input_ids": "input_ids", "encoder_outputs.last_hidden_state": ENCODER_STATES}
_UNWANTED = ("encoder_last_hidden_state", "hidden_states", "attentions", "router_logits")


@step("Exporting")
def export_encoder(model: Any, samples: list[Sample], path: str = "") -> ir.Model:
    """Export a model that does not generate, or the encoder at `path` of one that does."""
    first, second = samples
    inputs = {name: torch.tensor(x).repeat_interleave(_ROWS, 0) for name, x in first.items()}
    axes = {}
    for name, x in first.items():
        varying = [at for at in range(1, x.ndim) if x.shape[at] != second[name].shape[at]]
        labels = ["height", "width"] if len(varying) == 2 else ["sequence_length"] * len(varying)
        axes[name] = {0: BATCH, **dict(zip(varying, labels, strict=True))}
    flags = {"use_cache": False} if hasattr(model.config, "use_cache") else {}
    return _tidied(_export(model, inputs | flags, axes), axes, path)


def decoder_inputs(model: Any) -> dict[str, Any]:
    """An example of what a decoder takes, with a cache that holds some tokens."""
    cache, total = DynamicCache(), _PAST_TOKENS + _NEW_TOKENS
    _fill(model, cache, input_ids=_tokens(_PAST_TOKENS))
    inputs = {"input_ids": _tokens(_NEW_TOKENS), "attention_mask": _tokens(total)}
    if "position_ids" in inspect.signature(model.forward).parameters:
        inputs["position_ids"] = torch.arange(_PAST_TOKENS, total).repeat(_ROWS, 1)
    return inputs | {"cache": cache}


@step("Exporting")
def export_decoder(model: Any) -> ir.Model:
    """Export one graph that takes any number of tokens, and a cache that may be empty."""
    axes = {"input_ids": _TOKENS, "position_ids": _TOKENS}
    axes["attention_mask"] = {0: BATCH, 1: "total_sequence_length"}
    return _tidied(_export(model, decoder_inputs(model) | {"use_cache": True}, axes), axes)


@step("Exporting")
def export_merged_decoder(model: Any, states: Any, has_mask: bool, is_fixed: bool) -> ir.Model:
    """Export an encoder's decoder, for its first step and for later ones, as one graph.

    Args:
        states: What the encoder gives for one sample.
        is_fixed: Whether it gives as many states for every sample.
    """
    states = states.repeat_interleave(_ROWS, 0)
    encoded = {0: BATCH} if is_fixed else _ENCODED
    inputs = {"decoder_input_ids": _tokens(_NEW_TOKENS), "encoder_outputs": BaseModelOutput(states)}
    if has_mask:
        inputs["attention_mask"] = _tokens(states.shape[1])
    axes = {"decoder_input_ids": _TOKENS, "encoder_outputs": encoded, "attention_mask": encoded}
    names = {"input_ids": _TOKENS, ENCODER_STATES: encoded, ENCODER_MASK: encoded}
    cache = EncoderDecoderCache(DynamicCache(), DynamicCache())
    _fill(model, cache, **inputs | {"decoder_input_ids": _tokens(_PAST_TOKENS)})
    first, later = (
        _export(model, inputs | {"use_cache": True} | extra, axes)
        for extra in ({}, {"cache": cache})
    )
    renamed = {"attention_mask": ENCODER_MASK}
    return merged(*(_tidied(graph, names, renamed=renamed) for graph in (first, later)))


def _tokens(count: int) -> Any:
    return torch.ones(_ROWS, count, dtype=torch.long)


def _fill(model: Any, cache: Any, **inputs: Any) -> None:
    """Run the model once, so that `cache` holds each layer's keys and values."""
    problem = (
        f"{type(model).__name__} is not supported: its cache is not one of keys and values for "
        "each layer, which is the kind that ONNX clients keep."
    )
    try:
        with quiet():
            model(**inputs, cache=cache, use_cache=True)
    except (AttributeError, IndexError, TypeError, ValueError) as cause:
        raise ModelError(f"{problem} ({cause})") from cause
    layers = getattr(cache, "self_attention_cache", cache).layers
    if not layers or any(x.keys is None or x.keys.ndim != 4 for x in layers):
        raise ModelError(problem)


def _export(model: Any, inputs: dict[str, Any], axes: Mapping[str, Axes]) -> ir.Model:
    dynamic, auto = torch.export.Dim.DYNAMIC, torch.export.Dim.AUTO
    shapes: dict[str, Any] = {}
    for name, value in inputs.items():
        if name == "cache":
            sides = 2 if isinstance(value, EncoderDecoderCache) else 1
            shapes[name] = [{0: dynamic, 2: auto}] * (2 * sides * len(value))
        elif name != "use_cache":
            shape = dict.fromkeys(axes[name], dynamic)
            shapes[name] = [shape] if isinstance(value, BaseModelOutput) else shape
    try:
        with quiet(), silenced(), redirect_stdout(io.StringIO()):
            config = OnnxConfig(dynamic_shapes=shapes)
            graph: ir.Model = OnnxExporter().export_program(model, dict(inputs), config)[0]
    except MemoryError:
        raise
    except Exception as cause:  # Tracing runs the model's own code, which may raise anything.
        reason = str(cause.__cause__ or cause).strip().partition("\n")[0]
        raise ModelError(
            f"{type(model).__name__} is not supported: Transformers cannot export it. {reason}"
        ) from cause
    detach(graph)
    return graph


def _tidied(
    model: ir.Model, axes: Mapping[str, Axes], path: str = "", renamed: Mapping[str, str] = {}
) -> ir.Model:
    """The export with its clients' names at the ends, and without the exporter's extra work."""
    graph = model.graph
    for value in list(graph.outputs):
        if name_of(value).removeprefix("output.").startswith(_UNWANTED):
            graph.outputs.remove(value)
    ends = {x: _client_name(x, PAST, renamed) for x in graph.inputs}
    ends |= {x: _client_name(x, PRESENT, {}) for x in graph.outputs}
    for value in (x for node in graph for x in node.outputs if x.name in ends.values()):
        value.name = f"{value.name}:"
    for value, name in ends.items():
        value.name = name
    _name_by_module(graph, path)
    editor = Editor(graph)
    share_grouped_heads(editor)
    divide_by_roots(editor)
    for node in [x for x in graph if x.op_type == "Transpose"]:
        make_plain(node, editor)  # A tied head becomes a view of its table, and not a copy.
    editor.finish()
    name_everything(model)
    model = normalized(model)
    _name_axes(model.graph, axes)
    return model


def _client_name(value: ir.Value, cache: str, renamed: Mapping[str, str]) -> str:
    if found := _CACHE.search(name_of(value)):
        return f"{cache}.{found[2]}.{_SIDES[found[1]]}{found[3]}"
    name = re.sub(r"^(input|output)\.", "", name_of(value))
    return {**_RENAMED, **renamed}.get(name, name)


def _name_by_module(graph: ir.Graph, path: str) -> None:
    """Name each node after its module, with `path` before it, so that reports and rules can."""
    for node in graph.all_nodes():
        *modules, operation = re.findall(r"'([^']*)'", node.metadata_props.get(MODULE_PATHS, "''"))
        modules = [f"{path}.{module}".strip(".") for module in modules]
        node.metadata_props[MODULE_PATHS] = str([*modules, operation])
        node.name = f"{modules[-1]}/{node.op_type}".lstrip("/") if modules else node.op_type


def _name_axes(graph: ir.Graph, axes: Mapping[str, Axes]) -> None:
    """Rename the exporter's symbols. Transformers.js makes an empty cache by the axes' names."""
    names: dict[str, str] = {}
    for value in (*graph.inputs, *graph.outputs):
        name, shape = name_of(value), [*(value.shape or ())]
        wanted = axes.get(name, {})
        if _is_cache(value):
            length = "past_sequence_length" if name.startswith(PAST) else "total_sequence_length"
            wanted = {0: BATCH, 2: "encoder_sequence_length_out" if "encoder" in name else length}
        for axis, label in wanted.items():
            names.setdefault(str(shape[axis]), label)
            shape[axis] = ir.SymbolicDim(label)
        if wanted:
            value.shape = ir.Shape(shape)
    ends = {x for x in (*graph.inputs, *graph.outputs) if x.name in axes or _is_cache(x)}
    for value in (x for node in graph.all_nodes() for x in node.outputs if x not in ends):
        if value.shape:
            sizes = (x if isinstance(x, int) else names.get(str(x), x) for x in value.shape)
            value.shape = ir.Shape(list(sizes))


def _is_cache(value: ir.Value) -> bool:
    return name_of(value).startswith((PAST, PRESENT))
