import json

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold.cli import main
from eightfold.evaluate import rounding_harm
from eightfold.job import Job
from eightfold.pipeline import Pipeline
from eightfold.quanters import Auto
from eightfold.search import size_budget
from tests.algorithms.networks import smooth_images
from tests.support import float_kernels, kernels, model_from, normal, run, sqnr

ROWS, UNSEEN = normal(40, 256), normal(40, 256, seed=1)


def branches(loud):
    """Four layers of one size side by side. The `loud` one reaches the output ten times as much."""
    products = " ".join(f"p{i} = MatMul(x, w{i}) t{i} = Tanh(p{i})" for i in range(4))
    others = ", ".join(f"t{i}" for i in range(4) if i != loud)
    return model_from(
        f"""f (float[N, 256] x) => (float[N, 256] y) {{
            {products} loud = Mul(t{loud}, ten) y = Sum(loud, {others}) }}""",
        ten=np.float32(10),
        **{f"w{i}": (256, 256) for i in range(4)},
    )


def bits_of(result):
    return {x.layer: x.format.bits for x in result.plan.sites if x.kind == "weight"}


def share_of(result, model, tmp_path):
    result.save(tmp_path / "small.onnx")
    return (tmp_path / "small.onnx").stat().st_size / model.ByteSize()


@pytest.mark.parametrize("loud", [2, pytest.param(0, marks=pytest.mark.slow)])
def test_the_layer_that_harms_the_output_most_keeps_8_bits(loud, tmp_path):
    model = branches(loud)
    result = ef.tune(model, ROWS, max_size=0.19)
    assert bits_of(result) == {f"p{i}": 8 if i == loud else 4 for i in range(4)}
    assert (
        0.17 < share_of(result, model, tmp_path) == pytest.approx(result.size)
        and result.size <= 0.19
    )
    assert kernels(result)["MatMulNBits"] == 3
    assert result.met_budget and sqnr(run(model, UNSEEN), run(result, UNSEEN)) > 26
    assert ef.quantize(model, ROWS, config=result.config).model == result.model


def test_a_budget_that_cannot_be_met_names_the_least_that_can(tmp_path):
    model = branches(0)
    with pytest.raises(ef.ConfigError, match=r"smallest max_size that can be met is") as caught:
        ef.tune(model, ROWS, max_size=0.1)
    least = float(str(caught.value).split("met is ")[1].split(",")[0])
    with pytest.raises(ef.ConfigError):
        ef.tune(model, ROWS, max_size=least - 0.001)
    result = ef.tune(model, ROWS, max_size=least)
    assert share_of(result, model, tmp_path) <= least < 0.14


@pytest.mark.slow
def test_a_file_that_comes_out_too_large_is_made_again(monkeypatch, tmp_path):
    monkeypatch.setattr(size_budget, "_BYTES_PER_LAYER", -10_000)
    result = ef.tune(model := branches(0), ROWS, max_size=0.19)
    assert share_of(result, model, tmp_path) <= 0.19
    assert bits_of(result)["p0"] == 8


@pytest.mark.slow
def test_size_is_the_hard_limit_and_a_rule_is_kept():
    config = ef.QuantConfig()
    config.add_name_config("p3", None, Auto(bits=7))
    result = ef.tune(branches(0), ROWS, max_size=0.22, min_sqnr=60, config=config)
    assert result.size <= 0.22 and not result.met_budget
    assert bits_of(result) == {"p0": 8, "p1": 4, "p2": 4, "p3": 7}


def test_convolutions_get_4_bits_only_where_the_target_packs_them(tmp_path):
    model = model_from(
        """f (float[N, 64, 6, 6] x) => (float[N, 64, 2, 2] y) {
            a = Conv(x, w0) r = Relu(a) y = Conv(r, w1) }""",
        w0=(64, 64, 3, 3),
        w1=(64, 64, 3, 3),
    )
    images = smooth_images(20, 64, 6, 6)
    result = ef.tune(model, images, max_size=0.22)
    assert sorted(bits_of(result).values()) == [4, 8]
    assert share_of(result, model, tmp_path) <= 0.22 and float_kernels(result) == 0
    assert sqnr(run(model, images), run(result, images)) > 20
    with pytest.raises(ef.ConfigError, match=r"is 0\.2\d*, since the target 'tensorrt'"):
        ef.tune(model, images, max_size=0.22, target="tensorrt")


@pytest.mark.slow
def test_several_graphs_share_one_budget():
    subjects = [Job(branches(loud), ROWS).only() for loud in (1, 3)]
    pipelines = [Pipeline(each.graph, each.calibration) for each in subjects]
    files = size_budget.within_size([(x, ef.QuantConfig()) for x in pipelines], 390_000)
    assert sum(len(file.artifact.to_bytes()) for file in files) <= 390_000
    wide = [[x for x, bits in bits_of(file.artifact).items() if bits == 8] for file in files]
    assert wide == [["p1"], ["p3"]]


def test_a_deep_model_is_measured_by_kind_and_by_depth(monkeypatch):
    """Each block adds a narrow and a wide branch. Block 5 is loud, and so is each narrow branch."""
    text, weights = "", {}
    for i in range(12):
        for kind, width, gain in (("narrow", 32, 3), ("wide", 64, 1)):
            name = f"{kind}{i}"
            text += f"""{name} = MatMul(x{i}, u{name}) s{name} = Mul({name}, g{name})
                back{name} = MatMul(s{name}, d{name}) """
            weights |= {f"u{name}": (48, width), f"d{name}": (width, 48)}
            weights[f"g{name}"] = np.float32(0.01 * gain * (5 if i == 5 else 1))
        text += f"x{i + 1} = Sum(x{i}, backnarrow{i}, backwide{i}) "
    model = model_from(f"f (float[N, 48] x0) => (float[N, 48] x12) {{ {text} }}", **weights)
    subject, runs = Job(model, normal(4, 48)).only(), []
    layers = [x for x in map(rounding_harm.Weights.of, subject.graph.graph) if x]
    rounded = {x: lambda x=x: x.array + 0.1 * x.array.std() * normal(*x.shape) for x in layers}
    harm = rounding_harm._Probe.harm
    monkeypatch.setattr(rounding_harm._Probe, "harm", lambda *x: runs.append(1) or harm(*x))
    units = [[x] for x in layers]
    harms = rounding_harm.rounding_harms(subject.graph, subject.calibration, units, rounded)
    assert len(runs) == 12 + 4
    by_block = np.reshape(harms, (12, 2, 2)).sum(axis=2)
    assert by_block[:, 0].sum() / by_block[:, 1].sum() == pytest.approx(9, rel=0.5)
    assert by_block[5, 0] / np.median(by_block[:, 0]) == pytest.approx(25, rel=0.5)


@pytest.mark.parametrize("size", [0, 17, float("nan"), "0.2"])
def test_a_size_must_be_a_share(size):
    with pytest.raises(ef.ConfigError, match="share of the float model's bytes"):
        ef.tune(branches(0), ROWS, max_size=size)


@pytest.mark.slow
def test_the_command_writes_a_file_within_the_size(tmp_path, capsys):
    model, data, output = (tmp_path / name for name in ("f.onnx", "x.npy", "q.onnx"))
    onnx.save(branches(0), model)
    np.save(data, ROWS)
    arguments = ["tune", model, "--data", data, "-o", output, "--max-size", 0.19, "--json"]
    assert main([*map(str, arguments)]) == 0
    share = output.stat().st_size / model.stat().st_size
    assert json.loads(capsys.readouterr().out)["size"] == pytest.approx(share) and share <= 0.19
