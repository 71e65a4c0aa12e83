"""Exports a module with `torch.export` and PyTorch's own ONNX exporter."""

import ast
import contextlib
import io
import logging
import re
import traceback
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import torch.fx.traceback
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.utils._python_dispatch import _disable_current_modes

import eightfold
from eightfold.errors import ModelError, listing
from eightfold.frontends.eager.calls import failure, users_line
from eightfold.frontends.eager.framework import RECORD, Exported, Forward
from eightfold.frontends.eager.signature import Signature
from eightfold.frontends.torch.branches import nest_branches
from eightfold.frontends.torch.conditions import conditions_of
from eightfold.frontends.torch.stand_ins import standing_in
from eightfold.graph.editing import name_of
from eightfold.graph.float_graph import MODULE_PATHS
from eightfold.graph.input_uses import recurrent_axis
from eightfold.graph.logs import log_level
from eightfold.graph.storage import name_everything

_OPSET = 20  # Opset 20 is the first that has Gelu.
_FIXED_SIZE = (
    "Keep that size out of int(), len() and Python's loops, or give every batch the same size."
)
_BY_VALUE = (
    "A file cannot let Python decide by a tensor's values. Use torch.where or torch.cond, or move "
    "that code out of `forward`."
)
_UNTRACEABLE = "Write that step with PyTorch's own operations, or move it out of `forward`."


class _PositionalWrapper(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, forward: Forward, inputs: list[str]) -> None:
        super().__init__()
        self.model, self.inputs, self.run = model, inputs, forward
        self.report = (outputs := list[str]()).extend  # torch.export resets plain attributes.
        self.outputs = outputs.copy

    def forward(self, *tensors: Any) -> Any:
        outputs = self.run(dict(zip(self.inputs, tensors, strict=True)))
        self.report(outputs)
        return tuple(outputs.values())


def export(model: Any, forward: Forward, signature: Signature, device: Any) -> Exported:
    # The exporter traces fake tensors, so our dispatch mode need not watch for writes.
    with _disable_current_modes():
        return _export_to_onnx(model, forward, signature, device)


def _export_to_onnx(model: Any, forward: Forward, signature: Signature, device: Any) -> Exported:
    names = [spec.name for spec in signature.inputs]
    example = tuple(torch.tensor(signature.samples[0][name], device=device) for name in names)
    axes = tuple(
        {at: torch.export.Dim.DYNAMIC for at, size in enumerate(spec.shape or ()) if size is None}
        for spec in signature.inputs
    )
    wrapper = _PositionalWrapper(model, forward, names)
    wrapper.training = False
    with silenced(), torch.no_grad(), standing_in():
        with _capturing(names) as places:
            # Export first: on failure, the ONNX exporter would retry in a mode without our hooks.
            program = torch.export.export(wrapper, example, dynamic_shapes=(axes,), strict=False)
        conditions = list(conditions_of(program, names, places))
        try:
            translated = torch.onnx.export(
                program, opset_version=_OPSET, optimize=False, verbose=False
            )
        except torch.onnx.OnnxExporterError as cause:
            raise _translation_error(cause, program) from cause
    exported: ir.Model = translated.model
    _copy_fx_annotations(exported, translated.exported_program)
    nest_branches(exported)
    _name_inputs_and_outputs(exported.graph, signature, wrapper.outputs())
    for value in list(exported.graph.initializers.values()):
        assert value.const_value is not None
        # Copy the weights, since the user may go on training the module.
        value.const_value = ir.tensor(np.array(value.const_value.numpy()))
    detach(exported)
    name_everything(exported)
    return exported, conditions


def detach(exported: ir.Model) -> None:
    """Clear the `meta` entries, which keep PyTorch's whole program alive."""
    for node in exported.graph.all_nodes():
        for item in (node, *node.inputs, *node.outputs):
            if item is not None:
                item.meta.clear()
    exported.graph.meta.clear()


def _copy_fx_annotations(model: ir.Model, program: Any) -> None:
    """Copy each fx node's `RECORD` annotation to the ONNX nodes that come from it."""
    records = {x.name: x.meta.get("custom", {}).get(RECORD) for x in program.graph.nodes}
    for node in model.graph:
        source = ast.literal_eval(node.metadata_props.get(MODULE_PATHS, "['']"))[-1]
        if records.get(source) is not None:
            node.metadata_props[RECORD] = str(records[source])


