"""Training rounds by the quickest means of each backend, and all must give the file's grid."""

import keras
import numpy as np
import onnx
import pytest
from keras import layers as L

import eightfold as ef
from eightfold import arithmetic
from eightfold.arithmetic import Format
from tests.support import kernels, normal
from tests.support.keras_models import assert_ships_as_trained, functional, small_cnn, trained

pytestmark = pytest.mark.keras


@pytest.mark.parametrize("bounds", [(-1.3, 2.1), (0, 0.7), (-0.9, 0), (0, 0)])
@pytest.mark.parametrize(
    "format",
    [
        Format(),
        Format(2),
        Format(16),
        Format(5, symmetric=True),
        Format(signed=True, symmetric=True),
        Format(4, signed=True, symmetric=True, narrow=True),
    ],
    ids=str,
)
def test_a_training_step_rounds_as_the_file_does(format, bounds):
    quantizer = ef.qat.ActivationQuantizer(format=format, tracking="fixed")
    quantizer.start_at(*bounds)
    x, (scale, zero_point) = normal(4096), quantizer.qparams(np)
    expected = arithmetic.quantize(x, scale, zero_point, format) - zero_point
    steps = keras.ops.convert_to_numpy(quantizer(x, training=True)) / scale
    np.testing.assert_allclose(steps, np.rint(steps), atol=0.02)
    assert np.abs(np.rint(steps) - expected).max() <= 1
    assert np.mean(np.rint(steps) != expected) < 0.01  # Only values at a tie may differ.


def test_verify_says_how_far_the_file_is_from_the_qat_model():
    images = normal(8, 16, 16, 3)
    qat = ef.prepare_qat(small_cnn(), images)
    result = ef.convert(qat)
    report = ef.verify(qat, result, images)
    assert report.steps_from_training < 1
    assert "As trained" in str(report)
    assert result.verify(images).steps_from_training is None
    qat.trainable_weights[0].assign(-qat.trainable_weights[0])
    assert ef.verify(qat, result, images).steps_from_training > 5


def test_outputs_are_compared_with_the_qat_models_by_name_and_nan_is_no_match():
    model = functional(lambda x: {"a": L.Dense(3)(x), "b": L.Dense(3)(x)}, (8,))
    x = normal(16, 8)
    qat = ef.prepare_qat(model, x)
    file = ef.convert(qat).model
    file.graph.output.reverse()
    assert ef.verify(qat, file, x).steps_from_training < 1
    result = file.graph.output[0]
    file.graph.node.append(onnx.helper.make_node("Sqrt", ["before"], [result.name]))
    next(node for node in file.graph.node if result.name in node.output).output[0] = "before"
    assert ef.verify(qat, file, x).steps_from_training == np.inf


def test_normalization_after_an_activation_trains_and_ships_in_integers():
    def body(x):
        x = L.BatchNormalization()(L.Conv2D(8, 3, activation="relu")(x))
        return L.Conv2D(4, 1)(L.MaxPooling2D()(x))

    images = normal(16, 10, 10, 3)
    qat = trained(
        ef.prepare_qat(functional(body, (10, 10, 3)), images), images, normal(16, 4, 4, 4)
    )
    counts = kernels(assert_ships_as_trained(qat, images))
    assert (counts["QLinearConv"], counts["QuantizeLinear"]) == (3, 1)
