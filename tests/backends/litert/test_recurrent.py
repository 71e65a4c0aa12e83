"""LSTM, GRU and RNN in LiteRT, against ONNX Runtime on the float model."""

import numpy as np
import onnx
import pytest

import eightfold as ef
from tests.support import model_from, normal, run_all, sqnr
from tests.support.litert import content_of, operators, run_lite

GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
CELLS = [
    ("LSTM", ""),
    ("GRU", ""),
    ("GRU", ", linear_before_reset = 1"),
    ("RNN", ""),
    ("RNN", ', activations = ["Relu"]'),
]


def layer(kind, more="", direction="forward", sizes="T, N", hidden=24, outputs="all, h"):
    """A layer whose states are inputs and outputs."""
    count, rows = 1 + (direction == "bidirectional"), GATES[kind] * hidden
    states = ["h0", "c0"][: 1 + (kind == "LSTM")]
    batch = sizes.split(",")[1]
    inputs = "".join(f", float[{count}, {batch}, {hidden}] {name}" for name in states)
    more = more.replace('"Relu"', ", ".join(['"Relu"'] * count))
    model = model_from(
        f"""g (float[{sizes}, 10] x{inputs}) => ({outputs}) {{
            all, h{", c" * (kind == "LSTM")} = {kind}
                <hidden_size = {hidden}, direction = "{direction}"{more}>
                (x, w, r, b, , {", ".join(states)}) }}""",
        w=normal(count, rows, 10, seed=1, scale=0.3),
        r=normal(count, rows, hidden, seed=2, scale=0.5 * hidden**-0.5),
        b=normal(count, 2 * rows, seed=3, scale=0.3),
    )

    def feeds(steps, batch, seed=0):
        given = {x: normal(count, batch, hidden, seed=seed + 1, scale=0.5) for x in states}
        return {"x": normal(steps, batch, 10, seed=seed), **given}

    return onnx.shape_inference.infer_shapes(model), feeds


def assert_alike(model, result, feeds, least=30):
    expected = dict(zip((x.name for x in model.graph.output), run_all(model, feeds), strict=True))
    for xnnpack in (True, False):
        given = run_lite(result, feeds, xnnpack)
        for name, values in expected.items():
            assert given[name].shape == values.shape and sqnr(values, given[name]) > least, name


@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(("kind", "more"), CELLS)
def test_a_sequence_of_any_length_runs_on_integer_products(kind, more, direction):
    model, feeds = layer(kind, more, direction)
    result = ef.quantize(model, target="litert")
    assert result.plan.integer_layers == {"all"}
    assert not result.artifact.kernels().float_layers
    for steps, batch in ((1, 1), (40, 3), (64, 1), (131, 2)):
        assert_alike(model, result, feeds(steps, batch))


@pytest.mark.parametrize(("kind", "more"), CELLS)
def test_one_step_needs_no_loop_and_does_not_drift(kind, more):
    model, feeds = layer(kind, more, sizes="1, 1", outputs="h, c" if kind == "LSTM" else "h")
    result = ef.quantize(model, target="litert")
    assert "WHILE" not in operators(result)
    names = [x.name for x in model.graph.output]
    exact = ours = feeds(1, 1)
    for seed in range(12):
        x = {"x": normal(1, 1, 10, seed=seed)}
        exact = {f"{k}0": v for k, v in zip(names, run_all(model, exact | x), strict=True)}
        ours = {f"{k}0": v for k, v in run_lite(result, ours | x).items()}
    assert sqnr(exact["h0"], ours["h0"]) > 30


@pytest.mark.parametrize(("steps", "outputs"), [(50, "h"), (50, "all"), (70, "all")])
def test_the_file_is_small_and_opens_again(tmp_path, steps, outputs):
    model, feeds = layer("LSTM", "", "bidirectional", f"{steps}, 2", 128, outputs)
    data = ef.Feeds([feeds(steps, 2, seed) for seed in range(4)])
    result = ef.quantize(model, data, target="litert")
    assert len(content_of(result)) < 0.35 * model.ByteSize()
    result.save(path := tmp_path / "lstm.tflite")
    report = ef.verify(model, path, data)
    assert report.sqnr > 30 and not (report.violations or report.float_layers or report.unmeasured)
    assert [
        x.name for x in ef.QuantizationDebugger(model, data, quantized_model=path).ranking()
    ] == ["all"]


def test_float_activations_keep_integer_weights():
    model, feeds = layer("GRU", hidden=256)
    result = ef.quantize(model, config=ef.QuantConfig(activation=None, target="litert"))
    assert len(content_of(result)) < 0.3 * model.ByteSize()
    assert_alike(model, result, feeds(9, 2), least=38)


@pytest.mark.parametrize(
    ("target", "cause"),
    [
        ("litert", r"the layer 'all' \(LSTM\): .*clips"),
        ("litert-micro", "'all' cannot be: .*a clip"),
    ],
)
def test_what_cannot_run_is_named(target, cause):
    model, feeds = layer("LSTM", ", clip = 1.0", sizes="4, 1")
    with pytest.raises(ef.ModelError, match=cause):
        ef.quantize(model, ef.Feeds([feeds(4, 1)]), target=target)


def test_batch_first_layers_give_the_same():
    model, feeds = layer("GRU")
    turned = onnx.ModelProto.FromString(model.SerializeToString())
    turned.graph.node[0].attribute.append(onnx.helper.make_attribute("layout", 1))
    for value in (*turned.graph.input, *turned.graph.output):
        for size in value.type.tensor_type.shape.dim[:-1]:
            size.Clear()
    turned.graph.input[1].type.tensor_type.shape.dim[1].dim_value = 1
    given = {name: np.swapaxes(x, 0, 1).copy() for name, x in feeds(5, 3).items()}
    results = run_lite(ef.quantize(turned, target="litert"), given)
    assert sqnr(run_all(model, feeds(5, 3))[0].transpose(2, 0, 1, 3), results["all"]) > 30


def gru_on_a_batch(start):
    return model_from(
        f"""g (float[N, 4, 10] x) => (float[N, 24] y) {{
            steps = Transpose<perm = [1, 0, 2]>(x)
            batch = Shape<end = 1>(x)
            size = Concat<axis = 0>(one, batch, width)
            {start}
            all, h = GRU<hidden_size = 24>(steps, w, r{", , , h0" if start else ""})
            y = Squeeze(h, first) }}""",
        w=normal(1, 72, 10, seed=1, scale=0.3),
        r=normal(1, 72, 24, seed=2, scale=0.1),
        zero=np.zeros((1, 1, 24), "f"),
        one=np.array([1]),
        width=np.array([24]),
        first=np.array([0]),
    )


@pytest.mark.parametrize(
    "start", ["h0 = Expand(zero, size)", "both = ConstantOfShape(size) h0 = Identity(both)"]
)
def test_zeros_spread_over_the_batch_are_the_same_as_no_state(start):
    data = normal(24, 4, 10)
    spread, none = (
        ef.quantize(gru_on_a_batch(x), data, target="litert-micro") for x in (start, "")
    )
    assert spread.check.verdict == "good" and content_of(spread) == content_of(none)
