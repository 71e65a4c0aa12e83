"""What users stored with a released version opens whole, and gives what it gave then.

`tests/stored/` has samples from each release whose formats differ. They are never remade.
"""

import json
from pathlib import Path

import keras
import numpy as np
import onnx
import pytest
from packaging.version import Version

import eightfold as ef
from eightfold.api import open_quantized
from eightfold.evaluate.layer_map import LayerMap
from eightfold.frontends import open_float
from eightfold.inspection import inspect_model
from eightfold.migrations.layer_names import with_short_names
from eightfold.rewrites.base import rewrites_of
from tests.support import Graph, float_kernels, normal, run, sqnr
from tests.support.keras_models import outputs_of, stored_model


@pytest.fixture(params=sorted(Path(__file__).with_name("stored").iterdir()), ids=lambda p: p.name)
def folder(request):
    return request.param


@pytest.fixture
def recorded(folder):
    return np.load(folder / "recorded.npz")


needs_keras_316 = pytest.mark.skipif(
    Version(keras.__version__) < Version("3.16"),
    reason="Keras 3.16 saved the sample, and no older Keras loads its layers.",
)


@pytest.mark.keras
@needs_keras_316
def test_qat_model(folder, recorded):
    qat = ef.load_qat(folder / "qat.keras")
    assert sqnr(recorded["qat_outputs"], outputs_of(qat, recorded["images"])[0]) > 35
    result = ef.convert(qat)
    np.testing.assert_array_equal(Graph(result).codes("conv1"), recorded["qat_codes"])
    np.testing.assert_allclose(Graph(result).scale("conv2"), recorded["qat_scale"], rtol=1e-6)
    assert sqnr(recorded["qat_outputs"], run(result, recorded["images"])) > 35
    assert float_kernels(result) == 0
    assert int(qat.optimizer.iterations.numpy()) == 2


@pytest.mark.keras
@needs_keras_316
def test_qat_weights(folder, recorded):
    qat = ef.load_qat(folder / "qat.keras", compile=False)
    for weight in qat.weights:
        weight.assign(np.ones(weight.shape, "f"))
    qat.load_weights(folder / "qat.weights.h5")
    assert sqnr(recorded["qat_outputs"], outputs_of(qat, recorded["images"])[0]) > 35


@pytest.mark.keras
@needs_keras_316
def test_qat_model_of_version_3(folder):
    result = ef.convert(ef.load_qat(folder / "prelu-keras-with-rewrites.keras"))
    expected = np.load(folder / "prelu-keras-with-rewrites.npy")
    assert sqnr(expected, run(result, normal(32, 8, 8, 3)[:2])) > 25
    assert "PRelu" not in {node.op_type for node in result.model.graph.node}


@pytest.mark.keras
@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "key"),
    [("qat-reach.weights.h5", "reach"), ("qat-v2.weights.h5", "v2"), ("qat-v2.keras", "v2")],
)
def test_qat_weights_in_a_freshly_prepared_model(folder, name, key):
    """The files of version 2 were saved with Keras 3.11."""
    x, expected = normal(64, 4, 8), np.load(folder / "recorded-qat-v2.npz")[key]
    models = [ef.prepare_qat(stored_model(), data) for data in (x, None)]
    for qat in models:
        qat.load_weights(folder / name)
    for qat in [*models, *([ef.load_qat(folder / name)] if name.endswith(".keras") else [])]:
        assert sqnr(expected, outputs_of(qat, x)[0]) > 50
        result = ef.convert(qat)
        assert sqnr(expected, run(result, x)) > 50
        assert float_kernels(result) == (key == "reach")


@pytest.mark.parametrize("name", [f"statistics{x}.npz" for x in ("", "-v2", "-v3", "-v4")])
def test_config_and_statistics(folder, recorded, name):
    config = ef.QuantConfig.load(folder / "config.toml")
    assert config.details() == (folder / "config.txt").read_text(encoding="utf-8")
    result = ef.quantize(folder / "float.onnx", config=config, statistics=folder / name)
    np.testing.assert_allclose(Graph(result).scale("conv2"), recorded["scale"], rtol=1e-6)
    assert sqnr(recorded["outputs"], run(result, recorded["x"])) > 25


def test_config_of_version_2(folder):
    expected = ef.QuantConfig(repair=False)
    expected.add_layer_config("conv2", ef.quanters.Equalized(), ef.AUTO)
    assert ef.QuantConfig.load(folder / "config-v2.toml") == expected


def test_config_of_version_3(folder):
    expected = ef.QuantConfig(target="litert", channels_last=True)
    assert ef.QuantConfig.load(folder / "config-v3.toml") == expected


