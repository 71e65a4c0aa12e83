"""One gain a channel across a whole stream: it wins precision, and keeps the function."""

import numpy as np
import pytest

import eightfold as ef
from tests.algorithms.streams import RESIDUAL, STREAMS, uneven
from tests.support import Graph, float_kernels, kernels, model_from, normal, run, run_all, sqnr
from tests.support.replay import replayed

X, UNSEEN = normal(32, 8, 12, 12), normal(8, 8, 12, 12, seed=9)


@pytest.mark.filterwarnings("ignore:The file is poor")
@pytest.mark.parametrize("name", STREAMS)
def test_quiet_channels_keep_their_precision(name):
    model = uneven(STREAMS[name])
    plain, balanced = (
        ef.quantize(model, X, config=ef.QuantConfig(effort=effort, repair=False))
        for effort in ("fast", "default")
    )
    before, after = (sqnr(run(model, UNSEEN), run(x, UNSEEN)) for x in (plain, balanced))
    assert after > max(before + 6, 26) and not float_kernels(balanced)
    assert sqnr(run(model, 20 * X), run(replayed(model, balanced), 20 * X)) > 90


def test_a_residual_stream_needs_no_new_operator():
    model = uneven(RESIDUAL)
    plain, balanced = (ef.quantize(model, X, effort=effort) for effort in ("fast", "default"))
    assert kernels(plain) == kernels(balanced)


@pytest.mark.parametrize(
    ("smallest", "tail", "is_gated"), [(0.2, 0, True), (0.2, 24, False), (0.02, 24, True)]
)
def test_a_silu_that_takes_much_of_the_time_needs_more_to_gain(
    smallest, tail, is_gated, monkeypatch
):
    # The long tail of narrow layers is slower than float, so the cost model would leave it out.
    monkeypatch.setattr("eightfold.placement.costs._SMALLEST_TIME", np.inf)
    sizes = np.geomspace(smallest, 1, 16, dtype="f")
    cheap = "".join(f"p{i} = Conv(t{i}, w{i})  t{i + 1} = Relu(p{i})  " for i in range(tail))
    model = model_from(
        f"""m (float[N, 8, 12, 12] x) => (y) {{
            c = Conv(x, make)  g = Sigmoid(c)  a = Mul(c, g)
            t0 = Conv<strides = [4, 4]>(a, read)  {cheap}  y = Conv(t{tail}, head)
        }}""",
        make=normal(16, 8, 1, 1, seed=1) * sizes.reshape(-1, 1, 1, 1),
        read=normal(16, 16, 1, 1, seed=2, scale=0.2) / sizes.reshape(1, -1, 1, 1),
        head=(16, 16, 1, 1),
        **{f"w{i}": np.eye(16, dtype="f")[..., None, None] for i in range(tail)},
    )
    result = ef.quantize(model, X, config=ef.QuantConfig(repair=False))
    assert kernels(result)["QLinearConv"] == 3 + tail + is_gated


def test_saved_statistics_give_the_same_gains(tmp_path):
    model = uneven(RESIDUAL)
    ef.collect_statistics(model, X).save(tmp_path / "statistics.npz")
    saved = ef.quantize(model, statistics=tmp_path / "statistics.npz")
    assert sqnr(run(ef.quantize(model, X), UNSEEN), run(saved, UNSEEN)) > 40


@pytest.mark.filterwarnings("ignore:The file is poor")
@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        (RESIDUAL, "y, s"),
        (f"{RESIDUAL}  z = ReduceMax(p)", "y, z"),
        (f"{RESIDUAL}  z = Concat<axis = 1>(t, j)", "y, z"),
        ("o = Conv(x, single)  s = Add(c, o)  y = Conv(s, head)", "y"),
        ("r = Relu(c)  y = Conv(r, head)  f = Conv(r, read)  z = Conv(f, head)", "y, z"),
        ("g = HardSigmoid(c)  a = Mul(c, g)  y = Conv(a, head)", "y, g"),
    ],
    ids=[
        "an output",
        "a float reader",
        "a Concat",
        "a sum that broadcasts",
        "shared weights",
        "a gate",
    ],
)
def test_no_other_reader_sees_the_gains(body, outputs):
    model = uneven(body, outputs)
    result = ef.quantize(model, X, config=ef.QuantConfig(repair=False))
    assert min(map(sqnr, run_all(model, X), run_all(replayed(model, result), X))) > 90
    assert all(output.HasField("type") for output in result.model.graph.output)


@pytest.mark.filterwarnings("ignore:The file is poor")
def test_a_range_that_the_user_chose_is_kept():
    config = ef.QuantConfig(repair=False)
    config.add_name_config("y", ef.quanters.FixedRange(0, 2.55), ef.AUTO)
    model = uneven(RESIDUAL)
    result = ef.quantize(model, X, config=config)
    assert Graph(result).scale("y") == pytest.approx(0.01)
    np.testing.assert_array_equal(
        *(Graph(x).constants["head"] for x in (model, replayed(model, result)))
    )


def test_no_codes_are_spent_where_hard_swish_is_flat():
    text = "m (float[N, 8, 12, 12] x) => (y) { c = Conv(x, w)  a = HardSwish(c)  y = Conv(a, v) }"
    model = model_from(text, w=normal(16, 8, 1, 1, scale=3), v=(8, 16, 1, 1))
    site = ef.quantize(model, X).plan.output_site("c")
    assert site.scale * site.zero_point == pytest.approx(3, abs=float(site.scale))


@pytest.mark.parametrize("name", ["hard-swish", "SiLU", "GELU"])
def test_the_debugger_does_not_blame_clipping_that_the_activation_hides(name):
    model, x = uneven(STREAMS[name]), 10 * X
    debugger = ef.QuantizationDebugger(model, x, quantized_model=ef.quantize(model, x))
    assert "narrow range" not in {finding.cause for finding in debugger.ranking()}
    assert min(debugger.layer_statistics["c"][key] for key in ("sqnr", "activation_sqnr")) > 30
