"""The export check fails on planted faults, and passes where only rounding differs."""

import keras
import numpy as np
import pytest
from keras import layers as L, ops

import eightfold as ef
from eightfold.frontends.keras.registry import OPERATIONS
from tests.support import normal
from tests.support.keras_models import exported, functional

pytestmark = [pytest.mark.keras, pytest.mark.slow]

X = normal(16, 8)


def around(middle):
    return functional(lambda x: L.Dense(400, name="last")(middle(L.Dense(8)(x))), (8,))


def one_wrong_output(x):
    return x.onnx("Abs") + np.float32(np.arange(400) == 7)


FAULTS = {
    "right for positive inputs": (
        lambda: functional(lambda x: L.Dense(4)(ops.abs(x)), (8,)),
        lambda x: x,
    ),
    "one output of 400": (
        lambda: functional(lambda x: ops.abs(L.Dense(400)(x)), (8,)),
        one_wrong_output,
    ),
    "right for small inputs": (lambda: around(ops.abs), lambda x: ops.minimum(x.onnx("Abs"), 6)),
    "beside large values": (
        lambda: functional(
            lambda x: ops.concatenate([640 * x, ops.abs(L.Dense(4)(x) / 9)], 1), (8,)
        ),
        lambda x: x.onnx("Abs") * 0.9,
    ),
    "three percent": (lambda: around(ops.abs), lambda x: x.onnx("Abs") * 1.03),
    "before an argmax": (
        lambda: functional(lambda x: ops.argmax(ops.abs(L.Dense(9)(x)), 1), (8,)),
        lambda x: x,
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_lowering_stops_every_export(fault, monkeypatch):
    make, wrong = FAULTS[fault]
    model = make()
    qat = ef.prepare_qat(model, X)
    for name in ("abs", "absolute"):
        monkeypatch.setitem(OPERATIONS, name, wrong)
    for export in (
        exported,
        lambda x: ef.quantize(x, X),
        ef.prepare_qat,
        lambda _: ef.convert(qat),
    ):
        with pytest.raises(ef.ModelError, match="differs from Keras"):
            export(model)


def test_the_error_names_the_layer(monkeypatch):
    monkeypatch.setitem(OPERATIONS, "softplus", lambda x: x.onnx("Relu"))
    with pytest.raises(ef.ModelError, match=r"already after 'soft' \(Activation\)"):
        exported(around(L.Activation("softplus", name="soft")))


def test_a_fault_that_only_the_users_data_meets(monkeypatch):
    model = functional(lambda x: L.Dense(4)(L.Embedding(9, 8)(ops.abs(x))), (3,), dtype="int32")
    for name in ("abs", "absolute"):
        monkeypatch.setitem(OPERATIONS, name, lambda x: ops.minimum(x, 1))
    exported(model)
    with pytest.raises(ef.ModelError, match="On your data"):
        exported(model, np.int32([[4, 5, 6]]))


def test_verify_compares_with_keras_itself(monkeypatch):
    """The fault lies beyond the rows and the values that the export was checked on."""
    for name in ("abs", "absolute"):
        monkeypatch.setitem(OPERATIONS, name, lambda x: ops.where(x > 1e4, 0.0, x.onnx("Abs")))
    model = functional(lambda x: L.Dense(4)(ops.abs(x)), (8,))
    x = np.concatenate([X[:2], 1e5 * np.abs(X)])
    result = ef.quantize(model, x, config=ef.QuantConfig(activation=None), effort="fast")
    assert result.verify(x).sqnr < 3
    assert ef.verify(model, result, x).sqnr < 3


def test_a_result_is_not_compared_with_weights_that_changed_after_it():
    model = around(ops.abs)
    result = ef.quantize(model, X)
    model.get_layer("last").kernel.assign(normal(8, 400))
    assert result.verify(X).sqnr > 30


def chaotic(x):
    for _ in range(12):
        x = ops.sin(9 * x)
    return x


@pytest.mark.parametrize(
    "middle",
    [chaotic, lambda x: ops.relu(ops.log(x)), lambda x: ops.floor(x * 3e4) % 2],
    ids=["magnified rounding", "outside its domain", "ties"],
)
def test_a_true_export_passes(middle):
    model = functional(lambda x: middle(L.Dense(64)(x) ** 2 - 1e-3), (8,))
    assert len(exported(model).graph.output) == 1


def test_the_runtimes_inexact_tails_are_no_fault_of_the_export():
    model = functional(lambda x: ops.log(ops.sigmoid(3 * L.Dense(32)(x))), (8,))
    assert len(exported(model, X).graph.output) == 1


def test_ids_given_as_floats():
    model = keras.Sequential([keras.Input((3,)), L.Embedding(9, 8), L.Dense(2)])
    result = ef.quantize(model, ids := np.float32([[1, 8, 3], [0, 2, 7]]))
    assert result.check.verdict == "good" and result.verify(ids).sqnr > 30
