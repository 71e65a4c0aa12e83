"""Every placement that was observed on NVIDIA's toolkit, checked on the exported file."""

import json
import warnings
from pathlib import Path

import keras
import pytest

from eightfold.compat import tensorflow_quantization as tq
from eightfold.frontends.keras.qat.model import quantizers_in
from tests.support import Graph

GOLDEN = json.loads((Path(__file__).parents[1] / "golden/nvidia_placement.json").read_text())
WARNINGS = {"unknown_layer_name": "has no layer", "index_out_of_range": "out of range"}
WEIGHTED = ("Conv2D", "Dense", "DepthwiseConv2D")


def build(network):
    images = keras.Input(network["input"]["shape"], name=network["input"]["name"])
    tensors = {network["input"]["name"]: images}
    for layer in network["layers"]:
        inputs = [tensors[name] for name in layer["inputs"]]
        made = getattr(keras.layers, layer["class"])(name=layer["name"], **layer["kwargs"])
        tensors[layer["name"]] = made(inputs if len(inputs) > 1 else inputs[0])
    return keras.Model(images, tensors[network["output"]])


def quantize(model, case):
    spec = None if case["spec"] is None else tq.QuantizationSpec()
    for entry in case["spec"] or ():
        spec.add(**entry)
    cases = [getattr(tq.custom_qdq_cases, name)() for name in case["cases"]]
    return tq.quantize_model(model, case["mode"], spec, cases)


def rounded_inputs(graph, layer):
    """For each input of the layer, whether a DQ feeds it. An Add of three is two nodes."""
    name = layer["name"]
    if layer["class"] == "Add" and len(layer["inputs"]) == 3:
        inner = graph.feeder(name).name
        return [*(graph.is_quantized(inner, i) for i in (0, 1)), graph.is_quantized(name, 1)]
    return [graph.is_quantized(name, index) for index in range(len(layer["inputs"]))]


@pytest.mark.slow
@pytest.mark.parametrize("case", GOLDEN["cases"], ids=lambda case: case["id"])
def test_the_file_has_nvidias_placement(case, tmp_path):
    network = GOLDEN["networks"][case["network"]]
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        model = quantize(build(network), case)
    messages = [str(w.message) for w in caught if issubclass(w.category, UserWarning)]
    assert len(messages) == len(case["warnings"])
    assert all(
        WARNINGS[kind] in text for kind, text in zip(case["warnings"], messages, strict=True)
    )
    quantizers = list(quantizers_in(model))
    assert len(quantizers) == case["quantizers"]

    for quantizer in quantizers:
        if hasattr(quantizer, "start_at"):
            quantizer.start_at(-4, 4)
    tq.convert_keras_model_to_onnx(model, tmp_path / "model.onnx")
    graph, found = Graph(tmp_path / "model.onnx"), {}
    for layer in network["layers"]:
        if layer["name"] in graph.nodes:
            inputs = [i for i, rounded in enumerate(rounded_inputs(graph, layer)) if rounded]
            weights = layer["class"] in WEIGHTED and graph.is_quantized(layer["name"], 1)
            if inputs or weights:
                found[layer["name"]] = {"inputs": inputs, "weights": weights}
    assert found == {name: x for name, x in case["expected"].items() if x["inputs"] or x["weights"]}
