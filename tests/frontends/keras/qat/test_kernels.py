"""Weights that a layer computes with before it uses them train quantized, and ship in integers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
from keras import layers as L, ops

import eightfold as ef
from eightfold.frontends.keras.registry import OPERATIONS
from tests.support import Graph, float_kernels, kernels, normal, run, sqnr
from tests.support.keras_models import (
    assert_exports_exactly,
    assert_ships_as_trained,
    functional,
    numpy,
    outputs_of,
    trained,
)

pytestmark = [pytest.mark.keras, pytest.mark.slow]

IDS = np.random.default_rng(0).integers(1, 500, (16, 6)).astype("int32")


@pytest.mark.parametrize("when", ["before", "after"])
def test_lora(when, tmp_path):
    def body(ids):
        x = L.Conv1D(16, 3)(L.Embedding(500, 16)(ids))
        return L.Dense(4, name="head")(L.EinsumDense("abc,cde->abde", (4, 2, 8), bias_axes="de")(x))

    def with_lora(model):
        for layer in model.layers[1:]:
            layer.enable_lora(2)
        return model

    model = functional(body, (6,), dtype="int32")
    prepare = lambda x: ef.prepare_qat(x, IDS)  # noqa: E731
    qat = prepare(with_lora(model)) if when == "before" else with_lora(prepare(model))
    before, base = Graph(ef.convert(qat)).codes("head"), numpy(qat.get_layer("head")._kernel).copy()
    trained(qat, IDS, normal(16, 4, 2, 4), 3, keras.optimizers.Adam(0.01))
    result = assert_ships_as_trained(qat, IDS)
    assert not {"Gather", "Conv", "MatMul"} & {
        x.op_type for x in result.plan.layers if x.status != "integer"
    }
    assert (Graph(result).codes("head") != before).any()
    np.testing.assert_array_equal(numpy(qat.get_layer("head")._kernel), base)
    qat.save(tmp_path / "qat.keras")
    assert sqnr(run(result, IDS), run(ef.convert(tmp_path / "qat.keras"), IDS)) > 40


class Head(keras.Layer):
    def __init__(self, table):
        super().__init__()
        self.table = table

    def call(self, x):
        return ops.matmul(x, ops.transpose(self.table.embeddings))


@pytest.mark.parametrize("kind", ["ReversibleEmbedding", "Embedding"])
def test_a_tied_head_shares_its_codes_with_its_table(kind):
    if not hasattr(L, kind):
        pytest.skip("This Keras has no ReversibleEmbedding.")
    table = getattr(L, kind)(500, 64)

    def body(ids):
        x = L.LayerNormalization(name="norm")(L.Dense(64)(table(ids)))
        return Head(table)(x) if kind == "Embedding" else table(x, reverse=True)

    model = functional(body, (6,), dtype="int32")
    model.get_layer("norm").gamma.assign(np.float32([20] + [1] * 63))
    qat = trained(ef.prepare_qat(model, IDS), IDS, normal(16, 6, 500))
    result = assert_ships_as_trained(qat, IDS, steps=1)
    assert float_kernels(result) == 0
    assert sum(np.prod(x.dims) == 500 * 64 for x in result.model.graph.initializer) == 1


@pytest.mark.parametrize("kind", [L.GRUCell, L.LSTMCell])
def test_a_recurrent_cell_in_a_layer_of_the_users(kind):
    """It has two kernels, and a bias that belongs to neither."""

    class Twice(keras.Layer):
        def build(self, shape):
            self.cell = kind(8)
            self.cell.build(shape)

        def call(self, x):
            states = [x] * len(keras.tree.flatten(self.cell.state_size))
            return self.cell(x, self.cell(x, states)[1])[0]

    x = normal(16, 8)
    qat = trained(ef.prepare_qat(functional(Twice(), (8,)), x), x, x)
    assert kernels(assert_ships_as_trained(qat, x))["QGemm"] >= 2


def test_layers_inside_time_distributed():
    def body(x):
        frame = keras.Sequential([L.Conv2D(8, 3), L.BatchNormalization(), L.ReLU(), L.Flatten()])
        return L.TimeDistributed(L.Dense(4, activation="relu"))(L.TimeDistributed(frame)(x))

    x = normal(8, 3, 5, 5, 2)
    qat = trained(ef.prepare_qat(functional(body, (None, 5, 5, 2)), x), x, normal(8, 3, 4))
    assert float_kernels(assert_ships_as_trained(qat, x[:, :2], steps=1)) == 0


def test_time_distributed_passes_each_step_its_mask():
    ids = IDS.reshape(8, 2, 6) * (np.arange(6) < 4)
    model = functional(
        lambda x: L.TimeDistributed(L.LSTM(8))(L.Embedding(500, 8, mask_zero=True)(x)),
        (2, 6),
        dtype="int32",
    )
    assert_exports_exactly(model, ids.astype("int32"))


def test_a_trace_leaves_other_threads_their_backend(monkeypatch):
    model, x = functional(lambda x: ops.tanh(L.Dense(4)(x)), (3,)), normal(2, 3)
    expected, lowering, seen = outputs_of(model, x), OPERATIONS["tanh"], []

    def beside(tensor):
        with ThreadPoolExecutor(1) as pool:
            seen.append(pool.submit(lambda: (ops.is_tensor(tensor), outputs_of(model, x))).result())
        return lowering(tensor)

    monkeypatch.setitem(OPERATIONS, "tanh", beside)
    with ThreadPoolExecutor(2) as pool:  # And two traces at once do not mix.
        list(pool.map(lambda _: assert_exports_exactly(model, x), range(2)))
    assert len(seen) == 2
    for is_tensor, outputs in seen:
        assert not is_tensor
        np.testing.assert_array_equal(outputs, expected)


def test_two_threads_in_one_replacement_keep_its_weights_whole():
    meeting, state = threading.Barrier(2, timeout=60), {"meets": False, "kernels": []}

    class Mine(keras.Layer):
        def __init__(self, layer, config):
            super().__init__()
            self.layer = layer

        def call(self, x):
            if state["meets"]:
                meeting.wait()
                state["kernels"].append(qat.get_layer("dense").kernel)
                meeting.wait()
            return ops.matmul(x, self.layer.kernel) + self.layer.bias

    config, x = ef.QuantConfig(weight=ef.quanters.Auto(bits=3)), normal(8, 8)
    config.add_qat_layer_mapping(L.Dense, Mine)
    qat = ef.prepare_qat(functional(L.Dense(4, name="dense"), (8,)), x, config=config)
    variable, expected = qat.get_layer("dense").kernel, outputs_of(qat, x)
    assert sqnr(expected[0], run(ef.convert(qat), x)) > 35
    state["meets"] = True
    with ThreadPoolExecutor(2) as pool:
        for outputs in pool.map(lambda _: outputs_of(qat, x), range(2)):
            np.testing.assert_array_equal(outputs, expected)
    assert [kernel is variable for kernel in state["kernels"]] == [True, True]


def test_a_qat_model_is_not_saved_as_h5(tmp_path):
    qat, path = ef.prepare_qat(functional(L.Dense(4), (8,))), tmp_path / "qat.h5"
    path.write_text("older")
    with pytest.raises(ef.ModelError, match=r"name\.keras"):
        qat.save(path)
    assert path.read_text() == "older"
    with pytest.raises(ef.ModelError, match=r"name\.keras"):
        keras.saving.save_model(qat, path)
