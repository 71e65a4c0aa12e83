"""Splits ONNX Runtime's fused operators into standard layers, whose weights can be quantized.

Each fused node keeps its name, on its layer with weights.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.graph.editing import Editor, constant_of, input_of, is_constant, operand, operator_of

_DOMAIN = "com.microsoft"
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("Clip", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"), ()),
    "HardSigmoid": ("alpha", "beta"),
    **dict.fromkeys(("Elu", "LeakyRelu"), ("alpha",)),
}
"""The activations that can be unfused, each with the names of its attributes."""


class _Unfuser:
    """Builds the nodes that replace one fused node. The weighted layer keeps the node's name."""

    def __init__(self, node: ir.Node, editor: Editor) -> None:
        self.node, self.editor = node, editor
        self.inputs = [*node.inputs, *[None] * 9]  # Trailing inputs are optional.

    def __call__(self, op_type: str, *inputs: Any, **attributes: Any) -> ir.Value:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def several(self, count: int, op_type: str, *inputs: Any, **attributes: Any) -> list[ir.Value]:
        """Add a node with `count` outputs of its first input's type. Numbers become constants."""
        domain, _, op_type = op_type.rpartition(".")
        name = f"{self.node.name}/{op_type}"
        operands = [
            x if isinstance(x, ir.Value | None) else self.editor.constant(name, x) for x in inputs
        ]
        node = self.editor.node(op_type, operands, name, count, **attributes)
        node.domain = domain
        for value in node.outputs:
            value.type = operand(node).type if op_type != "Shape" else None
        return list(node.outputs)

    def become(self, op_type: str, *inputs: ir.Value | None) -> ir.Value:
        """Add the weighted layer under the fused node's name, and return its output."""
        node = self.editor.node(op_type, inputs, "unfused")
        node.name = self.node.name
        node.outputs[0].dtype = ir.DataType.FLOAT
        return node.outputs[0]

    def gives(self, *results: ir.Value) -> None:
        for old, new in zip(self.node.outputs, results, strict=False):
            if old.name:
                new.name, new.type, new.shape = old.name, old.type or new.type, old.shape
                old.replace_all_uses_with(new, replace_graph_outputs=True)
        self.editor.graph.remove(self.node, safe=True)


def _unfuse_embed_layer_norm(op: _Unfuser) -> None:
    ids, segments, words, places, parts, gamma, beta, mask, positions = op.inputs[:9]
    if positions is None:
        positions = op("Range", 0, op("Gather", op("Shape", ids), 1), 1)
    rows, placed = op.become("Gather", words, ids), op("Gather", places, positions)
    rows = op("Add", rows, op("Gather", parts, segments)) if segments else rows
    epsilon = op.node.attributes.get_float("epsilon", 1e-12)
    normalized = op(f"{_DOMAIN}.SkipLayerNormalization", rows, placed, gamma, beta, epsilon=epsilon)
    lengths = op("ReduceSum", mask or op("Sub", ids, ids), [1], keepdims=0)
    op.gives(normalized, lengths, op("Add", rows, placed))


def _unfuse_attention(op: _Unfuser) -> None:
    x, weights, bias, mask, past, scores = op.inputs[:6]
    attributes, matrix = op.node.attributes, constant_of(weights)
    is_special = any(attributes.get_int(n, 0) for n in ("do_rotary", "past_present_share_buffer"))
    if matrix is None or is_special or _is_unsupported_mask(mask):
        return
    sizes = list(attributes.get_ints("qkv_hidden_sizes", [matrix.shape[1] // 3] * 3))
    projected = op.become("MatMul", x, weights)
    parts = op.several(3, "Split", op("Add", projected, bias) if bias else projected, sizes, axis=2)
    cached = [op("Gather", past, index) for index in (0, 1)] if past else []
    kept = ("mask_filter_value", "num_heads", "scale", "unidirectional")
    result, *caches = op.several(
        3 if len(op.node.outputs) > 1 else 1,
        f"{_DOMAIN}.MultiHeadAttention",
        *(*parts, None, mask, scores, *cached),
        **{name: attributes[name].value for name in kept if name in attributes},
    )
    stacked = [op("Concat", *(op("Unsqueeze", x, [0]) for x in caches), axis=0)] if caches else []
    op.gives(result, *stacked)


def _is_unsupported_mask(mask: ir.Value | None) -> bool:
    """Whether a mask may have a format that only fused Attention reads, such as end positions."""
    if mask is None or operator_of(node := mask.producer()) == "ReduceSum":
        return False  # A summed mask holds sequence lengths, which MultiHeadAttention also takes.
    if node and operator_of(node) == "Cast":
        return _is_unsupported_mask(operand(node))
    return mask.shape is None or len(mask.shape) not in (2, 3) or mask.shape[-1] == 1


def _unfuse_matmul(op: _Unfuser) -> None:
    attributes, matrix = op.node.attributes, constant_of(op.inputs[1])
    is_turned = any(
        attributes.get_int(name, 0) for name in ("transA", "transBatchA", "transBatchB")
    )
    if matrix is not None and matrix.ndim == 2 and not is_turned:
        matrix = matrix.T if attributes.get_int("transB", 0) else matrix
        matrix = matrix * np.float32(attributes.get_float("alpha", 1.0))
        op.gives(op.become("MatMul", op.inputs[0], op.editor.constant(f"{op.node.name}/w", matrix)))


def _unfuse_activation(op: _Unfuser) -> None:
    attributes = op.node.attributes
    function = attributes.get_string("activation", "")
    if not is_constant(input_of(op.node, 1)) or function not in _ACTIVATIONS:
        return
    numbers = attributes.get_floats("activation_params") or [
        attributes.get_float(f"activation_{name}", 0.0) for name in ("alpha", "beta")
    ]
    result = op.become(op.node.op_type.removeprefix("Fused"), *op.node.inputs[:3])
    layer = result.producer()
    assert layer is not None
    layer.attributes.update({k: v for k, v in attributes.items() if "activation" not in k})
    result = op("Add", result, op.inputs[3]) if op.inputs[3] else result
    limits = map(np.float32, numbers if function == "Clip" else ())
    settings = dict(zip(_ACTIVATIONS[function], numbers, strict=False))
    op.gives(op(function, result, *limits, **settings))


_UNFUSERS: dict[str, Callable[[_Unfuser], None]] = {
    "Attention": _unfuse_attention,
    "EmbedLayerNormalization": _unfuse_embed_layer_norm,
    "FusedConv": _unfuse_activation,
    "FusedGemm": _unfuse_activation,
    "FusedMatMul": _unfuse_matmul,
}


def unfuse(editor: Editor) -> None:
    for node in list(editor.graph):
        if node.domain == _DOMAIN and node.op_type in _UNFUSERS:
            _UNFUSERS[node.op_type](_Unfuser(node, editor))
    editor.graph.sort()
