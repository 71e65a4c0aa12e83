"""Joins a decoder's first step and its later steps into one graph, as Optimum's clients expect.

The first step computes the keys and values of the encoder's states. Later steps read them from
the cache. An If on the input `use_cache_branch` chooses, and both branches share their weights.
"""

import hashlib

import numpy as np
import onnx_ir as ir

from eightfold.evaluate.generation import PAST, USE_CACHE
from eightfold.graph.editing import Editor, is_float, name_of
from eightfold.graph.storage import name_everything


def merged(first: ir.Model, later: ir.Model) -> ir.Model:
    inputs = {name_of(x): _like(x) for x in (*first.graph.inputs, *later.graph.inputs)}
    for name, value in inputs.items():
        # Optimum's stand-in cache for the first step has heads of another size, as for FLAN-T5.
        if name.startswith(PAST) and value.shape:
            value.shape = ir.Shape([*value.shape[:-1], "head_size"])
    choice = ir.val(USE_CACHE, ir.DataType.BOOL, ir.Shape([1]))
    graph = ir.Graph([*sorted(inputs.values(), key=_place), choice], [], nodes=[], name="decoder")
    graph.opset_imports.update(first.opset_imports)
    outputs, shared = sorted(map(_like, first.graph.outputs), key=_place), dict[bytes, ir.Value]()
    _omit_encoder_cache(later.graph, outputs)
    editor = Editor(graph)
    for label, body in (("first", first.graph), ("later", later.graph)):
        by_name = {name_of(value): value for value in body.outputs}
        body.outputs[:] = [by_name[name_of(value)] for value in outputs]
        for value in body.outputs:
            value.name = f"{value.name}/{label}"
        for value in body.inputs:
            value.replace_all_uses_with(inputs[name_of(value)])
        for value in body.initializers.values():
            value.replace_all_uses_with(_hoisted(value, editor, shared))
        body.inputs.clear()
        body.initializers.clear()
        body.name = label
    branches = {"then_branch": later.graph, "else_branch": first.graph}
    graph.append(ir.node("If", [choice], branches, outputs=outputs, name="step"))
    graph.outputs.extend(outputs)
    model = ir.Model(graph, ir_version=first.ir_version)
    name_everything(model)
    return model


def _place(value: ir.Value) -> tuple[int, str]:
    """Optimum binds a cache by position: layer by layer, the decoder's before the encoder's."""
    _, *rest = name_of(value).split(".", 2)
    return (int(rest[0]), rest[1]) if rest else (-1, "")


def _like(value: ir.Value) -> ir.Value:
    return ir.Value(name=value.name, type=value.type, shape=value.shape)


def _hoisted(value: ir.Value, editor: Editor, shared: dict[bytes, ir.Value]) -> ir.Value:
    """A branch's constant in the main graph, where equal matrices are one."""
    assert value.const_value is not None
    array = value.const_value.numpy()
    if array.ndim < 2 or not is_float(value):
        return editor.constant(name_of(value), array)
    key = hashlib.sha256(str(array.shape).encode() + array.tobytes()).digest()
    if key not in shared:
        shared[key] = editor.constant(name_of(value), array)
    return shared[key]


def _omit_encoder_cache(later: ir.Graph, outputs: list[ir.Value]) -> None:
    """Give empty tensors for the encoder's keys and values: clients keep the first step's."""
    editor = Editor(later)
    for at, value in enumerate(later.outputs):
        if ".encoder." in (name := name_of(value)):
            shape = next(x.shape for x in outputs if x.name == name)
            assert shape is not None
            empty = editor.constant("empty", np.zeros((0, shape[1], 1, shape[3]), np.float32))
            later.outputs[at] = stand_in = editor.add("Identity", [empty], "omitted")
            value.name, stand_in.name, stand_in.type = f"{name}/unused", name, value.type
    editor.finish()