def _name_inputs_and_outputs(graph: ir.Graph, signature: Signature, outputs: list[str]) -> None:
    symbols: dict[str, str] = {}
    size = next((len(x) for x in signature.samples[0].values() if x.ndim), 0)
    for value, spec in zip(graph.inputs, signature.inputs, strict=True):
        lengths = signature.samples[0][spec.name].shape
        for axis, dim in enumerate(value.shape or ()):
            is_batch = axis == 1 if recurrent_axis(value) == 1 else axis == 0 and lengths[0] == size
            symbols.setdefault(str(dim), "batch" if is_batch else f"{spec.name}_{axis}")
    names = dict(zip(graph.inputs, (spec.name for spec in signature.inputs), strict=True))
    for at, (value, name) in enumerate(zip(list(graph.outputs), outputs, strict=True)):
        node = ir.node("Identity", [value])
        graph.append(node)
        graph.outputs[at] = end = node.outputs[0]
        end.type, end.shape, names[end] = value.type, value.shape, name
    for value in (*graph.inputs, *(x for node in graph.all_nodes() for x in node.outputs)):
        # The colon avoids clashes with I/O names.
        value.name = names.get(value) or f"{name_of(value)}:"
        if value.shape:
            value.shape = ir.Shape([_rename_symbolic_dim(dim, symbols) for dim in value.shape])


def _rename_symbolic_dim(dim: Any, symbols: dict[str, str]) -> Any:
    if isinstance(dim, int) or dim.value is None:
        return dim
    return re.sub(r"\bs\d+\b", lambda found: symbols.get(found[0], found[0]), str(dim))


class _GuardRecorder(logging.Handler):
    """A log handler that records the user's lines that constrain or fix a dynamic size."""

    def __init__(self) -> None:
        super().__init__()
        self.place, self.places = "", dict[str, str]()

    def emit(self, record: logging.LogRecord) -> None:
        message = record.getMessage()
        if re.match(r"set_replacement s\d+ = \d+ ", message):
            self.place = self.place or users_line([*traceback.walk_stack(None)][::-1])
        elif guard := re.match(r"\S+ (.*?) \[guard added\]", message):
            self.places[guard[1]] = users_line([*traceback.walk_stack(None)][::-1])


@contextlib.contextmanager
def _capturing(names: list[str]) -> Iterator[dict[str, str]]:
    logger, handler = logging.getLogger("torch.fx.experimental.symbolic_shapes"), _GuardRecorder()
    handlers, propagates = logger.handlers, logger.propagate
    logger.handlers, logger.propagate = [handler], False
    try:
        with log_level(logging.INFO, logger.name), torch.fx.traceback.preserve_node_meta():
            yield handler.places
    except Exception as cause:  # The user's code may raise anything.
        what = "torch.export cannot capture the model"
        if "Constraints violated" in str(cause):
            axes = re.findall(r"marked L\['tensors'\]\[(\d+)\].size\(\)\[(\d+)\]", str(cause))
            sizes = listing(f"{names[int(at)]}.shape[{axis}]" for at, axis in axes)
            raise ModelError(
                f"{what}: it fixes the dynamic size {sizes}{handler.place}. {_FIXED_SIZE}"
            ) from cause
        if isinstance(cause, GuardOnDataDependentSymNode):
            where = users_line(traceback.walk_tb(cause.__traceback__))
            raise ModelError(f"{what}: it reads a tensor's values{where}. {_BY_VALUE}") from cause
        raise failure(what, cause, _UNTRACEABLE) from cause
    finally:
        logger.handlers, logger.propagate = handlers, propagates


def _translation_error(cause: BaseException, program: Any) -> ModelError:
    root, text = cause, str(cause)
    while root.__cause__:
        root = root.__cause__
    target = re.search(r"target=torch\.ops\.\w+\.(\w+)", text)
    traces = (x.stack_trace for x in program.graph.nodes if target and target[1] in str(x.target))
    lines = re.findall(r'File "(.*)", line (\d+).*\n\s*(.*)', next(traces, "") or "")
    libraries = tuple(str(Path(x.__file__ or "").parent) for x in (torch, eightfold))
    own = [each for each in lines if not each[0].startswith(libraries)]
    where = "".join(f" at {file}, line {number}, `{code}`" for file, number, code in own[-1:])
    return ModelError(
        f"PyTorch's ONNX exporter cannot translate {target[1] if target else 'the model'}{where}: "
        f"{str(root).strip().splitlines()[0][:300].rstrip('. ')}. Write that step with other "
        "operations, or move it out of `forward`."
    )


@contextlib.contextmanager
def silenced() -> Iterator[None]:
    """Silence the exporters, which warn about internals and print the whole graph on failure."""
    with (
        log_level(logging.CRITICAL, "torch.onnx", "torch.export", "torch.fx"),
        warnings.catch_warnings(action="ignore"),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        yield
