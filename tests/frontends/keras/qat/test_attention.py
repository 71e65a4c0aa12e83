"""Keras training simulates the integer attention that its file will have."""

import keras
import numpy as np
import pytest

import eightfold as ef
from tests.support import normal, run, sqnr
from tests.support.recipes import prefer_integer_attention

pytestmark = [pytest.mark.keras, pytest.mark.slow]
L, DATA = keras.layers, normal(4, 200, 64, scale=3)
LAYERS = {
    "fused": lambda x: L.MultiHeadAttention(2, 32, name="a")(x, x),
    "dropout": lambda x: L.MultiHeadAttention(2, 32, dropout=0.1, name="a")(x, x),
    "grouped": lambda x: L.GroupQueryAttention(32, 4, 2, name="a")(x, x, use_causal_mask=True),
}


def block(kind):
    model = keras.Model(x := keras.Input((200, 64)), L.Dense(8, name="out")(LAYERS[kind](x)))
    model.set_weights([normal(*w.shape, seed=i, scale=0.1) for i, w in enumerate(model.weights)])
    return model


def only_attention():
    config = ef.QuantConfig(repair=False)
    config.add_type_config(L.EinsumDense, activation=None, weight=None)
    config.add_name_config("out", activation=None, weight=ef.AUTO)
    return config


def predict(model):
    return model.predict(DATA, verbose=0)


@pytest.mark.parametrize("kind", LAYERS)
def test_the_file_computes_what_was_trained(kind, monkeypatch):
    prefer_integer_attention(monkeypatch)
    model = ef.prepare_qat(block(kind), DATA, config=only_attention())
    before = [np.array(w) for w in model.get_layer("a").get_weights()]
    model.compile(keras.optimizers.SGD(0.01), "mse")
    model.fit(DATA, np.zeros((4, 200, 8)), verbose=0)
    pairs = zip(before, model.get_layer("a").get_weights(), strict=True)
    assert all((old != new).any() for old, new in pairs if old.ndim == 3)

    result, trained = ef.convert(model), predict(model)
    layers = [x for x in result.plan.layers if x.op_type == "MatMul" and x.status == "integer"]
    assert len(layers) == 2
    ef.qat.set_enabled(model, False)
    shipped = run(result, DATA)
    assert sqnr(trained, shipped) > sqnr(predict(model), shipped) + 15


def test_both_kinds_of_saved_file_keep_the_products(monkeypatch, tmp_path):
    prefer_integer_attention(monkeypatch)
    model = ef.prepare_qat(block("fused"), DATA, config=only_attention())
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    without_data = ef.prepare_qat(block("fused"), config=only_attention())
    assert not np.array_equal(predict(without_data), predict(model))
    without_data.load_weights(tmp_path / "m.weights.h5")
    for loaded in (keras.saving.load_model(tmp_path / "m.keras"), without_data):
        np.testing.assert_array_equal(predict(loaded), predict(model))
        np.testing.assert_array_equal(run(ef.convert(loaded), DATA), run(ef.convert(model), DATA))
