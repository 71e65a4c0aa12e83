"""With data, QAT starts from the post-training result, in training and in the file."""

import json

import keras
import numpy as np
import pytest
from keras import layers as L

import eightfold as ef
from eightfold.quanters import Auto
from tests.support import Graph, kernels, normal, run, sqnr
from tests.support.keras_models import (
    assert_ships_as_trained,
    functional,
    numpy,
    outputs_of,
    trained,
)

pytestmark = [pytest.mark.keras, pytest.mark.slow]

TOKENS, IMAGES = normal(64, 8, 32), normal(32, 8, 8, 3)


def uneven(model, maker, readers, gain):
    """The same function, with the channels between `maker` and its `readers` far apart."""
    for weight in model.get_layer(maker).trainable_weights:
        weight.assign(numpy(weight) * gain)
    for name in readers:
        kernel = model.get_layer(name).weights[0]
        kernel.assign(numpy(kernel) / gain[:, None])
    return model


def outliers(count, size=40):
    return np.float32([size] * 2 + [1] * (count - 2))


def transformer():
    def body(x):
        y = L.LayerNormalization(name="norm")(x)
        gated = L.Dense(48, "gelu", name="up")(y) * L.Dense(48, name="gate")(y)
        return L.Dense(32, name="down")(gated)

    model = uneven(functional(body, (8, 32)), "norm", ["up", "gate"], outliers(32))
    return uneven(model, "gate", ["down"], outliers(48)), TOKENS


def attention():
    def body(x):
        return L.MultiHeadAttention(2, 16, name="attention")(x, x)

    model = functional(body, (8, 32))
    _, _, _, _, value, bias, output, _ = model.get_layer("attention").weights
    gain = outliers(32).reshape(2, 16)
    for weight, factor in ((value, gain), (bias, gain), (output, 1 / gain[..., None])):
        weight.assign(numpy(weight) * factor)
    return model, TOKENS


def convolutions(activation, gain, reader=lambda: L.Conv2D(16, 3, name="reader")):
    def body(x):
        x = L.BatchNormalization(name="norm")(L.Conv2D(16, 3, use_bias=False)(x))
        return L.Flatten()(reader()(L.Activation(activation)(x)))

    return uneven(functional(body, (8, 8, 3)), "norm", ["reader"], gain), IMAGES


def depthwise():
    return L.DepthwiseConv2D(3, name="reader")


def squeeze_excite():
    def body(x):
        x = L.Conv2D(16, 3, activation="relu", name="maker")(x)
        gate = L.Conv2D(16, 1, activation="sigmoid", name="gate")
        x = L.Multiply()([x, gate(L.GlobalAveragePooling2D(keepdims=True)(x))])
        return L.Flatten()(L.Conv2D(8, 1, name="reader")(x))

    return uneven(functional(body, (8, 8, 3)), "maker", ["gate", "reader"], outliers(16)), IMAGES


def patches():
    """The position table takes away a large offset, which would set the convolution's range."""

    def body(x):
        tokens = L.Reshape((4, 16))(L.Conv2D(16, 4, 4, name="patches")(x))
        return L.Dense(8)(L.LayerNormalization()(tokens + (normal(4, 16) - 20)))

    model = functional(body, (8, 8, 3))
    model.get_layer("patches").bias.assign(np.full(16, 20, "f"))
    return model, IMAGES


HIGH, PER_TENSOR = {"effort": "high"}, {"weight": Auto(per_channel=False), "effort": "high"}
CASES = {
    "SmoothQuant": (transformer, {}),
    "SmoothQuant on TensorRT": (transformer, {"target": "tensorrt"}),
    "across heads": (attention, {}),
    "ReLU": (lambda: convolutions("relu", outliers(16)), {}),
    "ReLU on OpenVINO": (lambda: convolutions("relu", outliers(16)), {"target": "openvino"}),
    "SiLU": (lambda: convolutions("silu", outliers(16, 100), depthwise), {}),
    "hard-swish": (lambda: convolutions("hard_silu", outliers(16, 100), depthwise), {}),
    "squeeze-excite": (squeeze_excite, {}),
    "ReLU6": (lambda: convolutions("relu6", outliers(16, 100) / 100, depthwise), HIGH),
    "one scale a tensor": (lambda: convolutions("relu", outliers(16), depthwise), PER_TENSOR),
    "GPTQ": (lambda: convolutions("relu", np.ones(16, "f")), {"weight": Auto(bits=4), **HIGH}),
    "patches": (patches, {}),
}


