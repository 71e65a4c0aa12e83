"""Random small Keras graphs: the float export equals Keras, and the file equals the QAT model."""

import random

import pytest
from keras import layers as L, ops

import eightfold as ef
from tests.support import float_kernels, normal, sqnr
from tests.support.keras_models import (
    assert_exports_exactly,
    assert_ships_as_trained,
    functional,
    outputs_of,
)
from tests.support.litert import float_layers, run_lite

pytestmark = pytest.mark.slow

WIDTH = 4
ACTIVATIONS = [None, "relu", "relu6", "silu", "hard_silu", "sigmoid", "leaky_relu", "gelu"]

# Each step keeps the shape, so that any two tensors can be merged.
STEPS = [
    lambda r, x, y: L.Conv2D(
        WIDTH, r.choice([1, 3]), padding="same", activation=r.choice(ACTIVATIONS)
    )(x),
    lambda r, x, y: L.ReLU()(
        L.BatchNormalization()(L.Conv2D(WIDTH, 3, groups=r.choice([1, 2]))(L.ZeroPadding2D()(x)))
    ),
    lambda r, x, y: L.DepthwiseConv2D(3, padding="same", use_bias=False)(x),
    lambda r, x, y: L.SeparableConv2D(WIDTH, 3, padding="same")(x),
    lambda r, x, y: L.Dense(WIDTH, activation=r.choice(ACTIVATIONS))(x),
    lambda r, x, y: L.Activation(r.choice(ACTIVATIONS[1:]))(x),
    lambda r, x, y: L.BatchNormalization()(x),
    lambda r, x, y: L.Dropout(0.1)(x),
    lambda r, x, y: r.choice([L.MaxPooling2D, L.AveragePooling2D])(3, 1, "same")(x),
    lambda r, x, y: L.UpSampling2D()(L.MaxPooling2D()(x)),
    lambda r, x, y: L.Permute((2, 1, 3))(x),
    lambda r, x, y: L.ReLU()(L.Add()([x, y])),
    lambda r, x, y: x + y,
    lambda r, x, y: ops.relu(x * 0.5 + 1),
    lambda r, x, y: L.Conv2D(WIDTH, 1)(L.Concatenate()([x, y])),
    lambda r, x, y: (
        x * L.Conv2D(WIDTH, 1, activation="sigmoid")(L.GlobalAveragePooling2D(keepdims=True)(y))
    ),
]


def random_model(seed):
    r = random.Random(seed)

    def body(x):
        tensors = [L.Conv2D(WIDTH, 3, padding="same")(x)]
        for _ in range(7):
            tensors.append(r.choice(STEPS)(r, tensors[-1], r.choice(tensors)))
        return [L.Dense(3)(L.Flatten()(tensors[-1])), r.choice(tensors)][: r.choice([1, 2])]

    return functional(body, (4, 4, 3))


@pytest.mark.parametrize("seed", range(16))
def test_random_graph(seed):
    model, x = random_model(seed), normal(8, 4, 4, 3)
    assert_exports_exactly(model, x)
    target = "onnxruntime" if seed % 4 else "tensorrt"
    result = assert_ships_as_trained(ef.prepare_qat(model, x, target=target), x, steps=4)
    assert target == "tensorrt" or float_kernels(result) == 0


@pytest.mark.parametrize("seed", range(10))
def test_random_graph_on_litert(seed):
    model, x = random_model(seed), normal(8, 4, 4, 3)
    result = assert_ships_as_trained(ef.prepare_qat(model, x, target="litert"), x, steps=4)
    assert float_layers(result) == 0
    found = run_lite(result, x, xnnpack=False)[result.model.graph.output[0].name]
    assert sqnr(outputs_of(model, x)[0], found) > 20
