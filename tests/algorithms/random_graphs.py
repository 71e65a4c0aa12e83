"""Seeded random graphs in which every rewrite finds something to do."""

import random

import numpy as np
import onnx

from tests.support import model_from, normal

SAME = "pads = [1, 1, 1, 1]"
UNEVEN = np.float32([30, 1, 0.1, 2, 0.03, 1, 8, 0.5])
# Every axis has 8 values, so a vector fits the wrong one too. Each step keeps the shape: `y` is
# new, `x` is the latest tensor, and `z` any earlier one. `W.` marks a weight.
ANY_STEPS = [
    "{y} = Add({x}, {z})",
    "{y} = Add({x}, W.row)",
    "{y} = Add(W.column, {x})",
    "{y} = Mul({x}, W.row)",
    "{y} = Sub(W.row, {x})",
    "{y} = Relu({x})",
    "{y} = LeakyRelu({x})",
    "{y} = Clip({x}, zero, six)",
    "{y}_ = Sigmoid({z}) {y} = Mul({x}, {y}_)",
    "{y}_ = ReduceMean<axes = [1]>({x}) {y} = Add({y}_, {z})",
    "{y}_ = MatMul({x}, W.matrix) {y} = Add({y}_, W.row)",
    "{y}_ = MatMul({x}, W.to_one) {y}__ = Add({y}_, W.row) {y} = MatMul({y}__, W.matrix)",
]
IMAGE_STEPS = [
    *ANY_STEPS,
    *["{y} = Conv<" + SAME + ">({x}, W.full, W.row)", "{y} = Conv({x}, W.point)"] * 3,
    "{y}_ = Conv<group = 8, " + SAME + ">({x}, W.depthwise) {y} = Relu({y}_)",
    "{y}_ = Pad({x}, amounts) {y} = Conv<group = 2>({y}_, W.grouped)",
    "{y} = ConvTranspose<" + SAME + ">({x}, W.full, W.row)",
    "{y}_ = Conv({x}, W.squeeze) {y} = Add({y}_, {z})",
    "{y}_ = Conv({x}, W.squeeze) {y} = Add({y}_, W.plane)",
    "{y}_ = Conv({x}, W.squeeze) {y}__ = Sigmoid({z}) {y} = Mul({y}_, {y}__)",
    "{y}_ = Conv({x}, W.point) {y} = Div({y}_, W.plane)",
    "{y}_ = GlobalAveragePool({z}) {y} = Add({x}, {y}_)",
    "{y}_ = GlobalAveragePool({z}) {y}__ = HardSigmoid({y}_) {y} = Mul({x}, {y}__)",
    "{y} = BatchNormalization({x}, W.gamma, W.row, W.row, variance)",
    "{y}_ = Relu({x}) {y}__ = BatchNormalization({y}_, W.gamma, W.row, W.row, variance) "
    "{y} = Conv({y}__, W.point)",
    "{y}_ = Relu({x}) {y}__ = Mul({y}_, W.plane) {y} = Add({y}__, W.plane)",
    "{y}_ = Relu({x}) {y} = Mul({y}_, one)",
    "{y}_ = Add({x}, three) {y}__ = Clip({y}_, zero, six) {y}___ = Mul({x}, {y}__) "
    "{y} = Div({y}___, six)",
    "{y} = HardSwish({x})",
    "{y} = PRelu({x}, W.plane)",
    "{y} = PRelu({x}, W.row)",
    "{y}_ = Conv({x}, W.point) {y}__ = PRelu({y}_, tenth) {y} = Conv({y}__, W.point)",
    "{y} = MaxPool<kernel_shape = [3, 3], " + SAME + ">({x})",
]
TOKEN_STEPS = [
    *ANY_STEPS,
    *["{y} = MatMul({x}, W.matrix)"] * 2,
    "{y}_ = LayerNormalization({x}, W.uneven, W.row) {y} = MatMul({y}_, W.matrix)",
    "{y}_ = LayerNormalization<axis = 1>({x}, W.matrix) {y} = MatMul({y}_, W.matrix)",
    "{y}_ = Mul({x}, W.uneven) {y}__ = MatMul({y}_, W.matrix) {y}___ = MatMul({y}_, W.matrix) "
    "{y} = Add({y}__, {y}___)",
    "{y} = MatMul(W.matrix, {x})",
    '{y} = Einsum<equation = "bti,oi->bto">({x}, W.matrix)',
    "{y}_ = Shape({x}) {y}__ = Flatten<axis = 2>({x}) {y}___ = Softmax({y}__) "
    "{y} = Reshape({y}___, {y}_)",
]
# Each has an input, the steps that make `t` of it, those for the middle, and those that give `y`.
FAMILIES = {
    "images": (
        normal(16, 8, 8, 3),
        "a = Sub(x, W.colours) b = Mul(a, W.colours) c = Transpose<perm = [0, 3, 1, 2]>(b) "
        "d = Conv<" + SAME + ">(c, W.stem) t = Conv(d, W.merge)",
        IMAGE_STEPS,
        "p = ReduceMean<axes = [2, 3], keepdims = 0>({x}) y = Gemm<transB = 1>(p, W.matrix, W.row)",
    ),
    "patches": (
        normal(16, 3, 4, 9),
        "a = Conv<strides = [2, 2]>(x, W.patch, W.row) b = Tanh(a) c = Reshape(b, flat) "
        "t = Transpose<perm = [0, 2, 1]>(c)",
        TOKEN_STEPS,
        "p = MatMul({x}, W.matrix) q = Gather<axis = 1>(p, first) y = Gemm<transB = 1>(q, W.wide)",
    ),
    "words": (
        np.random.default_rng(0).integers(0, 16, (16, 8)),
        "t = Gather(table, x)",
        TOKEN_STEPS,
        "p = Tanh({x}) q = Mul(p, W.uneven) y = MatMul(q, head)",
    ),
}
SHAPES = {
    "full": (8, 8, 3, 3),
    "point": (8, 8, 1, 1),
    "depthwise": (8, 1, 3, 3),
    "grouped": (8, 4, 3, 3),
    "squeeze": (1, 8, 1, 1),
    "stem": (16, 3, 3, 3),
    "merge": (8, 16, 1, 1),
    "patch": (8, 3, 2, 2),
    "matrix": (8, 8),
    "wide": (4, 8),
    "to_one": (8, 1),
    "row": (8,),
    "column": (8, 1),
    "plane": (8, 1, 1),
    "colours": (3,),
}
CONSTANTS = {
    "zero": np.float32(0),
    "tenth": np.float32(0.1),
    "one": np.float32(1),
    "three": np.float32(3),
    "six": np.float32(6),
    "amounts": np.array([0, 0, 1, 1, 0, 0, 1, 1]),
    "first": np.array(0),
    "flat": np.array([0, 8, 8]),
    "variance": np.ones(8, "f"),
    "table": normal(16, 8),
    "head": normal(16, 8).T,
}


