"""What the file takes where that is not what `call` takes: preprocessors, and states."""

import pickle

import keras
import numpy as np
import pytest
from keras import layers as L

import eightfold as ef
from eightfold.cli import main
from tests.support import float_kernels, normal, run, run_all, sqnr
from tests.support.keras_models import exported, functional, numpy

pytestmark = [pytest.mark.keras, pytest.mark.slow]

PHOTOS = np.random.default_rng(0).uniform(0, 255, (16, 12, 12, 3)).astype("f")


@keras.saving.register_keras_serializable("tests")
class Task(keras.Model):
    def __init__(self, size=12, **kwargs):
        x = keras.Input((size, size, 3), name="x")
        super().__init__(x, L.Dense(10)(L.Flatten()(L.Conv2D(8, 3)(x))), **kwargs)
        self.size = size
        self.preprocessor = keras.Sequential([L.Resizing(size, size), L.Rescaling(1 / 127.5, -1)])

    def predict(self, x, **kwargs):
        return super().predict(self.preprocessor(x), **kwargs)

    def get_config(self):
        return {"size": self.size}


@pytest.mark.parametrize("size", [12, 8])
def test_a_numeric_preprocessor_goes_into_the_file(size, tmp_path):
    model = Task(size)
    expected = model.predict(PHOTOS, verbose=0)
    assert sqnr(expected, run(exported(model, PHOTOS), PHOTOS)) > 80
    ef.prepare_qat(model, PHOTOS).save(tmp_path / "qat.keras")
    for result in (ef.quantize(model, PHOTOS), ef.convert(tmp_path / "qat.keras")):
        assert sqnr(expected, run(result, PHOTOS)) == pytest.approx(
            result.verify(PHOTOS).sqnr, abs=0.1
        )
        assert sqnr(expected, run(result, PHOTOS)) > 30
        assert float_kernels(result) == 0


def test_a_preprocessor_that_call_runs_is_not_applied_twice():
    class Whole(keras.Model):
        def __init__(self):
            super().__init__()
            self.preprocessor, self.dense = L.Rescaling(0.1, 1), L.Dense(2)

        def call(self, x):
            return self.dense(self.features(x))

        def features(self, x):
            return self.preprocessor(x)

        def predict(self, x):
            return super().predict(x, verbose=0)

    model, x = Whole(), normal(4, 3)
    assert sqnr(model.predict(x), run(exported(model, x), x)) > 80


class Letters:
    def tokenize(self, text):
        return [ord(letter) % 32 for letter in text.ljust(6)[:6]]

    def __call__(self, texts):
        return {"ids": np.int32([self.tokenize(text) for text in texts])}


class Reader(keras.Model):
    def __init__(self):
        ids = keras.Input((6,), dtype="int32", name="ids")
        super().__init__({"ids": ids}, L.Dense(2)(L.Flatten()(L.Embedding(32, 8)(ids))))
        self.preprocessor = Letters()

    def predict(self, texts):
        return super().predict(self.preprocessor(texts), verbose=0)


def test_a_tokenizer_is_applied_to_the_data(tmp_path):
    model, texts = Reader(), [f"{word}{n}" for word in ("good", "bad", "déjà") for n in range(7)]
    expected = model.predict(texts)
    (tmp_path / "texts.txt").write_bytes(("\ufeff" + "\r\n".join(texts) + "\r\n\r\n").encode())
    with pytest.warns(ef.EightfoldWarning, match="no tokenizer.*'ids'"):
        result = ef.quantize(model, texts)
    assert sqnr(expected, result.predict(texts)[0]) > 30
    np.testing.assert_allclose(result.predict(texts[0])[0], result.predict(texts)[0][:1], atol=1e-7)
    assert result.verify((texts, expected.argmax(1))).float_accuracy == 1
    batches = [np.array(texts[:16]), np.char.encode(texts[16:])]
    for data in (np.array(texts), batches, tmp_path / "texts.txt", model.preprocessor(texts)):
        with pytest.warns(ef.EightfoldWarning, match="no tokenizer"):
            assert sqnr(result.predict(texts)[0], ef.quantize(model, data).predict(texts)[0]) > 60
    with pytest.warns(ef.EightfoldWarning, match="no tokenizer"):
        assert sqnr(expected, ef.convert(ef.prepare_qat(model, texts)).predict(texts)[0]) > 30


