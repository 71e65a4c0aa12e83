from dataclasses import replace

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold.arithmetic import LARGEST_PAIR_SUM
from eightfold.backends import BACKENDS
from eightfold.rewrites.base import METADATA_KEY
from tests.algorithms.networks import NORMS, block, smooth_images, tokens
from tests.support import Graph, float_kernels, kernels, model_from, normal, run, sqnr
from tests.support.replay import replayed


@pytest.fixture
def both_ways(monkeypatch):
    """The results with and without the rewrites, once they are known to compute the same."""

    def quantize(model, samples, **settings):
        rewritten = ef.quantize(model, samples, **settings)
        with monkeypatch.context() as patch:
            for name, backend in BACKENDS.items():
                patch.setitem(BACKENDS, name, replace(backend, passes=()))
            plain = ef.quantize(model, samples, **settings)
        onnx.checker.check_model(rewritten.model, full_check=True)
        assert sqnr(run(plain, samples), run(rewritten, samples)) > 70
        assert sqnr(run(model, samples), run(replayed(model, rewritten), samples)) > 100
        assert set(plain.plan.layers) <= set(rewritten.plan.layers)
        return rewritten, plain

    return quantize


def stem(weights, attributes, size="97, 100"):
    return model_from(
        f"""f (float[N, {weights.shape[1]}, {size}] x) => (float[N, 16, P, Q] y) {{
            stem = Conv<{attributes}>(x, w)
            y = Relu(stem)
        }}""",
        w=weights,
    )


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((16, 3, 7, 7), "strides = [2, 2], pads = [3, 3, 3, 3]"),
        ((16, 3, 3, 3), 'strides = [2, 2], auto_pad = "SAME_UPPER"'),
        ((16, 1, 5, 3), "dilations = [2, 3], pads = [1, 2, 0, 3]"),
    ],
)
@pytest.mark.parametrize("offset", [0, 3])
def test_a_stem_is_unrolled_into_whole_vectors_that_cannot_saturate(
    both_ways, shape, attributes, offset
):
    model = stem(normal(*shape) + offset, attributes)
    result, _ = both_ways(model, smooth_images(2, shape[1], 97, 100))
    codes = Graph(result).codes("stem").astype(int)
    assert codes.shape[1] % 4 == 0
    assert np.abs(codes[:, ::2] + codes[:, 1::2]).max() <= LARGEST_PAIR_SUM
    assert float_kernels(result) == 0
    assert kernels(result)["QuantizeLinear"] == 1


@pytest.mark.parametrize(("size", "target"), [("H, W", "onnxruntime"), ("97, 100", "tensorrt")])
def test_a_stem_stays_for_free_sizes_and_for_runtimes_that_compile(size, target):
    model = stem(normal(16, 3, 3, 3), "strides = [2, 2]", size)
    result = ef.quantize(model, normal(1, 3, 97, 100), target=target)
    assert Graph(result).codes("stem").shape == (16, 3, 3, 3)


def test_a_channels_last_image_is_transposed_before_it_is_normalized(both_ways):
    model = model_from(
        """f (float[N, 96, 96, 3] x) => (float[N, 16, P, Q] y) {
            centred = Sub(x, mean)
            unit = Div(centred, deviation)
            turned = Transpose<perm = [0, 3, 1, 2]>(unit)
            y = Conv<strides = [2, 2]>(turned, w)
        }""",
        mean=normal(1, 1, 1, 3),
        deviation=np.float32([1, 2, 3]),
        w=(16, 3, 3, 3),
    )
    result, _ = both_ways(model, normal(2, 96, 96, 3))
    assert Graph(result).nodes["turned"].input == ["x"]
    assert Graph(result).codes("y").shape == (16, 12, 1, 3)


def test_padding_folded_through_a_transpose_does_not_mislead_the_stem(both_ways):
    model = model_from(
        """f (float[N, 96, 96, 3] x) => (float[N, 16, P, Q] y) {
            padded = Pad(x, amounts)
            turned = Transpose<perm = [0, 3, 1, 2]>(padded)
            y = Conv<strides = [2, 2]>(turned, w)
        }""",
        amounts=[0, 0, 0, 0, 0, 1, 1, 0],
        w=(16, 3, 3, 3),
    )
    result, _ = both_ways(model, normal(2, 96, 96, 3))
    assert Graph(result).codes("y").shape == (16, 12, 1, 3)


PICK = "at = Constant<value = int64 {{{}}}>() y = Gather<axis = 1>(sum, at)"
SLICE = """a = Constant<value = int64[1] {0}>() b = Constant<value = int64[1] {1}>()
    cut = Slice(sum, a, b, b) y = Squeeze(cut, b)"""
COLON = """a = Constant<value = int64[1] {{{}}}>() b = Constant<value = int64[1] {{1}}>()
    end = Constant<value = int64[1] {{9223372036854775807}}>() at = Constant<value = int64 {{0}}>()
    cut = Slice(sum, a, end, b) y = Gather<axis = 1>(cut, at)"""


@pytest.mark.slow
@pytest.mark.parametrize("norm", NORMS)
@pytest.mark.parametrize(
    ("ending", "moves"),
    [
        *[(PICK.format(0), True), (PICK.format(-1), True), (SLICE, True), (PICK.format(2), False)],
        *[(COLON.format(0), True), (COLON.format(1), False)],
    ],
)
def test_only_the_token_that_is_read_is_computed(both_ways, norm, ending, moves):
    result, _ = both_ways(block(norm, "norm", ending, "N, 32"), tokens())
    readers = {node.op_type for node in Graph(result).nodes.values() if "x" in node.input}
    assert (readers == {"Slice"}) == moves
    assert float_kernels(result) == 0


def test_tokens_stay_where_another_reader_needs_them_all(both_ways):
    ending = """at = Constant<value = int64 {0}>() first = Gather<axis = 1>(sum, at)
        pooled = ReduceMean<axes = [1], keepdims = 0>(shifted) y = Add(first, pooled)"""
    result, plain = both_ways(block(ending=ending, shape="N, 32"), tokens())
    assert result.model == plain.model


@pytest.mark.parametrize("axis", [3, 2])
def test_an_old_softmax_is_unwrapped_only_if_it_is_over_the_last_axis(axis):
    model = model_from(
        f"""f (float[N, T, 32] x) => (float[N, 4, T, 8] y) {{
            projected = MatMul(x, w)
            size = Shape(projected)
            leading = Gather(size, first_two)
            target = Concat<axis = 0>(leading, heads)
            split = Reshape(projected, target)
            turned = Transpose<perm = [0, 2, 1, 3]>(split)
            y = Softmax<axis = {axis}>(turned)
        }}""",
        opset=11,
        w=(32, 32),
        first_two=[0, 1],
        heads=[4, 8],
    )
    result, expected = ef.quantize(model, tokens()), run(model, tokens())
    assert ("Flatten" in kernels(result)) == (axis == 2)
    assert sqnr(expected, run(result, tokens())) > 30
    assert sqnr(expected, run(replayed(model, result), tokens())) > 100


def test_replay_refuses_another_model_and_a_newer_record():
    model = block()
    result = ef.quantize(model, tokens())
    with pytest.raises(ef.EightfoldError, match="does not fit this float model"):
        replayed(stem(normal(16, 3, 3, 3), "group = 1"), result)
    result.artifact.model.metadata_props[METADATA_KEY] = '{"version": 99, "steps": []}'
    with pytest.raises(ef.EightfoldError, match="99"):
        replayed(model, result)
