"""TFLite's debugger interface: on our own files, and then beside TensorFlow's own debugger."""

import copy
import csv
import inspect
import io
import pickle
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest
from ai_edge_litert.interpreter import Interpreter

import eightfold as ef
from eightfold.backends import backend_named
from eightfold.backends.litert.parsing import parse
from eightfold.compat.tf_lite import QuantizationDebugger, QuantizationDebugOptions as Options
from tests.support import model_from, normal, residual_network, sqnr
from tests.support.packages import need

X = normal(8, 3, 16, 16)
DEFAULT_METRICS = ["num_elements", "stddev", "mean_error", "max_abs_error", "mean_squared_error"]
CUSTOM_METRICS = {
    "layer_debug_metrics": {"last_axis": lambda error: error.shape[-1]},
    "model_debug_metrics": {"gap": lambda a, b: np.abs(a[0] - b[0]).max() / np.abs(a[0]).max()},
    "layer_direct_compare_metrics": {
        "direct": lambda x, codes, scale, zero: np.mean((codes.astype("f") - zero) * scale - x)
    },
}


def samples():
    for x in X:
        yield [x[None]]


def float_file(model):
    return backend_named("litert").read(ir.from_proto(model)).content


def converter_of(content, data=samples):
    return SimpleNamespace(convert=lambda: content, optimizations=[1], representative_dataset=data)


