"""Per-token rounding holds a language model's outliers, in the file as it runs."""

import numpy as np
import pytest

import eightfold as ef
from eightfold.quanters import Dynamic, PerToken
from eightfold.rewrites.tokens import hadamard
from tests.support import float_kernels, kernels, model_from, normal, run, sqnr

PER_TOKEN = ef.QuantConfig(activation=PerToken())
LAYERS = {
    "MatMul": "y = MatMul(x, w)",
    "Gemm": "y = Gemm(x, w, b)",
    "transposed Gemm": "t = Transpose(w) y = Gemm<transB = 1>(x, t, b)",
}


def layer(body=LAYERS["MatMul"], channels=128, opset=17):
    text = f"layer (float[N, {channels}] x) => (float[N, 48] y) {{ {body} }}"
    return model_from(text, opset, w=(channels, 48), b=normal(48))


def worst_token(model, result, x):
    return min(map(sqnr, run(model, x), run(result, x)))


@pytest.mark.parametrize("opset", [13, 21])
@pytest.mark.parametrize("body", LAYERS.values(), ids=LAYERS)
def test_a_huge_token_costs_the_others_nothing(body, opset):
    model, x = layer(body, opset=opset), normal(16, 128)
    x[0] *= 1000
    result = ef.quantize(model, config=PER_TOKEN)
    assert worst_token(model, result, x) > 33 and float_kernels(result) == 1  # The rotation.
    assert worst_token(model, ef.quantize(model, config=ef.QuantConfig(Dynamic())), x) < 5
    assert not result.verify(x).float_layers


def test_a_token_of_zeros_gives_the_bias():
    result = ef.quantize(layer(LAYERS["Gemm"]), config=PER_TOKEN)
    np.testing.assert_allclose(run(result, np.zeros((2, 128), "f"))[0], normal(48), atol=1e-6)


def with_outliers(count, seed):
    """In each token, one channel at random is large, so no smoothing could foresee it."""
    x, random = normal(count, 128, seed=seed), np.random.default_rng(seed)
    x[np.arange(count), random.integers(128, size=count)] = 40
    return x


def test_only_an_input_with_outliers_is_rotated():
    model, test = layer(), with_outliers(64, seed=1)
    rotated = ef.quantize(model, with_outliers(256, seed=0), config=PER_TOKEN)
    plain = ef.quantize(model, normal(256, 128), config=PER_TOKEN)
    assert (float_kernels(rotated), float_kernels(plain)) == (1, 0)
    expected = run(model, test)
    assert sqnr(expected, run(rotated, test)) > sqnr(expected, run(plain, test)) + 4


@pytest.mark.parametrize("body", LAYERS.values(), ids=LAYERS)
def test_a_large_mean_is_kept_out_of_the_rounding(body):
    model, mean = layer(body), normal(128, seed=5, scale=30)
    result = ef.quantize(model, normal(256, 128) + mean, config=PER_TOKEN)
    test = normal(32, 128, seed=1) + mean
    expected, offset = run(model, test), run(model, mean[None])
    assert sqnr(expected - offset, run(result, test) - offset) > 35


@pytest.mark.parametrize("body", LAYERS.values(), ids=LAYERS)
def test_blocks_run_on_the_runtimes_kernel_for_them(body):
    model, x = layer(body), with_outliers(32, seed=1)
    by_token, by_block = (
        ef.quantize(model, config=ef.QuantConfig(PerToken(block_size=size))) for size in (None, 32)
    )
    assert kernels(by_block)["MatMulNBits"] == 1 and not by_block.check.warnings
    assert sqnr(run(model, x), run(by_block, x)) > sqnr(run(model, x), run(by_token, x)) + 1


@pytest.mark.parametrize("channels", [24, 35, 96])
def test_any_number_of_channels(channels):
    model = layer(channels=channels)
    assert worst_token(model, ef.quantize(model, config=PER_TOKEN), normal(8, channels)) > 30


@pytest.mark.parametrize("size", [8, 16, 32])
def test_the_rotation_is_orthogonal_and_spreads_a_mean(size):
    matrix = hadamard(size)
    np.testing.assert_allclose(matrix @ matrix.T, np.eye(size), atol=1e-6)
    assert np.abs(matrix.sum(axis=1)).max() < 1.5


def decoder():
    """Its table is tied to its head, and one of its channels is far larger than the others."""
    table, gains = normal(512, 64), np.ones(64, "f")
    gains[3] = 60
    text = """decoder (int64[N, T] ids, float[N, P, 64] past_key) => (
        float[N, T, 512] logits, float[N, Q, 64] present_key) {
        rows = Gather(table, ids)  key = MatMul(rows, w)
        present_key = Concat<axis = 1>(past_key, key)
        sum = Add(rows, key)  wide = Mul(sum, gains)  logits = MatMul(wide, head) }"""
    return model_from(text, table=table, head=table.T.copy(), w=(64, 64), gains=gains)


def calls(count, seed):
    ids = np.random.default_rng(seed).integers(512, size=(count, 1, 12))
    return [{"ids": x, "past_key": normal(1, 2, 64, seed=at)} for at, x in enumerate(ids)]


@pytest.mark.parametrize("activation", [ef.AUTO, Dynamic()])
def test_a_decoder_is_rounded_by_token_and_its_table_is_stored_once(activation):
    model, test = decoder(), calls(4, seed=1)
    result = ef.quantize(model, ef.Feeds(calls(16, seed=0)), config=ef.QuantConfig(activation))
    formats = {str(site.format) for site in result.plan.sites if site.kind == "input"}
    assert formats == {"uint8 per token dynamic"} and kernels(result)["DynamicQuantizeMatMul"] == 2
    assert sum(np.prod(x.dims) == 512 * 64 for x in result.model.graph.initializer) == 1
    assert sqnr(run(model, test[0]), run(result, test[0])) > 33
    debugger = ef.QuantizationDebugger(model, ef.Feeds(test), quantized_model=result.model)
    assert debugger.verdict().healthy and not debugger.verdict().notes
    assert (
        min(x["weight_sqnr"] for x in debugger.layer_statistics.values() if "weight_sqnr" in x) > 30
    )


@pytest.mark.parametrize("body", LAYERS.values(), ids=LAYERS)
def test_the_debugger_reads_packed_weights_of_a_dynamic_layer(body):
    config = ef.QuantConfig(Dynamic(), ef.quanters.Auto(bits=4), repair=False)
    debugger = ef.QuantizationDebugger(layer(body), normal(8, 128), config=config)
    debugger.run()
    assert 15 < debugger.layer_statistics["y"]["weight_sqnr"] < 22


def test_a_target_without_dynamic_ranges_refuses_it():
    with pytest.raises(ef.ConfigError, match="no dynamic ranges"):
        ef.quantize(layer(), config=PER_TOKEN, target="tensorrt")