def test_tflite_file_with_its_plan_and_its_turned_ends(folder):
    source, file, x = folder / "litert-float.onnx", folder / "int8.tflite", normal(24, 8, 8, 8)
    assert open_quantized(file).plan.weight_site("up").scale.shape == (5,)
    assert ef.verify(source, file, x).sqnr > 25
    debugger = ef.QuantizationDebugger(source, x, quantized_model=file)
    assert debugger.verdict().healthy and not debugger.verdict().notes
    assert debugger.layer_statistics["up"]["weight_sqnr"] > 40


@pytest.mark.slow
def test_what_was_stored_under_the_long_names_of_a_tflite_file(folder):
    source, x = folder / "chains-float.tflite", normal(24, 8, 8, 3)
    old, new = folder / "chains-statistics.npz", ef.collect_statistics(source, x)
    plans = [ef.quantize(source, statistics=each, effort="fast").plan for each in (old, new)]
    assert plans[0].weight_site("conv2d_1") and plans[0].layers == plans[1].layers
    graph = open_float(source)
    assert with_short_names(ef.Statistics.load(old), graph).moments.keys() == new.moments.keys()
    layer_map = LayerMap(graph, open_quantized(folder / "chains-int8.tflite"))
    assert sum(x.weights is not None for x in layer_map.layers) == 3 and not layer_map.unpaired


def test_tflite_file_with_two_signatures(folder):
    found = inspect_model(folder / "int8-signatures.tflite", ef.QuantConfig())
    assert found.kind == "eightfold"
    assert {row.name: (row.status, row.weights) for row in found.layers} == {
        "encode/encode": ("integer", "int8 per channel"),
        "decode/decode": ("integer", "int8 per channel"),
    }


def test_statistics_of_version_1_keep_every_extreme(folder):
    old, new = (ef.Statistics.load(folder / f"statistics{x}.npz") for x in ("", "-v2"))
    assert old.moments.keys() == new.moments.keys() != set()
    for name, moments in new.moments.items():
        np.testing.assert_array_equal(old.moments[name].highs, moments.highs[[0, 0]])
        np.testing.assert_array_equal(old.moments[name].lows, moments.lows[[0, 0]])


def test_plan_in_a_file_of_its_own_and_in_the_model(folder, recorded):
    plan = ef.Plan.load(folder / "plan.json")
    inside = open_quantized(folder / "int8.onnx").plan
    assert plan == inside
    assert plan.weight_site("conv1").format.bits == 4
    for each in (plan, inside):
        assert each.output_site("relu1").scale == recorded["scale"]


def test_a_plan_of_version_1_gets_its_origins_and_types(folder):
    for name in ("plan-origins.json", "plan-origins-v2.json"):
        sites = {site.name: site for site in ef.Plan.load(folder / name).sites}
        assert {name: (site.origin, site.format.type) for name, site in sites.items()} == {
            "a[input 0]": ("global", "uint8"),
            "a[input 1]": ("global", "int8"),
            "b": ("global", "uint8"),
            "c": ("rule", "uint8"),
            "c[input 1]": ("constant", "uint8"),
            "y": ("global", "uint8"),
            "y[input 1]": ("rule", "int4"),
        }
    assert ef.Plan.load(folder / "plan-origins.json") == ef.Plan.load(folder / name)
    assert ef.Plan.load(folder / "plan-trained.json").is_trained
    assert not ef.Plan.load(folder / "plan.json").is_trained


def test_quantized_file_in_the_debugger(folder, recorded):
    files = folder / "float.onnx", folder / "int8.onnx"
    debugger = ef.QuantizationDebugger(files[0], recorded["x"], quantized_model=files[1])
    debugger.run()
    assert debugger.ranking()[0].name == "conv1"


def test_record_of_rewrites(folder):
    source, file = folder / "rewrites-float.onnx", folder / "rewrites-int8.onnx"
    metadata = {entry.key: entry.value for entry in onnx.load(file).metadata_props}
    assert {name for name, _ in json.loads(metadata["eightfold.rewrites"])["steps"]} == {
        *("multiply_patches", "rescale", "select_token"),
        *("transpose_early", "unflatten_softmax", "unroll_rows"),
    }
    data = {"photo": normal(16, 96, 96, 3), "icon": normal(16, 3, 8, 8)}
    debugger = ef.QuantizationDebugger(source, data, quantized_model=file)
    assert debugger.verdict().healthy and not debugger.verdict().notes
    for layer in ("stem", "patch", "up", "down"):
        assert 40 < debugger.layer_statistics[layer]["weight_sqnr"] < 45