def debugger_of(converter, data=samples, **options):
    """A stand-in converter gives its float file as it is, which needs no TensorFlow."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("eightfold.compat.tf_lite.debugger.float_model_of", lambda x: x.convert())
        return QuantizationDebugger(None, None, None, None, data, Options(**options), converter)


def rows_of(debugger):
    debugger.run()
    debugger.layer_statistics_dump(text := io.StringIO())
    return list(csv.DictReader(io.StringIO(text.getvalue())))


def error_in_steps(row):
    return float(row["mean_squared_error"]) ** 0.5 / float(row["scale"])


def integer_kinds(content):
    return [x.kind for x in parse(content).operators if x.outputs[0].dtype == np.int8]


def predict(content, *inputs):
    interpreter = Interpreter(model_content=content)
    interpreter.allocate_tensors()
    for end, x in zip(interpreter.get_input_details(), inputs, strict=True):
        interpreter.set_tensor(end["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


@pytest.fixture(scope="module")
def floats():
    return float_file(residual_network())


@pytest.fixture(scope="module")
def measured(floats):
    debugger = debugger_of(converter_of(floats), **CUSTOM_METRICS)
    debugger.run()
    return debugger


def test_the_statistics_have_tflites_keys_columns_and_layout(measured):
    rows = rows_of(measured)
    assert list(rows[0]) == [
        *("op_name", "tensor_idx", *DEFAULT_METRICS, "last_axis", "direct"),
        *("scale", "zero_point", "tensor_name"),
    ]
    assert [row["op_name"] for row in rows].count("CONV_2D") == 3
    tensors = Interpreter(model_content=measured.quant_model).get_tensor_details()
    tensors = {str(each["index"]): each for each in tensors}
    for row, (key, metrics) in zip(rows, measured.layer_statistics.items(), strict=True):
        tensor = tensors[row["tensor_idx"]]
        assert key == f"NumericVerify/{tensor['name']}:{row['tensor_idx']}"
        assert tensor["quantization"] == pytest.approx(
            (float(row["scale"]), int(row["zero_point"]))
        )
        assert metrics["direct"] == pytest.approx(metrics["mean_error"], abs=1e-6)
    second = [row for row in rows if row["op_name"] == "CONV_2D"][1]
    assert (second["tensor_name"], second["last_axis"]) == ("relu1", "16.0")  # It is 8 by 8.
    assert 0 < measured.model_statistics["gap"] < 0.05


def test_each_row_is_that_layers_own_error(measured):
    errors = {row["op_name"]: error_in_steps(row) for row in rows_of(measured)}
    assert errors.pop("MAX_POOL_2D") < 1e-4
    assert max(errors.values()) < 0.6
    assert errors["CONV_2D"] > 0.25


def test_the_float_references_have_the_weights_from_before_rounding(floats):
    coarse = ef.QuantConfig(weight=ef.quanters.MinMax(bits=5), target="litert", repair=False)
    content = ef.quantize(floats, X, config=coarse).artifact.content
    rows = rows_of(QuantizationDebugger(None, content, None, floats, samples))
    errors = [error_in_steps(row) for row in rows if row["op_name"] == "CONV_2D"]
    assert len(errors) == 3
    assert 1 < min(errors) < max(errors) < 4


def test_a_range_that_stops_where_hard_swish_is_flat_shows_no_clipping():
    model = model_from(
        """net (float[N, 3, 16, 16] x) => (float[N, 4, 14, 14] y) {
            wide = Conv(x, w0)
            swish = HardSwish(wide)
            y = Conv(swish, w1)
        }""",
        w0=normal(8, 3, 3, 3),
        w1=(4, 8, 1, 1),
    )
    rows = rows_of(debugger_of(converter_of(float_file(model))))
    row = next(row for row in rows if row["op_name"] == "CONV_2D")
    assert (-128 - int(row["zero_point"])) * float(row["scale"]) == pytest.approx(-3, abs=0.1)
    assert error_in_steps(row) < 1


def test_the_debug_model_computes_the_same_and_opens_again(measured, floats, tmp_path):
    debug, plain = measured.get_debug_quantized_model(), measured.get_nondebug_quantized_model()
    assert "NumericVerify" not in [x.kind for x in parse(plain).operators]
    np.testing.assert_array_equal(predict(debug, X[:1]), predict(plain, X[:1]))
    (tmp_path / "debug.tflite").write_bytes(debug)
    (tmp_path / "float.tflite").write_bytes(floats)
    options, path = Options(**CUSTOM_METRICS), tmp_path / "debug.tflite"
    by_path = QuantizationDebugger(path, None, tmp_path / "float.tflite", None, X, options)
    ordinary = QuantizationDebugger(None, plain, None, floats, samples, options)
    assert rows_of(by_path) == rows_of(ordinary) == rows_of(measured)
    assert by_path.model_statistics == measured.model_statistics


@pytest.mark.parametrize("with_float_model", [True, False])
def test_a_debug_model_gets_our_ranking_and_report(floats, with_float_model, tmp_path):
    config = ef.QuantConfig(target="litert", repair=False)
    config.add_name_config("conv1", ef.AUTO, ef.quanters.MinMax(bits=2))
    faulty = ef.quantize(floats, X, config=config).artifact.content
    debug = QuantizationDebugger(None, faulty, None, floats).get_debug_quantized_model()
    debugger = QuantizationDebugger(
        None, debug, None, floats if with_float_model else None, samples
    )
    assert debugger.ranking()[0].name == "conv1"
    assert "conv1" in debugger.verdict().headline
    debugger.save_report(tmp_path / "report.html")
    assert "conv1" in (tmp_path / "report.html").read_text(encoding="utf-8")


def test_every_name_in_the_csv_can_be_denylisted(floats):
    debugger = debugger_of(converter_of(floats))
    for name in [row["tensor_name"] for row in rows_of(debugger)]:
        debugger.options = Options(denylisted_nodes=[name])
        assert debugger.layer_statistics is None
        names = [row["tensor_name"] for row in rows_of(debugger)]
        assert name not in names
        assert len(names) > 3


def test_denylisted_operators_stay_float(floats):
    debugger = debugger_of(converter_of(floats), denylisted_ops=["fully_connected", "ADD", "TANH"])
    kinds = integer_kinds(debugger.get_nondebug_quantized_model())
    assert kinds.count("CONV_2D") == 3
    assert not {"FULLY_CONNECTED", "ADD"} & set(kinds)
    debugger.options.denylisted_ops = ["CONV_2D"]
    kinds = integer_kinds(debugger.get_nondebug_quantized_model())
    assert "FULLY_CONNECTED" in kinds
    assert "CONV_2D" not in kinds


def test_a_denylist_that_leaves_no_integer_operator_still_gives_a_file():
    text = "g (int32[N, 4] ids) => (float[N, 4, 32] y) { e = Gather(table, ids) y = MatMul(e, w) }"
    floats = float_file(model_from(text, table=(64, 32), w=(32, 32)))
    ids = np.arange(4, dtype=np.int32)[None]
    converter = converter_of(floats, data := lambda: [[ids]])
    debugger = debugger_of(converter, data, denylisted_ops=["FULLY_CONNECTED"], **CUSTOM_METRICS)
    assert rows_of(debugger) == [] and debugger.model_statistics["gap"] < 0.02
    content = debugger.get_nondebug_quantized_model()
    assert sqnr(predict(floats, ids), predict(content, ids)) > 35 and debugger.verdict()


@pytest.mark.parametrize(
    ("options", "nearest"),
    [({"denylisted_ops": ["Conv2D"]}, "CONV_2D"), ({"denylisted_nodes": ["relu_1"]}, "relu1")],
)
def test_a_name_that_matches_nothing_is_a_warning(floats, options, nearest):
    with pytest.warns(ef.EightfoldWarning, match=f"Nearest: '{nearest}'"):
        debugger_of(converter_of(floats), **options)


def test_fully_quantize_takes_real_values_or_codes(floats):
    debugger = debugger_of(converter_of(floats), fully_quantize=True, **CUSTOM_METRICS)
    model = parse(debugger.get_nondebug_quantized_model())
    assert {x.dtype.name for x in (*model.inputs.values(), *model.outputs.values())} == {"int8"}
    coding = model.inputs["x"].quantization
    codes = np.rint(X / coding.scale + coding.zero_point).clip(-128, 127).astype(np.int8)
    options = Options(**CUSTOM_METRICS)
    on_codes = QuantizationDebugger(
        None, debugger.quant_model, None, floats, lambda: ([x[None]] for x in codes), options
    )
    assert rows_of(on_codes) == rows_of(debugger)
    assert debugger.model_statistics["gap"] < 0.05


def test_a_transformers_products_get_static_ranges():
    model = model_from(
        """net (float[N, 4, 16] x) => (float[N, 4, 16] y) {
            normed = LayerNormalization(x, gain)
            up = MatMul(normed, w0)
            bent = Tanh(up)
            y = MatMul(bent, w1)
        }""",
        gain=np.ones(16, "f"),
        w0=(16, 32),
        w1=(32, 16),
    )
    data = normal(8, 4, 16)
    rows = rows_of(debugger_of(converter_of(float_file(model), data), data))
    assert [row["op_name"] for row in rows].count("FULLY_CONNECTED") == 2


def test_samples_may_name_their_inputs_and_their_signature(measured, floats):
    def named():
        yield "other", {"ids": np.zeros(3)}
        yield from (("serving_default", {"x": x[None]}) for x in X)

    debugger = debugger_of(converter_of(floats, named), lambda: ({"x": x[None]} for x in X))
    assert debugger.get_nondebug_quantized_model() == measured.get_nondebug_quantized_model()
    assert [row["stddev"] for row in rows_of(debugger)] == [x["stddev"] for x in rows_of(measured)]


def test_metrics_are_averaged_over_what_is_yielded_and_text_stays_text(measured):
    values = iter([np.nan] * len(measured.layer_statistics) + [3.0] * 99)
    options = Options(layer_debug_metrics={"=1+1": lambda error: next(values)})
    batches = [[X[:2]], [X[2:8]]]
    debugger = QuantizationDebugger(None, measured.quant_model, None, None, batches, options)
    last = rows_of(debugger)[-1]
    assert (last["num_elements"], last["'=1+1"]) == ("40.0", "3.0")
    assert debugger.model_statistics is None


def test_mistakes_are_named(measured, floats, tmp_path):
    debug, plain = measured.quant_model, measured.get_nondebug_quantized_model()
    bare = SimpleNamespace(convert=None, optimizations=[], representative_dataset=samples)
    mistakes = {
        "no model to debug": {},
        "not both": {"quant_debug_model_content": debug, "quant_debug_model_path": "a"},
        "takes a path, not a bytes": {"quant_debug_model_path": debug},
        "does not exist": {"quant_debug_model_path": tmp_path / "absent.tflite"},
        "cut off": {"quant_debug_model_content": debug[:200]},
        "not in debug mode: it has no": {"quant_debug_model_content": plain},
        "no operator with an integer": {"quant_debug_model_content": floats},
        "float one is quantized": {
            "quant_debug_model_content": debug,
            "float_model_content": plain,
        },
        "float_model_path": {"quant_debug_model_content": debug, "debug_options": measured.options},
        "must be a QuantizationDebugOptions": {"debug_options": {"fully_quantize": True}},
        "takes a tf.lite.TFLiteConverter": {"converter": "model.keras"},
        "Optimize.DEFAULT": {"converter": bare},
        "representative_dataset": {"converter": converter_of(floats, None)},
    }
    for message, arguments in mistakes.items():
        with pytest.raises(ValueError, match=message):
            QuantizationDebugger(**arguments)
    debugger = QuantizationDebugger(quant_debug_model_content=debug)
    with pytest.raises(ef.DataError, match="debug_dataset"):
        debugger.run()
    with pytest.raises(ef.ConfigError, match="No converter"):
        debugger.get_nondebug_quantized_model()
    with pytest.warns(ef.EightfoldWarning, match="'denylisted_ops' cannot change a file"):
        debugger.options = Options(denylisted_ops=["ADD"])


@pytest.mark.parametrize("keyword", ["converter", "quant_debug_model_path", "float_model_content"])
def test_our_own_debugger_points_here(keyword):
    with pytest.raises(TypeError, match=f"'{keyword}'.*eightfold.compat.tf_lite"):
        ef.QuantizationDebugger(**{keyword: None}, debug_dataset=samples)
    with pytest.raises(ef.ModelError, match="a converter.*eightfold.compat.tf_lite"):
        ef.QuantizationDebugger(converter_of(b""), samples)


def test_our_own_debugger_gives_tflite_bytes_for_that_target(measured, floats):
    made = ef.QuantizationDebugger(residual_network(), X, target="litert")
    assert integer_kinds(made.get_nondebug_quantized_model()).count("CONV_2D") == 3
    plain = measured.get_nondebug_quantized_model()
    given = ef.QuantizationDebugger(floats, X, quantized_model=plain)
    assert given.get_nondebug_quantized_model() == plain


@pytest.fixture(scope="module")
def tf():
    return need("tensorflow")


@pytest.fixture(scope="module")
def module(tf):
    class Network(tf.Module):
        @tf.function(input_signature=[tf.TensorSpec([None, 8, 8, 3]), tf.TensorSpec([None, 4])])
        def serve(self, image, bias):
            x = tf.nn.relu(tf.nn.conv2d(image, normal(3, 3, 3, 8), 1, "SAME") + normal(8))
            x += tf.nn.depthwise_conv2d(x, normal(3, 3, 8, 1), [1] * 4, "SAME")
            x = tf.reduce_mean(tf.nn.max_pool2d(x, 2, 2, "VALID"), [1, 2])
            return tf.matmul(x, normal(8, 4)) + bias

    return Network()


def two_inputs():
    for seed in range(4):
        yield {"image": normal(1, 8, 8, 3, seed=seed), "bias": normal(1, 4, seed=seed)}


def asking_for_int8(tf, converter):
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = two_inputs
    return converter


def function_converter(tf, module):
    functions = [module.serve.get_concrete_function()]
    converter = tf.lite.TFLiteConverter.from_concrete_functions(functions, module)
    return asking_for_int8(tf, converter)


def in_order(content):
    return lambda: ([x[name] for name in parse(content).inputs] for x in two_inputs())


def assert_same_statistics(tf, debug, floats):
    theirs = tf.lite.experimental
    options = theirs.QuantizationDebugOptions(**CUSTOM_METRICS)
    arguments = None, debug, None, floats, in_order(floats), options
    ours, theirs = QuantizationDebugger(*arguments), theirs.QuantizationDebugger(*arguments)
    for row, expected in zip(rows_of(ours), rows_of(theirs), strict=True):
        assert list(row) == list(expected)
        for column in ("op_name", "tensor_idx", "scale", "zero_point", "tensor_name"):
            assert row[column] == expected[column]
    assert list(ours.layer_statistics) == list(theirs.layer_statistics)
    for key, expected in theirs.layer_statistics.items():
        assert ours.layer_statistics[key] == pytest.approx(expected, rel=1e-3, abs=1e-5)
    assert ours.model_statistics == pytest.approx(theirs.model_statistics, rel=1e-3)
    return ours


@pytest.mark.extras
def test_the_signatures_are_tflites(tf):
    for ours in (QuantizationDebugger, Options):
        pair = ours, getattr(tf.lite.experimental, ours.__name__)
        a, b = (inspect.signature(each).parameters.values() for each in pair)
        assert [(x.name, x.default) for x in a] == [(x.name, x.default) for x in b]


@pytest.mark.extras
@pytest.mark.parametrize("fully_quantize", [False, True])
def test_tflites_own_files_give_its_statistics(tf, module, fully_quantize):
    lite = tf.lite.experimental
    options = lite.QuantizationDebugOptions(fully_quantize=fully_quantize, **CUSTOM_METRICS)
    theirs = lite.QuantizationDebugger(
        converter=function_converter(tf, module), debug_options=options
    )
    floats, data = theirs.float_model, in_order(theirs.float_model)
    ours = assert_same_statistics(tf, theirs.quant_model, floats)
    alone = QuantizationDebugger(None, theirs.quant_model, debug_dataset=data)
    scores = [[x.score for x in each.ranking()] for each in (ours, alone)]
    assert scores[0] == pytest.approx(scores[1], rel=0.01)
    # Its ordinary file, with our probes, gives what its own probes do.
    plain = theirs.get_nondebug_quantized_model()
    probed = rows_of(QuantizationDebugger(None, plain, None, floats, data))
    errors = {x["op_name"]: error_in_steps(x) for x in probed}
    for kind, error in {x["op_name"]: error_in_steps(x) for x in rows_of(ours)}.items():
        assert errors[kind] == pytest.approx(error, abs=1e-3)


@pytest.mark.extras
@pytest.mark.parametrize("source", ["functions", "saved model"])
def test_a_converter_is_left_as_it_was(tf, module, source, tmp_path):
    converter = function_converter(tf, module)
    if source == "saved model":
        tf.saved_model.save(module, str(tmp_path), signatures=module.serve)
        converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path))
        converter = asking_for_int8(tf, converter)
    converter.inference_input_type = tf.int8
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]

    def state():
        parts = vars(converter) | vars(converter.target_spec) | vars(converter._tflite_metrics)
        kept = {k: copy.copy(x) if isinstance(x, dict | list) else x for k, x in parts.items()}
        return kept, pickle.dumps(converter._metadata)

    before = state()
    debugger = QuantizationDebugger(converter=converter, debug_dataset=two_inputs)
    assert state() == before
    plain, sample = debugger.get_nondebug_quantized_model(), next(two_inputs())
    actual = predict(plain, *next(in_order(debugger.float_model)()))
    expected = module.serve(**sample).numpy()
    np.testing.assert_allclose(actual, expected, atol=0.03 * np.abs(expected).max())
    assert_same_statistics(tf, debugger.quant_model, debugger.float_model)


@pytest.mark.extras
def test_the_tutorial_runs_on_a_keras_converter(tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "tensorflow")
    script = Path(__file__).parents[2] / "examples" / "tflite_debugger.py"
    command = [sys.executable, script, "--most", "40", "--output", tmp_path]
    printed = subprocess.check_output(command, text=True)
    accuracies = [float(x) for x in re.findall(r"(\d+\.\d\d)%$", printed, re.MULTILINE)]
    assert len(accuracies) == 4
    assert min(accuracies) > 80
    assert re.search(r"CONV_2D +[\d.]+ +0\.[23]", printed)
    assert "MEAN" not in integer_kinds((tmp_path / "mean_in_float.tflite").read_bytes())
