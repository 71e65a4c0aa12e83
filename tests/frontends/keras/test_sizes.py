"""Python code that decides by a dynamic size never gives a wrong file."""

import math

import keras
import numpy as np
import pytest
from keras import layers as L, ops

import eightfold as ef
from tests.support import normal, sqnr
from tests.support.keras_models import assert_exports_exactly, exported, functional, outputs_of

pytestmark = [pytest.mark.keras, pytest.mark.slow]

SHORT = [normal(8, length, 4, seed=length) for length in (8, 12, 16)]


class Custom(keras.Layer):
    def __init__(self, body):
        super().__init__(name="custom")
        self.body = body

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.body(x)


def around(body):
    def whole(x):
        return L.Dense(8)(L.GlobalAveragePooling1D()(Custom(body)(L.Dense(8)(x))))

    return functional(whole, (None, 4))


def window(x):
    return x[:, -32:] if x.shape[1] > 32 else x


def in_chunks(x):
    count = (x.shape[1] + 511) // 512
    return ops.concatenate([x[:, i * 512 : (i + 1) * 512] * (i + 1) for i in range(count)], 1)


def over_its_length(x):
    x = x[:, -6:]
    return x * 6 / x.shape[1]


# Each with a batch size and a length that the traced side is wrong for.
BRANCHES = {
    "window": (window, (2, 100)),
    "far away": (lambda x: -x if x.shape[1] > 20_000 else x, (1, 20_001)),
    "one length": (lambda x: -x if x.shape[1] == 77 else x, (2, 77)),
    "short": (lambda x: -x if x.shape[1] < 4 else x, (2, 3)),
    "odd": (lambda x: -x if x.shape[1] % 2 else x, (2, 9)),
    "min": (lambda x: x[:, : min(x.shape[1], 32)], (2, 33)),
    "batch": (lambda x: -x if ops.shape(x)[0] > 100 else x, (101, 8)),
    "count of chunks": (in_chunks, (1, 600)),
    "cut that looks fixed": (over_its_length, (2, 3)),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_the_file_fails_where_the_other_branch_applies(name):
    body, sizes = BRANCHES[name]
    model, x = around(body), SHORT[1][:3]
    result = ef.quantize(model, SHORT)
    assert sqnr(outputs_of(model, x)[0], result.predict(x)[0]) > 25
    with pytest.raises(ef.ModelError, match="custom was exported only for sizes at which"):
        result.predict(normal(*sizes, 4))


def test_a_trained_file_has_the_guard_too():
    qat = ef.prepare_qat(around(window), SHORT)
    result, x = ef.convert(qat), normal(2, 32, 4)
    assert sqnr(outputs_of(qat, x)[0], result.predict(x)[0]) > 35
    with pytest.raises(ef.ModelError, match="a length is at most 32"):
        result.predict(normal(2, 33, 4))


@pytest.mark.parametrize("target", ["litert", pytest.param("openvino", marks=pytest.mark.extras)])
def test_no_runtime_optimizes_the_guard_away(target):
    result = ef.quantize(around(window), SHORT, target=target)
    assert result.predict(normal(2, 32, 4))[0].shape == (2, 8)
    with pytest.raises(ef.ModelError, match=r"(?i)reshape"):
        result.predict(normal(2, 33, 4))


def test_a_scalar_output_is_guarded():
    model = functional(lambda x: ops.sum(Custom(window)(L.Dense(8)(x))), (None, 4))
    assert_exports_exactly(model, normal(2, 32, 4))
    with pytest.raises(ef.ModelError, match="a length is at most 32"):
        ef.quantize(model, SHORT).predict(normal(2, 33, 4))


def test_data_on_both_sides_is_refused():
    with pytest.raises(ef.ModelError, match="custom was exported only for sizes"):
        ef.quantize(around(window), [*SHORT, normal(8, 100, 4)])


NUMBERS = {
    "NumPy": lambda x: x * float(np.int64(x.shape[1])),
    "math": lambda x: x / math.sqrt(x.shape[1]),
    "int": lambda x: -x if int(x.shape[1]) > 700 else x,
    "loop": lambda x: ops.concatenate([x[:, i : i + 512] for i in range(0, x.shape[1], 512)], 1),
    "set": lambda x: -x if x.shape[1] in {64, 128} else x,
}


@pytest.mark.parametrize("name", NUMBERS)
def test_a_size_read_as_a_number_is_refused(name):
    with pytest.raises(ef.ModelError, match=r"layer 'custom' .* reads it as a number"):
        exported(around(NUMBERS[name]))


def padded(x):
    missing = -x.shape[1] % 5
    return ops.pad(x, [(0, 0), (0, missing), (0, 0)]) if missing > 0 else x


def validated(x):
    if x.shape[1] > 100_000:
        raise ValueError("Too long")
    assert x.shape[0] < 100_000
    return x


HARMLESS = {
    "padding by zero": padded,
    "validation": validated,
    "always true": lambda x: x / max(x.shape[1], 1) if x.shape[0] else x,
    "unused number": lambda x: x / [int(n) for n in x.shape][-1],
    "float arithmetic": lambda x: x * (1.0 / x.shape[1]),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_a_harmless_question_leaves_no_guard(name):
    proto = assert_exports_exactly(around(HARMLESS[name]), normal(1, 10, 4), normal(2, 301, 4))
    assert not any("guard" in node.name for node in proto.graph.node)


def test_a_branch_that_suits_all_sizes_is_kept():
    assert_exports_exactly(around(window), normal(2, 5, 4), normal(2, 99, 4), data=normal(2, 70, 4))


@pytest.mark.skipif(keras.__version__.startswith("3.11."), reason="Its crop needs fixed sizes.")
def test_a_centre_crop_refuses_an_image_that_keras_would_resize():
    model = functional(lambda x: L.Conv2D(4, 1)(L.CenterCrop(8, 8)(x)), (None, None, 3))
    assert_exports_exactly(model, normal(1, 8, 11, 3))
    with pytest.raises(ef.ModelError, match=r"center_crop\w* was exported only"):
        ef.quantize(model, normal(8, 16, 16, 3)).predict(normal(1, 6, 16, 3))