@pytest.mark.parametrize("case", CASES)
def test_step_0_is_as_good_as_quantize_and_trains_on_from_there(case):
    make, settings = CASES[case]
    (model, x), config = make(), ef.QuantConfig(repair=False, **settings)
    (expected,) = outputs_of(model, x)
    best = ef.quantize(model, x, config=config)
    fast = ef.quantize(model, x, config=config, effort="fast")
    qat = ef.prepare_qat(model, x, config=config)
    result = assert_ships_as_trained(qat, x, steps=2)
    start = sqnr(expected, outputs_of(qat, x)[0])
    assert start > sqnr(expected, run(best, x)) - 0.5
    assert start > sqnr(expected, run(fast, x)) + 1
    assert kernels(result) == kernels(best)
    trained(qat, x, expected, optimizer=keras.optimizers.Adam(1e-6))
    assert_ships_as_trained(qat, x * 1.5, steps=2)
    assert sqnr(expected, outputs_of(qat, x)[0]) > start - 1


def test_the_weights_stay_the_users_own():
    model, x = transformer()
    qat = ef.prepare_qat(model, x)
    ef.qat.set_enabled(qat, False)
    np.testing.assert_array_equal(outputs_of(qat, x)[0], outputs_of(model, x)[0])


def test_biases_are_corrected():
    model, x = functional(L.Dense(16), (64,)), 5 + normal(256, 64, scale=0.1)
    config, (expected,) = ef.QuantConfig(weight=Auto(bits=3)), outputs_of(model, x)
    drifts = []
    for effort in ("fast", "default"):
        qat = ef.prepare_qat(model, x, config=config, effort=effort)
        assert_ships_as_trained(qat, x, steps=1)
        drifts.append(np.abs((outputs_of(qat, x)[0] - expected).mean(axis=0)).max())
    assert drifts[1] < drifts[0] / 20


@pytest.mark.parametrize("frozen", [False, True])
def test_a_normalization_trains_with_the_corrected_bias(frozen):
    def body(x):
        return L.BatchNormalization(momentum=0.5)(L.Dense(16, use_bias=False)(x))

    x, config = 5 + normal(256, 64, scale=0.1), ef.QuantConfig(None, Auto(bits=3))
    qat = ef.prepare_qat(functional(body, (64,)), x, config=config)
    ef.qat.freeze(qat, batch_normalization=frozen)
    for _ in range(30):
        in_training = numpy(qat(x, training=True))
    assert sqnr(in_training, outputs_of(qat, x)[0]) > 50


def test_the_start_is_in_the_record_that_the_debugger_replays():
    model, x = transformer()
    result = ef.convert(ef.prepare_qat(model, x))
    metadata = {entry.key: entry.value for entry in result.model.metadata_props}
    assert [name for name, _ in json.loads(metadata["eightfold.rewrites"])["steps"]].count(
        "rescale"
    ) == 2
    assert ef.QuantizationDebugger(model, x, quantized_model=result).verdict().healthy


def spiky():
    """One layer reads rare, huge values that no gain can even out."""

    def body(x):
        spikes = keras.ops.exp(2 * L.Dense(32, name="first")(x))
        return L.Dense(8, name="last")(L.LayerNormalization()(L.Dense(32, name="middle")(spikes)))

    return functional(body, (8, 32)), TOKENS


def test_repairs_are_in_force():
    model, x = spiky()
    (expected,) = outputs_of(model, x)
    plain = ef.prepare_qat(model, x, config=ef.QuantConfig(repair=False))
    qat = ef.prepare_qat(model, x)
    assert sqnr(expected, outputs_of(plain, x)[0]) < 17 < 25 < sqnr(expected, outputs_of(qat, x)[0])
    result = assert_ships_as_trained(qat, x)
    assert "'middle'" in result.check.repairs[0]
    assert "middle" in ef.qat.float_layers(qat)
    few_bits = ef.prepare_qat(model, x, config=ef.QuantConfig(weight=Auto(bits=6)))
    assert "middle" not in ef.qat.float_layers(few_bits)
    assert kernels(result)["MatMulIntegerToFloat"] == 2


