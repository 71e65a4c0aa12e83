"""The preprocessing layers of tabular models export exactly, and stay exact when quantized."""

import keras
import numpy as np
import pytest
from keras import layers as L, ops

import eightfold as ef
from tests.support import normal, run, run_all, sqnr
from tests.support.keras_models import assert_exports_exactly, exported, functional, outputs_of

pytestmark = [pytest.mark.keras, pytest.mark.slow]
needs_tensorflow = pytest.mark.extras  # Keras's lookups run in it, on every backend.
both_ways = pytest.mark.parametrize(
    "quantize", [ef.quantize, lambda *both: ef.convert(ef.prepare_qat(*both))], ids=["ptq", "qat"]
)

MODES = ("int", "one_hot", "multi_hot", "count")
VOCABULARY = [12, -7, 1, 40, 2**30 + 1, 0]
TOKENS = np.array([[12, 12, -7], [0, 1, 2], [2**30, 2**30 + 1, -8], [40, 41, 99]])


def adapted(layer, data):
    layer.adapt(data)
    return layer


def test_category_encoding():
    def body(x, column, weights):
        encoded = [L.CategoryEncoding(5, mode)(y) for mode in MODES[1:] for y in (x, column)]
        return [*encoded, L.CategoryEncoding(5, "count")(x, count_weights=weights * 0.5)]

    x = np.array([[0, 4, 4], [1, 2, 3]], "int32")
    assert_exports_exactly(functional(body, (3,), (1,), (3,), dtype="int32"), [x, x[:, :1], x])


def test_discretization_at_and_between_its_boundaries():
    many = np.linspace(-2, 2, 65).tolist()
    cases = [L.Discretization([-1.0, 0.0, 0.0, 0.5], output_mode=mode) for mode in MODES]
    cases += [L.Discretization(many[:count]) for count in (1, 63, 64)]
    cases.append(adapted(L.Discretization(num_bins=4), normal(50, 45)))
    x = np.float32([*many, -np.inf, np.inf, 9, 1e-8, *normal(21)]).reshape(2, 45)
    assert_exports_exactly(functional(lambda x: [case(x) for case in cases], (45,)), x)


@needs_tensorflow
def test_integer_lookup():
    cases = [
        L.IntegerLookup(vocabulary=VOCABULARY, output_mode=mode, **options)
        for mode in MODES
        for options in ({}, {"num_oov_indices": 3, "mask_token": 99})
    ]
    cases += [
        L.IntegerLookup(10, vocabulary=VOCABULARY, output_mode="count", pad_to_max_tokens=True),
        L.IntegerLookup(vocabulary=[1, 12], output_mode="tf_idf", idf_weights=[0.5, 2.0]),
        L.IntegerLookup(vocabulary=[12]),
        L.IntegerLookup(vocabulary=[*range(300, 0, -3), 2**30 + 1]),
        adapted(L.IntegerLookup(mask_token=0), TOKENS[:2]),
        adapted(L.IntegerLookup(output_mode="tf_idf"), TOKENS[:2]),
    ]
    model = functional(lambda x: [case(x) for case in cases], (3,), dtype="int64")
    assert_exports_exactly(model, TOKENS)


@needs_tensorflow
@pytest.mark.parametrize("options", [{}, {"num_oov_indices": 2, "mask_token": 99, "oov_token": -5}])
def test_an_inverted_lookup(options):
    lookup = L.IntegerLookup(vocabulary=VOCABULARY, invert=True, **options)
    model, x = functional(lookup, (1,), dtype="int64"), np.arange(-2, 12)[:, None]
    np.testing.assert_array_equal(run(exported(model), x), outputs_of(model, x)[0])


@needs_tensorflow
def test_hashing_is_refused_with_its_cause():
    with pytest.raises(ef.EightfoldError, match="hashes numbers as text"):
        exported(functional(L.Hashing(4), (1,), dtype="int64"))


@both_ways
def test_bins_are_found_before_the_input_is_quantized(quantize):
    def body(x):
        bins = L.Discretization(np.linspace(-2, 2, 99).tolist())(x)
        embedded = L.Flatten()(L.Embedding(100, 8)(bins))
        return [bins, L.Dense(4)(L.Concatenate()([L.Dense(4)(x), embedded]))]

    model, x = functional(body, (3,)), normal(64, 3)
    (bins, scores), expected = run_all(quantize(model, x), x), outputs_of(model, x)
    np.testing.assert_array_equal(bins, expected[0])
    assert sqnr(expected[1], scores) > 30


@needs_tensorflow
@both_ways
def test_a_feature_space_of_numbers(quantize):
    import tensorflow as tf

    keras.utils.set_random_seed(0)
    data = {name: normal(64, 1, seed=i, scale=50) for i, name in enumerate(("age", "pay", "raw"))}
    data |= {"raw": data["raw"] / 50, "zip": np.resize(TOKENS, (64, 1)).astype("int32")}
    kinds = ("float_normalized", "integer_categorical", "float")
    features = dict(zip(("pay", "zip", "raw"), kinds, strict=True))
    space = keras.utils.FeatureSpace(
        features | {"age": keras.utils.FeatureSpace.float_discretized(4)}
    )
    space.adapt(tf.data.Dataset.from_tensor_slices(data).batch(64))
    hidden = L.Dense(8)(space.get_encoded_features())
    model = keras.Model(space.get_inputs(), L.Dense(3)(ops.relu(hidden)))
    assert_exports_exactly(model, data)
    result = quantize(model, data)
    assert not result.plan.float_layers.keys() & {
        layer.name for layer in model.layers if layer.trainable_weights
    }
    assert sqnr(outputs_of(model, data)[0], run(result, data)) > 30
