"""Seeded random networks of common layers, and the configs to quantize them with."""

import random

import numpy as np

import eightfold as ef
from eightfold.quanters import AUTO, MSE, Dynamic, MinMax
from tests.support import model_from, normal

X = normal(8, 8, 6, 6)
SAME = "pads = [1, 1, 1, 1]"
# Each step keeps the shape. `y` is new, `x` is the latest tensor, and `z` is any earlier one.
STEPS = [
    "{y} = Conv<" + SAME + ">({x}, full, bias)",
    "{y}_ = Conv({x}, point) {y} = Relu({y}_)",
    "{y}_ = Conv<group = 8, "
    + SAME
    + ">({x}, depthwise) {y} = BatchNormalization({y}_, gamma, bias, bias, variance)",
    "{y}_ = Pad({x}, amounts) {y} = Conv<group = 2>({y}_, grouped)",
    "{y} = ConvTranspose<" + SAME + ">({x}, full, bias)",
    "{y}_ = MatMul({x}, matrix) {y} = Add({y}_, row)",
    "{y} = Add({x}, {z})",
    "{y}_ = Add({x}, {z}) {y} = Clip({y}_, zero, six)",
    "{y}_ = Sigmoid({z}) {y} = Mul({x}, {y}_)",
    "{y}_ = Concat<axis = 1>({x}, {z}) {y} = Conv({y}_, merge)",
    "{y}_, {y}__ = Split<axis = 1>({x}) {y} = Concat<axis = 1>({y}__, {y}_)",
    "{y}_ = GlobalAveragePool({z}) {y}__ = HardSigmoid({y}_) {y} = Mul({x}, {y}__)",
    "{y} = MaxPool<kernel_shape = [3, 3], " + SAME + ">({x})",
    "{y} = AveragePool<kernel_shape = [3, 3], " + SAME + ">({x})",
    "{y} = Transpose<perm = [0, 1, 3, 2]>({x})",
    "{y}_ = Shape({x}) {y}__ = Flatten({x}) {y} = Reshape({y}__, {y}_)",
    "{y} = LayerNormalization({x}, ones, row)",
    "{y} = Mul({x}, half)",
    "{y} = BatchNormalization({x}, gamma, bias, bias, variance)",
    *(
        f"{{y}} = {op}({{x}})"
        for op in ("Relu", "LeakyRelu", "HardSwish", "Tanh", "Identity", "Dropout")
    ),
]
WEIGHTS = {
    "full": (8, 8, 3, 3),
    "point": (8, 8, 1, 1),
    "depthwise": (8, 1, 3, 3),
    "grouped": (8, 4, 3, 3),
    "merge": (8, 16, 1, 1),
    "matrix": (6, 6),
    "row": (6,),
    "bias": (8,),
    "gamma": np.float32([1, -1, 0.5, 2, 1, 1, -0.7, 1]),
    "variance": np.ones(8, "f"),
    "ones": np.ones(6, "f"),
    "amounts": np.array([0, 0, 1, 1, 0, 0, 1, 1]),
    "zero": np.float32(0),
    "half": np.float32(0.5),
    "six": np.float32(6),
}
CONFIGS = [
    ef.QuantConfig(),
    ef.QuantConfig(effort="high"),
    ef.QuantConfig(effort="fast", target="onnxruntime-avx2"),
    ef.QuantConfig(target="tensorrt"),
    ef.QuantConfig(MinMax(symmetric=True), MSE(per_channel=False), effort="high"),
    ef.QuantConfig(MinMax(bits=7), MinMax(symmetric=False)),
    ef.QuantConfig(Dynamic(), AUTO),
    ef.QuantConfig(None, AUTO),
    ef.QuantConfig(integer_io=True),
]


def random_model(seed):
    r, tensors, lines = random.Random(seed), ["x"], []
    for index in range(9):
        step = r.choice(STEPS[:3] if index == 1 else STEPS)
        lines.append(step.format(y=f"t{index}", x=tensors[-1], z=r.choice(tensors)))
        tensors.append(f"t{index}")
    outputs = ", ".join(
        f"float[N, 8, 6, 6] {t}" for t in dict.fromkeys([tensors[-1], r.choice(tensors[1:])])
    )
    return model_from(f"g (float[N, 8, 6, 6] x) => ({outputs}) {{ {' '.join(lines)} }}", **WEIGHTS)