@pytest.mark.parametrize("make", [transformer, spiky, CASES["SiLU"][0]])
def test_the_start_survives_every_way_of_saving(make, tmp_path):
    model, x = make()
    qat = ef.prepare_qat(model, x)
    qat.save(tmp_path / "qat.keras")
    qat.save_weights(tmp_path / "qat.weights.h5")
    fresh = [ef.prepare_qat(make()[0], effort=effort) for effort in ("fast", "default")]
    for each in fresh:
        each.predict(x, verbose=0)  # A compiled step must not keep the old quantizers.
        each.load_weights(tmp_path / "qat.weights.h5")
    if make is not spiky:
        fresh.append(ef.prepare_qat(model))
        fresh[-1].set_weights(qat.get_weights())
    expected = qat.predict(x, verbose=0)
    for each in (ef.load_qat(tmp_path / "qat.keras"), *fresh):
        np.testing.assert_array_equal(each.predict(x, verbose=0), expected)
        np.testing.assert_array_equal(run(ef.convert(each), x), run(ef.convert(qat), x))


def test_weights_load_into_a_model_of_fewer_bits(tmp_path):
    model, x = transformer()
    ef.prepare_qat(model, x).save_weights(tmp_path / "qat.weights.h5")
    narrow = ef.prepare_qat(model, config=ef.QuantConfig(weight=Auto(bits=4)))
    narrow.load_weights(tmp_path / "qat.weights.h5")
    assert assert_ships_as_trained(narrow, x).plan.weight_site("up").format.bits == 4
    narrow = ef.prepare_qat(model, config=ef.QuantConfig(weight=Auto(bits=4), effort="fast"))
    with pytest.raises(ValueError, match="another weight, and with another effort"):
        narrow.load_weights(tmp_path / "qat.weights.h5")


def test_weights_without_a_start(tmp_path):
    model, x = transformer()
    qat, plain = ef.prepare_qat(model, x), ef.prepare_qat(model, x, effort="fast")
    expected = outputs_of(qat, x)
    model.save_weights(tmp_path / "float.weights.h5")
    qat.load_weights(tmp_path / "float.weights.h5", skip_mismatch=True)
    np.testing.assert_array_equal(outputs_of(qat, x), expected)
    qat.set_weights(plain.get_weights())
    np.testing.assert_array_equal(outputs_of(qat, x), outputs_of(plain, x))


def test_gptq_leaves_a_frozen_layer_alone():
    model, x = convolutions("relu", np.ones(16, "f"))
    model.get_layer("reader").trainable = False
    qat = ef.prepare_qat(model, x, effort="high")
    np.testing.assert_array_equal(*(numpy(m.get_layer("reader").kernel) for m in (model, qat)))


def test_a_normalization_with_no_layer_to_fold_into_ships_its_shift_as_trained():
    """With the code 127 for every gain, the int32 bias is a median 0.002 input steps off."""

    def body(x):
        x = L.BatchNormalization(name="norm")(L.Conv2D(16, 3, activation="relu")(x))
        return L.Conv2D(8, 3, padding="same")(x)

    qat = ef.prepare_qat(functional(body, (8, 8, 3)), IMAGES, effort="fast")
    graph = Graph(assert_ships_as_trained(qat, IMAGES, steps=2))
    gamma, beta, mean, variance = map(numpy, qat.get_layer("norm").weights)
    gain = gamma / np.sqrt(variance + 1e-3)
    np.testing.assert_allclose(
        graph.codes("norm").ravel() * graph.scale("norm", 1), gain, rtol=1e-5
    )
    error = graph.codes("norm", 2) * graph.scale("norm", 2) - (beta - mean * gain)
    assert np.median(np.abs(error / (gain * graph.scale("norm", 0)))) < 2e-4
