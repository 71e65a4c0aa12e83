"""Keras convolutions reach the file as one ONNX node that reads its integers directly."""

import numpy as np
import pytest
from keras import layers as L
from onnx.helper import get_node_attr_value

import eightfold as ef
from tests.support import Graph, kernels, normal, run, sqnr
from tests.support.keras_models import functional, outputs_of

pytestmark = pytest.mark.keras

IMAGES = normal(8, 9, 9, 3)


@pytest.mark.parametrize(
    "quantize", [ef.quantize, lambda *both: ef.convert(ef.prepare_qat(*both))], ids=["ptq", "qat"]
)
def test_a_dilated_convolution_and_its_normalization_become_one_conv(quantize):
    conv = L.Conv2D(5, (3, 2), dilation_rate=2, name="conv")
    model = functional(lambda x: L.ReLU()(L.BatchNormalization()(conv(x))), (9, 9, 3))
    result = quantize(model, IMAGES)
    graph = Graph(result)
    assert get_node_attr_value(graph.nodes["conv"], "dilations") == [2, 2]
    assert (graph.codes("conv").shape, graph.codes("conv").dtype) == ((5, 3, 3, 2), np.int8)
    assert graph.scale("conv", 1).shape == (5,)
    assert kernels(result).keys() == {
        "Transpose",
        "QuantizeLinear",
        "QLinearConv",
        "DequantizeLinear",
    }
    assert sqnr(outputs_of(model, IMAGES)[0], run(result, IMAGES)) > 30