def streaming():
    keras.utils.set_random_seed(0)
    stack = [
        L.Dense(16),
        L.LSTM(8, stateful=True, return_sequences=True, name="lstm"),
        L.GRU(8, stateful=True, name="gru"),
    ]
    return keras.Sequential([keras.Input(batch_shape=(2, 1, 4), name="x"), *stack, L.Dense(3)])


@pytest.mark.parametrize("route", ["float", "quantize", "train"])
def test_states_are_inputs_and_outputs(route):
    """A steady input drives the states far beyond what any one step from zero reaches."""
    model, chunks = streaming(), [1 + normal(2, 1, 4, seed=seed, scale=0.1) for seed in range(12)]
    file = {
        "float": lambda: exported(model),
        "quantize": lambda: ef.quantize(model, chunks).model,
        "train": lambda: ef.convert(ef.prepare_qat(model, chunks)).model,
    }[route]()
    names = ["lstm_state_h", "lstm_state_c", "gru_state_h"]
    assert [value.name for value in file.graph.input] == ["x", *names]
    assert [value.name for value in file.graph.output][1:] == [f"{x}_out" for x in names]
    assert not numpy(model.get_layer("gru").states[0]).any()
    states = [np.zeros((2, 8), "f")] * 3
    for x in chunks:
        actual, *states = run_all(file, {"x": x} | dict(zip(names, states, strict=True)))
        expected = numpy(model(x))
    assert sqnr(expected, actual) > (80 if route == "float" else 30)


def test_a_stateful_model_is_verified_on_its_inputs_alone():
    x = normal(8, 1, 4)
    result = ef.quantize(streaming(), x)
    report = result.verify(x)
    assert (report.samples, len(report.state_outputs)) == (8, 3)
    assert report.sqnr > 25
    assert [each.shape for each in result.predict(x[:3])] == [(3, 3), *[(3, 8)] * 3]


def test_an_h5_file_is_a_model_unless_it_holds_code(tmp_path):
    model, x = functional(L.Dense(4), (8,)), normal(8, 8)
    model.save(tmp_path / "model.h5")
    assert sqnr(run(ef.quantize(model, x), x), run(ef.quantize(tmp_path / "model.h5", x), x)) > 200
    functional(lambda x: L.Dense(4)(L.Lambda(lambda y: y * 2, (8,))(x)), (8,)).save(
        tmp_path / "code.h5"
    )
    with pytest.raises(ef.ModelError, match="holds Python code"):
        ef.quantize(tmp_path / "code.h5", x)
    np.save(tmp_path / "x.npy", x)
    arguments = ["--data", tmp_path / "x.npy", "-o", tmp_path / "int8.onnx", "--trust"]
    assert main(["quantize", *map(str, [tmp_path / "code.h5", *arguments])]) == 0
    model.save_weights(tmp_path / "model.weights.h5")
    with pytest.raises(ef.ModelError, match="only weights"):
        ef.quantize(tmp_path / "model.weights.h5", x)


def test_a_result_can_be_pickled():
    x = normal(8, 8)
    result = ef.quantize(functional(L.Dense(4), (8,)), x)
    expected, loaded = result.predict(x), pickle.loads(pickle.dumps(result))
    np.testing.assert_array_equal(loaded.predict(x), expected)
    assert loaded.verify(x).sqnr > 30


def test_a_model_that_keras_has_quantized_is_refused():
    model = functional(L.Dense(4, name="dense"), (8,))
    model.quantize("int8")
    for function in (ef.quantize, ef.prepare_qat):
        with pytest.raises(ef.ModelError, match="already quantized.*'dense' int8"):
            function(model, normal(4, 8))