def test_record_of_rewrites_of_version_2(folder):
    source, file = folder / "rewrites-v2-float.onnx", folder / "rewrites-v2-int8.onnx"
    metadata = {entry.key: entry.value for entry in onnx.load(file).metadata_props}
    steps = json.loads(metadata["eightfold.rewrites"])["steps"]
    assert {name for name, _ in steps} >= {"fold_forward", "regain", "rescale_table", "spell"}
    data = {"x": normal(16, 8, 8, 8), "ids": np.arange(16 * 8).reshape(16, 8) % 64}
    debugger = ef.QuantizationDebugger(source, data, quantized_model=file)
    assert debugger.verdict().healthy and not debugger.verdict().notes
    for layer in ("make", "read", "rows", "logits"):
        assert debugger.layer_statistics[layer]["weight_sqnr"] > 30


def test_record_of_rewrites_of_version_3(folder):
    source, file = folder / "rewrites-v3-float.onnx", folder / "rewrites-v3-int8.onnx"
    metadata = {entry.key: entry.value for entry in onnx.load(file).metadata_props}
    steps = json.loads(metadata["eightfold.rewrites"])["steps"]
    assert {name for name, _ in steps} >= {"center", "normalize_tokens", "rotate", "rotate_table"}
    debugger = ef.QuantizationDebugger(source, np.arange(64).reshape(8, 8), quantized_model=file)
    assert debugger.verdict().healthy and not debugger.verdict().notes
    for layer in ("rows", "logits"):
        assert debugger.layer_statistics[layer]["weight_sqnr"] > 30


def test_record_of_the_rewrites_for_speed(folder):
    source, file = folder / "rewrites-v3-speed-float.onnx", folder / "rewrites-v3-speed-int8.onnx"
    metadata = {entry.key: entry.value for entry in onnx.load(file).metadata_props}
    assert {name for name, _ in json.loads(metadata["eightfold.rewrites"])["steps"]} >= {
        *("move_nan_guard", "shorten_mask", "tile_attention", "normalize_scores"),
        *("normalize_probabilities", "multiply_frames", "multiply_phases", "repeat_pixels"),
    }
    debugger = ef.QuantizationDebugger(source, normal(4, 4, 5, 3), quantized_model=file)
    assert debugger.verdict().healthy and not debugger.verdict().notes
    assert {"scores", "mixes"} <= debugger.layer_statistics.keys()
    for layer in ("up", "frames"):
        assert debugger.layer_statistics[layer]["weight_sqnr"] > 30


def test_record_of_the_rewrites_for_integers_throughout(folder):
    source, file = folder / "rewrites-v3-wide-float.onnx", folder / "rewrites-v3-wide-int16.tflite"
    names = {each.name for each in rewrites_of(open_quantized(file).as_qdq())}
    assert names >= {"limit_masks", "spell_gelu", "spell_normalization"}
    debugger = ef.QuantizationDebugger(source, normal(8, 8, 32), quantized_model=file)
    assert debugger.verdict().healthy and debugger.layer_statistics["q"]["weight_sqnr"] > 35


def test_statistics_of_version_3_hold_the_channels(folder):
    assert not ef.Statistics.load(folder / "statistics-v2.npz").channels
    seen = ef.Statistics.load(folder / "statistics-v3.npz")
    assert seen.channels["relu1"].highs.max() == seen["relu1"].high > 0


def test_statistics_of_version_4_count_the_distinct_samples(folder):
    old, new = (ef.Statistics.load(folder / f"statistics-v{x}.npz") for x in (3, 4))
    assert (old.distinct, new.distinct, new.samples) == (old.samples, old.samples, 2 * old.samples)


def test_tfrecord(folder, recorded):
    file = ef.RepresentativeDatasetFile(str(folder / "samples.tfrecord"))
    samples = ef.TfRecordRepresentativeDatasetLoader({"serve": file}).load()["serve"]
    np.testing.assert_array_equal(np.concatenate([s["x"] for s in samples]), recorded["x"][:2])


def test_a_newer_plan_is_refused(folder, recorded, tmp_path):
    newer = json.dumps(json.loads((folder / "plan.json").read_text()) | {"version": 99})
    (tmp_path / "plan.json").write_text(newer)
    model = onnx.load(folder / "int8.onnx")
    onnx.helper.set_model_props(model, {"eightfold.plan": newer})
    with pytest.raises(ef.EightfoldError, match="plan.json has format version 99.*Upgrade"):
        ef.Plan.load(tmp_path / "plan.json")
    with pytest.raises(ef.EightfoldError, match="version 99.*Upgrade"):
        ef.verify(folder / "float.onnx", model, recorded["x"])
