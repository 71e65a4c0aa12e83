"""What a float export keeps of a model's structure, and what it says when it cannot."""

import math

import keras
import numpy as np
import pytest
from keras import layers as L, ops

import eightfold as ef
from eightfold.frontends.keras.registry import LAYERS
from tests.support import Graph, float_kernels, kernels, normal
from tests.support.keras_models import (
    assert_exports_exactly,
    exported,
    functional,
    small_cnn,
    subclassed,
)

pytestmark = pytest.mark.keras


def dims(value):
    return [dim.dim_value or None for dim in value.type.tensor_type.shape.dim]


def test_nodes_are_named_by_path_and_a_repeated_call_gets_a_suffix():
    inner = keras.Sequential([L.Conv2D(3, 1, name="conv")], name="block1")
    backbone = keras.Sequential([keras.Input((4, 4, 3)), inner], name="backbone")
    model = functional(lambda x: L.Dense(2, name="head")(backbone(backbone(x))), (4, 4, 3))
    graph = Graph(assert_exports_exactly(model, normal(2, 4, 4, 3)))
    assert graph.nodes["backbone/block1/conv"].op_type == "Conv"
    assert graph.nodes["backbone/block1/conv_1"].op_type == "Conv"
    assert graph.nodes["head"].op_type == "MatMul"


def test_names_order_layout_types_and_dynamic_axes_are_kept():
    image, ids = (
        keras.Input((None, None, 3), name="z_image"),
        keras.Input((2,), dtype="int64", name="ids"),
    )
    outputs = [L.Conv2D(4, 3, name="map")(image), L.Embedding(5, 8, name="looked_up")(ids)]
    model = keras.Model([image, ids], outputs)
    proto = assert_exports_exactly(model, [normal(2, 5, 7, 3), np.array([[1, 4], [0, 2]])])
    assert [(v.name, dims(v)) for v in (*proto.graph.input, *proto.graph.output)] == [
        ("z_image", [None, None, None, 3]),
        ("ids", [None, 2]),
        ("map", [None, None, None, 4]),
        ("looked_up", [None, 2, 8]),
    ]
    assert proto.graph.input[1].type.tensor_type.elem_type == 7


def test_dict_inputs_and_outputs_go_by_key():
    inputs = {name: keras.Input((3,), name=name) for name in ("b", "a")}
    total = L.Dense(2)(inputs["a"] + 10 * inputs["b"])
    model = keras.Model(inputs, {"sum": total, "again": total, "echo": L.Identity()(inputs["a"])})
    proto = assert_exports_exactly(model, {"a": normal(2, 3), "b": normal(2, 3, seed=1)})
    assert {value.name for value in proto.graph.output} == {"sum", "again", "echo"}


def test_channels_last_costs_one_transpose():
    assert [node.op_type for node in exported(small_cnn()).graph.node].count("Transpose") == 1


def test_subclassed_model_runs_on_integer_kernels():
    model, x = subclassed(), normal(8, 8, 8, 3)
    assert_exports_exactly(model, x)
    result = ef.quantize(model, x)
    assert kernels(result)["QLinearConv"] == 3
    assert float_kernels(result) == 0


class Positions(keras.Layer):
    """Computes with dynamic sizes in the ways that transformer tutorials do."""

    def build(self, shape):
        self.table, self.token = L.Embedding(40, 4), self.add_weight((1, 1, 4))
        self.table.build()
        self.learned = self.add_weight((1, 40, 4))

    def call(self, x):
        batch, length = ops.shape(x)[0], ops.shape(x)[1]
        x = x + self.table(ops.arange(length)) + self.learned[:, :length]
        x = ops.concatenate([ops.tile(self.token, [batch, 1, 1]), x], axis=1)
        heads = ops.reshape(x, (batch, length + 1, 2, 2)) / ops.sqrt(ops.cast(length, "float32"))
        return ops.reshape(heads, (batch * (length + 1), 4)) + ops.zeros((batch * (length + 1), 1))

    def compute_output_shape(self, shape):
        return (None, 4)


def test_dynamic_sizes_stay_dynamic_in_custom_code():
    model = functional(Positions(), (None, 4))
    assert_exports_exactly(model, normal(1, 5, 4), normal(4, 11, 4))


class Causal(keras.Layer):
    """A constant table cut to the length, and sizes that pass through a tensor."""

    def __init__(self):
        super().__init__()
        self.encoding = ops.convert_to_tensor(normal(1, 40, 4))

    def call(self, x):
        batch, length = ops.shape(x)[0], ops.shape(x)[1]
        mask = ops.cast(ops.arange(length)[:, None] >= ops.arange(length), "float32")
        repeats = ops.concatenate([ops.expand_dims(batch, -1), ops.convert_to_tensor([1, 1])], 0)
        masks = ops.tile(ops.reshape(mask, [1, length, length]), repeats)
        return masks @ (x + self.encoding[:, :length])

    def compute_output_shape(self, shape):
        return shape