def weight(kind, seed):
    if kind in ("gamma", "uneven"):
        return UNEVEN if kind == "uneven" else np.float32([1, -1, 0.5, 2, 1, 1, -0.7, 1])
    shape = SHAPES[kind]
    array = normal(*shape, seed=seed, scale=np.prod(shape[1:]) ** -0.5)
    return array * UNEVEN.reshape(8, 1, 1, 1) / 8 if len(shape) == 4 and shape[0] == 8 else array


def random_model(family, seed):
    """Some inner tensors and some weights are outputs too, and some weights have two readers."""
    r, (x, start, steps, end) = random.Random(seed), FAMILIES[family]
    tensors, lines = ["t"], [start]
    for index in range(8):
        lines.append(r.choice(steps).format(y=f"t{index}", x=tensors[-1], z=r.choice(tensors)))
        tensors.append(f"t{index}")
    head, *parts = " ".join([*lines, end.format(x=tensors[-1])]).split("W.")
    weights = {}
    for index, part in enumerate(parts):
        kind = next(kind for kind in (*SHAPES, "gamma", "uneven") if part.startswith(kind))
        name = f"w{0 if r.random() < 0.3 else index}_"
        weights.setdefault(name + kind, weight(kind, index))
        head += name + part
    given = f"{'float' if x.dtype == 'f' else 'int64'}[N, {', '.join(map(str, x.shape[1:]))}] x"
    model = model_from(f"g ({given}) => (y) {{ {head} }}", **weights, **CONSTANTS)
    inner = [node.output[0] for node in model.graph.node[:-1]]
    for name in (*r.sample(inner, r.randrange(3)), *r.sample(list(weights), r.randrange(3))):
        output = model.graph.output.add(name=name)
        if name in weights:
            output.type.CopyFrom(onnx.helper.make_tensor_type_proto(1, weights[name].shape))
    return onnx.shape_inference.infer_shapes(model, strict_mode=True), x
