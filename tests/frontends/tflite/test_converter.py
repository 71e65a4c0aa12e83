"""What TFLiteConverter really writes, float and quantized."""

import numpy as np
import pytest

import eightfold as ef
from eightfold.api import open_quantized
from eightfold.evaluate.layer_map import LayerMap
from eightfold.frontends import open_float, open_model
from eightfold.graph.session import UNFUSED, Session
from tests.frontends.tflite.nets import kinds
from tests.support import normal, sqnr

pytestmark = pytest.mark.extras


def weights(*shape):
    return normal(*shape, seed=sum(shape), scale=shape[-2] ** -0.5 if shape[1:] else 0.3)


def image_model(tf, x):
    a = tf.nn.relu6(tf.nn.conv2d(x, weights(3, 3, 3, 16), 2, "SAME") + weights(16))
    b = tf.nn.silu(tf.nn.conv2d(a, weights(3, 3, 16, 16), 1, "SAME", dilations=2))
    b *= tf.sigmoid(tf.reduce_mean(b, [1, 2]) @ weights(16, 16))[:, None, None]
    x = tf.repeat(tf.repeat(tf.concat([a, b], -1), 2, 1), 2, 2)
    return tf.nn.conv2d(x, weights(1, 1, 32, 4), 1, "SAME")


def audio_model(tf, x):
    x = tf.nn.relu(tf.nn.conv1d(x, weights(3, 4, 32), 1, "SAME") + weights(32))
    x = tf.nn.conv1d(x, weights(3, 32, 32), 1, "SAME", dilations=4)
    return tf.reduce_mean(tf.nn.max_pool1d(x, 2, 2, "VALID"), 1) @ weights(32, 3)


def encoder(tf, x):
    mean, variance = tf.nn.moments(x, -1, keepdims=True)
    y = tf.nn.batch_normalization(x, mean, variance, weights(32), 1 + weights(32), 1e-3)
    heads = tf.einsum("bld,dhk->blhk", y, weights(32, 32).reshape(32, 4, 8))
    scores = tf.nn.softmax(tf.einsum("blhk,bmhk->bhlm", heads, heads) / 8)
    y = tf.reshape(tf.einsum("bhlm,bmhk->blhk", scores, heads), tf.shape(x))
    return x + tf.nn.gelu(tf.tensordot(y, weights(32, 64), 1) + weights(64)) @ weights(64, 32)


MODELS = {
    image_model: ((None, 12, 12, 3), {"Transpose": 2, "Conv": 3, "Resize": 1, "Tile": 0}),
    audio_model: ((None, 16, 4), {"Transpose": 1, "Conv": 2, "Reshape": 0}),
    encoder: ((None, None, 32), {"LayerNormalization": 1, "Gelu": 1, "Softmax": 1}),
}


@pytest.fixture(scope="module", params=MODELS, ids=lambda model: model.__name__)
def converted(request):
    import tensorflow as tf

    shape, expected = MODELS[request.param]
    data = normal(8, *(size or 6 for size in shape[1:]))
    function = tf.function(lambda x: request.param(tf, x))
    concrete = function.get_concrete_function(tf.TensorSpec(shape))
    converter = tf.lite.TFLiteConverter.from_concrete_functions([concrete], function)
    files = {"float": converter.convert()}
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    files["dynamic"] = converter.convert()
    converter.representative_dataset = lambda: ([row[None]] for row in data)
    files["integer"] = converter.convert()
    converter.inference_input_type, converter.inference_output_type = tf.uint8, tf.int8
    return files | {"integer ends": converter.convert()}, data, expected


@pytest.mark.parametrize(("form", "least"), [("float", 100), ("dynamic", 30), ("integer", 25)])
def test_a_file_computes_what_litert_does(converted, form, least):
    files, data, _ = converted
    frontend, lifted = open_model(files[form])
    feeds = {lifted.graph.inputs[0].name: data}
    expected = frontend.run(lifted, None)(feeds)
    assert sqnr(expected, Session(lifted, settings=UNFUSED)(feeds)) > least


def test_a_float_file_has_whole_layers_and_quantizes_well(converted):
    files, data, expected = converted
    found = kinds(open_model(files["float"])[1])
    assert {kind: found[kind] for kind in expected} == expected
    assert ef.quantize(files["float"], data).check.sqnr > 25


@pytest.mark.parametrize("form", ["dynamic", "integer", "integer ends"])
def test_every_constant_of_a_quantized_file_finds_its_original(converted, form):
    files, *_ = converted
    layers = LayerMap(open_float(files["float"]), open_quantized(files[form])).layers
    constants = [constant for layer in layers for constant in layer.constants]
    assert constants and [each.node.name for each in constants if each.exact is None] == []
    for each in constants:
        assert np.abs(each.exact.numpy() - each.stored.values()).max() <= each.stored.scale.max()