def test_constant_tables_and_masks_follow_the_length():
    assert_exports_exactly(functional(Causal(), (None, 4)), normal(1, 5, 4), normal(4, 11, 4))


def test_a_dict_of_data_names_the_inputs_of_a_subclassed_model_that_takes_a_list():
    class Two(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = L.Dense(2)

        def call(self, inputs):
            return self.dense(inputs[0]) - inputs[1]

    model, x = Two(), [normal(4, 3), normal(4, 2)]
    model(x)
    proto = assert_exports_exactly(model, x, data={"z": x[0], "a": x[1]})
    assert [value.name for value in proto.graph.input] == ["z", "a"]


def test_the_data_gives_a_subclassed_model_its_inputs():
    class Pair(keras.Model):
        def __init__(self):
            super().__init__()
            self.embed, self.dense = L.Embedding(9, 8), L.Dense(2)

        def call(self, inputs):
            return self.dense(ops.mean(self.embed(inputs["ids"]), axis=1) + inputs["extra"])

    batches = [{"ids": np.ones((2, n), "int32"), "extra": normal(2, 8)} for n in (3, 5)]
    model = Pair()
    model(batches[0])
    proto = assert_exports_exactly(model, *batches, data=batches)
    assert {v.name: dims(v) for v in proto.graph.input} == {"ids": [None, None], "extra": [None, 8]}


def strided(count, last):
    convolutions = [L.Conv1D(4, 3, 2, "same") for _ in range(count)]
    return keras.Sequential([keras.Input((None, 4)), *convolutions, L.Lambda(last, (4,))])


def test_an_axis_stays_dynamic_however_far_strides_shrink_it():
    assert_exports_exactly(
        strided(5, lambda x: ops.mean(x, 1)), normal(1, 256, 4), normal(1, 97, 4)
    )


def test_a_length_is_not_taken_for_the_batch_size():
    model = strided(3, lambda x: ops.sum(x, 1) / ops.cast(ops.shape(x)[1], "float32"))
    assert_exports_exactly(model, normal(8, 12, 4), data=normal(8, 12, 4))


@pytest.mark.slow
def test_sizes_make_grids_limits_and_positions():
    def pooled(x):
        batch, length = ops.shape(x)[:2]
        rows, columns = ops.meshgrid(ops.linspace(-1, 1, length), ops.arange(4.0), indexing="ij")
        y = ops.eye(length) @ (x + rows * columns)
        last = y[:, -1]
        if keras.backend.backend() != "tensorflow":  # It cannot index with arrays.
            last = y[ops.arange(batch), ops.argmax(x[:, :, 0], axis=1)]
        flat = ops.reshape(y, (batch, math.prod(ops.shape(y)[1:])))
        return last + ops.sum(y[:, : ops.minimum(length, 6)], 1) + flat[:, :4]

    model = functional(L.Lambda(pooled, (4,)), (None, 4))
    assert_exports_exactly(model, normal(3, 5, 4), normal(1, 9, 4))


def test_a_call_with_several_arguments_is_told_what_to_do():
    class Two(keras.Model):
        def call(self, a, b):
            return a + b

    model = Two()
    model.add_weight(shape=())
    model(normal(2, 3), normal(2, 3))
    with pytest.raises(ef.EightfoldError, match="one tensor, list or dict"):
        exported(model, {"a": normal(2, 3), "b": normal(2, 3)})


def test_sizes_divide_as_in_python():
    model = strided(1, lambda x: ops.sum(x[:, : -(-ops.shape(x)[1] // 2)], 1))
    assert_exports_exactly(model, normal(1, 14, 4))


class Foreign(keras.Layer):
    def call(self, x):
        return ops.arctan2(x, 1.0) * 0 + ops.tanh(x)


@pytest.mark.parametrize(
    "lowering", [lambda layer, x: ops.tanh(x), lambda layer, x: x.onnx("Tanh")]
)
def test_a_layer_that_cannot_be_opened_needs_a_lowering(lowering):
    model = functional(lambda x: Foreign(name="odd")(L.Dense(3)(x)), (4,))
    with pytest.raises(
        ef.EightfoldError, match=r"(?s)'odd'.*'arctan2'.*register_lowering\(Foreign\)"
    ):
        exported(model)
    ef.register_lowering(Foreign)(lowering)
    try:
        assert_exports_exactly(model, normal(2, 4))
    finally:
        del LAYERS[Foreign]


def backend_add():
    return getattr(keras.src.backend, "ops", keras.src.backend).numpy.add


def test_exporting_leaves_the_model_and_keras_as_they_were():
    model = small_cnn()
    before = model.to_json(), backend_add()
    exported(model)
    assert (model.to_json(), backend_add()) == before
    assert all("call" not in vars(layer) for layer in model.layers)
