"""keras-hub's tasks, at very small sizes, export exactly and run in integers."""

import functools

import keras
import numpy as np
import pytest

import eightfold as ef
from tests.support import run, run_all, sqnr
from tests.support.keras_models import assert_exports_exactly, feeds_for, outputs_of, seasoned

pytestmark = pytest.mark.keras
keras_hub = pytest.importorskip("keras_hub", exc_type=ImportError)
hub = keras_hub.models

SHAPE = (32, 32, 3)
TEXT = {"vocabulary_size": 50, "num_layers": 1, "hidden_dim": 16, "intermediate_dim": 32}


def resnet(strides, shape=SHAPE):
    """JAX compiles each operation anew for each shape, so there are few stacks and few sizes."""
    blocks = [1] * len(strides)
    return hub.ResNetBackbone(
        [64], [7], [64] * len(blocks), blocks, strides, "basic_block", image_shape=shape
    )


TASKS = {
    "bert": lambda: hub.BertTextClassifier(hub.BertBackbone(num_heads=2, **TEXT), 3),
    "deberta": lambda: hub.DebertaV3TextClassifier(
        hub.DebertaV3Backbone(num_heads=2, bucket_size=8, **TEXT), 3
    ),
    "gpt2": lambda: hub.GPT2CausalLM(hub.GPT2Backbone(num_heads=2, **TEXT)),
    "llama": lambda: hub.LlamaCausalLM(
        hub.LlamaBackbone(num_query_heads=4, num_key_value_heads=2, **TEXT)
    ),
    "vit": lambda: hub.ViTImageClassifier(hub.ViTBackbone(SHAPE, 16, 1, 2, 16, 32), 5),
    "resnet": lambda: hub.ResNetImageClassifier(resnet([1], (None, None, 3)), 5),
    "deeplab": lambda: hub.DeepLabV3ImageSegmenter(
        hub.DeepLabV3Backbone(
            resnet([1, 2]), "P3", 2, [2], low_level_feature_key="P2", image_shape=SHAPE
        ),
        3,
    ),
    "retinanet": lambda: hub.RetinaNetObjectDetector(
        hub.RetinaNetBackbone(resnet([1, 2]), 3, 4, True, image_shape=SHAPE), 3, "yxyx"
    ),
}


@functools.cache
def task(name):
    keras.utils.set_random_seed(0)
    return seasoned(TASKS[name]())


def batch(model, count, length, side):
    random = np.random.default_rng(0)
    if not isinstance(model.input, dict):
        sizes = [size or side for size in model.input.shape[1:]]
        return random.uniform(0, 1, (count, *sizes)).astype("f")
    features = {
        "token_ids": random.integers(1, 50, (count, length)),
        "padding_mask": np.arange(length) < random.integers(3, length, (count, 1)),
        "segment_ids": random.integers(0, 2, (count, length)),
    }
    return {name: features[name].astype(x.dtype) for name, x in model.input.items()}


@pytest.mark.parametrize("name", TASKS)
def test_a_task_exports_exactly_with_its_dynamic_sizes(name):
    model = task(name)
    count = 3 if all(keras.tree.flatten(model.input)[0].shape[1:]) else 1
    assert_exports_exactly(model, batch(model, count, 67, 131))


@pytest.mark.parametrize("way", ["ptq", "qat"])
@pytest.mark.parametrize("name", TASKS)
def test_a_task_runs_in_integers(name, way):
    model = task(name)
    x = batch(model, 2, 8, 64)
    result = ef.quantize(model, x) if way == "ptq" else ef.convert(ef.prepare_qat(model, x))
    assert all("positions" in why for why in result.verify(x).float_layers.values())
    ours = run_all(result, feeds_for(result.model, x))
    assert min(map(sqnr, outputs_of(model, x), ours)) > 25


def test_raw_photos_of_any_size_go_through_the_converter_in_the_file(tmp_path):
    converter = keras_hub.layers.ResNetImageConverter((32, 32), [0.02, 0.01, 0.015], [-2, -1, -1.5])
    preprocessor = hub.ResNetImageClassifierPreprocessor(converter)
    model = seasoned(hub.ResNetImageClassifier(resnet([1]), 5, preprocessor=preprocessor))
    random = np.random.default_rng(0)
    photos = [random.uniform(0, 255, (2, *x, 3)).astype("f") for x in ((40, 61), (52, 35))]
    qat = ef.prepare_qat(model, photos)
    qat.compile(optimizer=keras.optimizers.SGD(0.0), loss="mse", metrics=None)
    ef.qat.freeze(qat)
    qat.fit(photos[0], np.zeros((2, 5), "f"), verbose=0)
    qat.save(tmp_path / "qat.keras")
    for result in (ef.quantize(model, photos), ef.convert(tmp_path / "qat.keras")):
        for x in photos:
            assert sqnr(model.predict(x, verbose=0), run(result, x)) > 30


def test_a_tokenizer_is_applied_to_texts_and_pairs(tmp_path):
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] a good bad film not".split()
    preprocessor = hub.BertTextClassifierPreprocessor(hub.BertTokenizer(words), sequence_length=8)
    model = hub.BertTextClassifier(task("bert").backbone, 3, preprocessor=preprocessor)
    texts = ["a good film", "not a bad film", "bad", "good good film"]
    with pytest.warns(ef.EightfoldWarning, match="no tokenizer.*'token_ids'"):
        result = ef.quantize(model, (texts, texts[::-1]))
    (expected,) = outputs_of(model, preprocessor(texts))  # `predict` needs TensorFlow Text.
    assert sqnr(expected, result.predict(texts)[0]) > 25
    ef.prepare_qat(model, texts).save(tmp_path / "qat.keras")
    with pytest.warns(ef.EightfoldWarning, match="no tokenizer"):
        assert ef.convert(tmp_path / "qat.keras").verify(texts).sqnr > 25
