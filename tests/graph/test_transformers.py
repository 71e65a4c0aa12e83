"""Linear layers reach the same kernels however a transformer was exported."""

import numpy as np
import pytest
from hypothesis import given, settings, strategies as st

import eightfold as ef
from eightfold.quanters import Auto, Dynamic
from tests.support import Graph, float_kernels, kernels, model_from, normal, run, run_all, sqnr

INTEGER = ("MatMulIntegerToFloat", "QGemm", "QLinearMatMul", "DynamicQuantizeMatMul")
WIDTH = 64

# One layer with a bias, from `{x}` to `{y}`, as each exporter writes it.
LINEARS = {
    "PyTorch": "{y}_p = MatMul({x}, {y}_w)  {y} = Add({y}_b, {y}_p)",
    "Keras and Paddle": "{y}_p = MatMul({x}, {y}_w)  {y} = Add({y}_p, {y}_b)",
    "PyTorch's dynamo": "{y}_t = Transpose({y}_w)  {y}_p = MatMul({x}, {y}_t)  "
    "{y} = Add({y}_p, {y}_b)",
    "flattened": "{y}_s = Shape({x})  {y}_f = Flatten<axis = -1>({x})  "
    "{y}_p = Gemm<transB = 1>({y}_f, {y}_w, {y}_b)  {y} = Reshape({y}_p, {y}_s)",
    "Einsum": '{y}_p = Einsum<equation = "...i,io->...o">({x}, {y}_w)  {y} = Add({y}_p, {y}_b)',
    "spare axes": "{y}_u = Unsqueeze({y}_w, first)  {y}_p = MatMul({x}, {y}_u)  "
    "{y} = Add({y}_p, {y}_b)",
}


def block(shape, spelling="PyTorch", function="Tanh"):
    """Its four layers: two that share an input, and a feed-forward pair before a normalization."""
    layers = {"q": "x", "k": "x", "up": "m", "down": "a"}
    q, k, up, down = (LINEARS[spelling].format(x=x, y=y) for y, x in layers.items())
    sizes = ", ".join(map(str, (*shape, WIDTH)))
    return model_from(
        f"""m (float[{sizes}] x) => (float[{sizes}] y) {{
            {q} {k}  m = Mul(q, k)  {up}  a = {function}(up)  {down}
            sum = Add(down, x)  y = LayerNormalization(sum, gamma, beta)
        }}""",
        **{f"{name}_w": normal(WIDTH, WIDTH, seed=i, scale=0.1) for i, name in enumerate(layers)},
        **{f"{name}_b": (WIDTH,) for name in layers},
        first=np.array([0]),
        gamma=1 + normal(WIDTH, scale=0.1),
        beta=(WIDTH,),
    )


def integer_kernels(result):
    counts = kernels(result)
    return sum(counts[name] for name in INTEGER)


@settings(max_examples=40, derandomize=True, deadline=None)
@given(
    st.sampled_from([(1,), (2,), ("N",)]),
    st.sampled_from([(1,), (12,), ("T",), (3, 4), (3, "T")]),
    st.sampled_from(list(LINEARS)),
    st.sampled_from(["Relu", "Tanh", "Identity"]),
    st.sampled_from([ef.AUTO, Dynamic(), Auto(bits=7), Auto(symmetric=True)]),
)
@pytest.mark.slow
def test_fixed_and_dynamic_shapes_reach_the_same_kernels(
    batch, tokens, spelling, function, quanter
):
    model = block(batch + tokens, spelling, function)
    x = normal(16, *(5 if size == "T" else size for size in tokens), WIDTH)
    result = ef.quantize(model, x, config=ef.QuantConfig(quanter))
    assert integer_kernels(result) == 4 and not float_kernels(result)
    assert "SkipLayerNormalization" not in kernels(result) and not result.check.warnings
    sample = x[: 2 if batch == (2,) else 1]
    assert sqnr(run(model, sample), run(result, sample)) > 22


def test_fixed_shapes_cost_no_precision_and_are_debugged_alike():
    x, found = normal(16, 12, WIDTH), []
    for shape in [(1, 12), ("N", "T")]:
        debugger = ef.QuantizationDebugger(block(shape), x)
        debugger.run()
        found.append({name: layer["sqnr"] for name, layer in debugger.layer_statistics.items()})
    assert list(found[0]) == ["q_p", "k_p", "up_p", "down_p"]
    assert found[0] == pytest.approx(found[1], abs=0.5)


def test_a_bias_too_large_for_int32_stays_float_beside_an_integer_kernel():
    text = "m (float[1, 8, 64] x) => (y) { p = MatMul(x, w)  y = Add(p, b) }"
    model, x = model_from(text, w=(64, 64), b=np.full(64, 1e3, "f")), normal(8, 8, 64, scale=1e-6)
    result = ef.quantize(model, x)
    assert integer_kernels(result) == 1
    np.testing.assert_allclose(run(result, x[:1]), 1e3, rtol=1e-6)


@pytest.mark.parametrize("shape", [(1, 12), ("N", "T")])
@pytest.mark.parametrize("symmetric", [None, True])
def test_blocks_run_on_the_4_bit_kernel(shape, symmetric):
    weight = Auto(bits=4, block_size=32, symmetric=symmetric)
    result = ef.quantize(block(shape), config=ef.QuantConfig(None, weight))
    assert kernels(result)["MatMulNBits"] == 4 and not float_kernels(result)
    assert len(Graph(result).feeder("q_p", 1).input) == (2 if symmetric else 3)


@pytest.mark.parametrize("effort", ["default", "high"])
def test_blocks_of_a_transposed_gemm_run_on_that_kernel_too(effort):
    text = "m (float[N, 64] x) => (y) { y = Gemm<transB = 1>(x, w, b) }"
    model, x = model_from(text, w=(48, 64), b=(48,)), normal(256, 64)
    config = ef.QuantConfig(None, Auto(bits=4, block_size=32), effort=effort)
    result = ef.quantize(model, x, config=config)
    assert kernels(result) == {"MatMulNBits": 1} and sqnr(run(model, x), run(result, x)) > 20
    debugger = ef.QuantizationDebugger(model, x[:4], quantized_model=result.model)
    debugger.run()
    assert 19 < debugger.layer_statistics["y"]["weight_sqnr"] < 25


def test_blocks_have_zero_points_where_the_target_takes_them(tmp_path):
    skewed = normal(96, WIDTH) + np.repeat(normal(3, WIDTH, seed=1, scale=3), 32, axis=0)
    model, x = (
        model_from("m (float[N, 4, 96] x) => (y) { y = MatMul(x, w) }", w=skewed),
        normal(8, 4, 96),
    )
    config = ef.QuantConfig(None, Auto(bits=4, block_size=32))
    ours, theirs = (
        ef.quantize(model, config=config, target=t) for t in ("onnxruntime", "tensorrt")
    )
    assert [str(r.plan.sites[0].format) for r in (ours, theirs)] == [
        "uint4 in blocks of 32",
        "int4 in blocks of 32",
    ]
    assert sqnr(run(model, x), run(ours, x)) > sqnr(run(model, x), run(theirs, x)) + 3
    ours.save(tmp_path / "m.onnx")
    debugger = ef.QuantizationDebugger(model, x, quantized_model=tmp_path / "m.onnx")
    debugger.run()
    assert debugger.layer_statistics["y"]["weight_sqnr"] > 25


HEADS = {
    "behind a Transpose": "turned = Transpose(table)  y = MatMul(h, turned)",
    "stored twice": "y = MatMul(h, copy)",
    "as a Gemm": "f = Flatten<axis = 2>(h)  y = Gemm<transB = 1>(f, table)",
}


@pytest.mark.slow
@pytest.mark.parametrize("settings", [{}, {"effort": "high"}, {"activation": Dynamic()}], ids=str)
@pytest.mark.parametrize("head", HEADS)
@pytest.mark.parametrize("outlier", [1, 12])
def test_one_copy_of_the_codes_serves_a_table_and_its_head(head, settings, outlier):
    table, gamma = normal(2000, WIDTH), np.ones(WIDTH, "f")
    gamma[5] = outlier
    model = model_from(
        f"""m (int64[N, T] ids) => (y, e) {{
            e = Gather(table, ids)  a = MatMul(e, w)  h = LayerNormalization(a, gamma)
            {HEADS[head]}
        }}""",
        table=table,
        copy=table.T.copy(),
        w=(WIDTH, WIDTH),
        gamma=gamma,
    )
    ids = np.random.default_rng(0).integers(2000, size=(32, 24))
    result = ef.quantize(model, ids, config=ef.QuantConfig(**settings))
    assert sum(x.size == table.size for x in Graph(result).constants.values()) == 1
    assert integer_kernels(result) == 2 and not float_kernels(result)
    assert min(map(sqnr, run_all(model, ids), run_all(result, ids))) > 24
    debugger = ef.QuantizationDebugger(model, ids[:4], quantized_model=result)
    debugger.run()
    assert min(layer["weight_sqnr"] for layer in debugger.layer_statistics.values()) > 24


def test_a_folded_table_of_positions_is_stored_as_codes_but_a_mask_is_not():
    model = model_from(
        """m (float[1, 256, 256] x) => (y) {
            a = Add(x, places)  p = MatMul(a, w)  s = Add(p, causal)  y = Softmax(s) }""",
        places=normal(1, 256, 256),
        w=normal(256, 256, scale=0.05),
        causal=np.where(np.tri(256), 0, -1e4).astype("f"),
    )
    x = normal(4, 256, 256, seed=1)
    result = ef.quantize(model, x)
    large = [name for name, x in Graph(result).constants.items() if x.nbytes > 100_000]
    assert large == ["causal"] and "Gather" not in kernels(result)
    assert sqnr(run(model, x[:1]), run(result, x[:1])) > 28


def test_high_effort_does_not_spoil_a_table_through_its_head():
    text = "m (int64[N, T] ids) => (e, y) { e = Gather(table, ids)  h = MatMul(e, w)  "
    narrow = normal(WIDTH, 4) @ normal(4, WIDTH, seed=1) + normal(WIDTH, WIDTH, scale=0.05)
    model = model_from(text + HEADS["behind a Transpose"] + "}", table=(500, WIDTH), w=narrow)
    ids = np.random.default_rng(0).integers(500, size=(32, 24))
    assert sqnr(run(model, ids), run(ef.quantize(model, ids, effort="high"), ids)) > 35


def test_a_head_that_only_has_the_tables_shape_keeps_its_own_codes():
    text = "m (int64[N, T] ids) => (y) { e = Gather(table, ids)  y = MatMul(e, head) }"
    model = model_from(text, table=(500, WIDTH), head=(WIDTH, 500))
    ids = np.random.default_rng(0).integers(500, size=(8, 24))
    assert sqnr(run(model, ids), run(ef.quantize(model, ids), ids)) > 30


@pytest.mark.parametrize(
    ("shape", "layer"),
    [
        ((8, WIDTH, 5), "MatMul(w, x)"),
        ((8, 2, WIDTH, 5), "MatMul(w, x)"),
        ((WIDTH, 40), "MatMul(w, x)"),
        ((WIDTH,), "MatMul(w, x)"),
        ((WIDTH, 40), "Gemm(w, x, column)"),
        ((40, WIDTH), "Gemm<transA = 1, transB = 1, alpha = 2.0>(turned, x)"),
    ],
)
def test_weights_on_the_left_run_in_integers(shape, layer):
    text = f"m (float{list(shape)} x) => (y) {{ y = {layer} }}"
    model = model_from(text, w=(48, WIDTH), turned=(WIDTH, 48), column=(48, 1))
    feeds = [{"x": normal(*shape, seed=seed)} for seed in range(4)]
    result = ef.quantize(model, ef.Feeds(feeds))
    assert integer_kernels(result) == 1 and not float_kernels(result)
    assert sqnr(run(model, feeds[0]), run(result, feeds[0])) > 33


COUNT = "n = Shape<start = 1, end = 2>(x)  t = Squeeze(n)  r = Range(zero, t, one)  "
ANGLES = {
    "counted": f"{COUNT} f = Cast<to = 1>(r)  c = Unsqueeze(f, last)  angles = MatMul(c, rates)",
    "given": "f = Cast<to = 1>(at)  c = Unsqueeze(f, last)  angles = MatMul(c, rates)",
    "wrapped": "f = Cast<to = 1>(at)  c = Unsqueeze(f, last)  p = MatMul(c, rates)  "
    "angles = Mod<fmod = 1>(p, circle)",
    "as Llama has them": "f = Cast<to = 1>(at)  row = Unsqueeze(f, middle)  "
    "p = MatMul(column, row)  angles = Transpose<perm = [0, 2, 1]>(p)",
}


@pytest.mark.parametrize("target", ["onnxruntime", "tensorrt"])
@pytest.mark.parametrize("angles", ANGLES)
def test_rotary_angles_hold_on_longer_inputs_than_were_calibrated(angles, target):
    rates = np.geomspace(1, 1e-3, WIDTH, dtype="f")
    model = model_from(
        f"""m (float[N, T, {WIDTH}] x, int64[N, T] at) => (y) {{
            {ANGLES[angles]}  turn = Cos(angles)  h = MatMul(x, w)  y = Mul(h, turn)
        }}""",
        w=(WIDTH, WIDTH),
        rates=rates[None],
        circle=np.float32(2 * np.pi),
        column=rates[None, :, None],
        **{
            name: np.array(x)
            for name, x in {"zero": 0, "one": 1, "last": [-1], "middle": [1]}.items()
        },
    )
    short, long = (
        {"x": normal(8, n, WIDTH).clip(-2, 2), "at": np.tile(np.arange(n), (8, 1))}
        for n in (16, 200)
    )
    result = ef.quantize(model, short, config=ef.QuantConfig(target=target, repair=False))
    # TensorRT's full-range weights saturate ONNX Runtime's kernels on x86 without VNNI.
    (y,) = run_all(result, long, fuse=target == "onnxruntime")
    assert sqnr(run(model, long), y) > 35
    assert any("positions" in reason for reason in result.plan.float_layers.values())


def test_a_learned_layer_before_a_sine_is_still_quantized():
    model = model_from("m (float[N, 64] x) => (y) { p = MatMul(x, w)  y = Sin(p) }", w=(64, 64))
    assert integer_kernels(ef.quantize(model, normal(16, 64))) == 1


FUSED = {
    "embedding and attention": "e, ends = com.microsoft.EmbedLayerNormalization(ids, kinds, words, "
    "places, parts, g, b, mask)  y = com.microsoft.Attention<num_heads = 4>(e, qkv, qkv_b, ends)",
    "a mask by token": 'e, ends, sum = com.microsoft.EmbedLayerNormalization(ids, "", '
    'words, places, "", g, b, "", kinds)  a = com.microsoft.Attention<num_heads = 4, scale = 0.1>'
    "(e, qkv, qkv_b, mask)  y = Add(a, sum)",
    "a cache": "e = Gather(words, ids)  a, now = com.microsoft.Attention<num_heads = 4, "
    'unidirectional = 1>(e, qkv, qkv_b, "", past)  m = ReduceMean<keepdims = 0>(now)  '
    "y = Add(a, m)",
    "a scaled product": "e = Gather(words, ids)  "
    "y = com.microsoft.FusedMatMul<alpha = 0.5, transB = 1>(e, places)",
    "an activation": "e = Gather(words, ids)  f = Flatten<axis = 2>(e)  y = com.microsoft.FusedGemm"
    '<activation = "LeakyRelu", activation_alpha = 0.3>(f, qkv, qkv_b)',
}


@pytest.mark.parametrize("name", FUSED)
def test_the_weights_of_the_runtimes_fused_operators_are_quantized(name):
    model = model_from(
        f"m (int32[4, T] ids, int32[4, T] kinds, int32[4, T] mask) => (y) {{ {FUSED[name]} }}",
        words=normal(300, WIDTH),
        places=normal(32, WIDTH, seed=1),
        parts=normal(2, WIDTH, seed=2),
        g=1 + normal(WIDTH, scale=0.1),
        b=(WIDTH,),
        qkv=normal(WIDTH, 3 * WIDTH, scale=0.1),
        qkv_b=(3 * WIDTH,),
        past=normal(2, 4, 4, 3, WIDTH // 4),
    )
    random = np.random.default_rng(0)
    feeds = {
        "ids": random.integers(300, size=(4, 24), dtype="i4"),
        "kinds": random.integers(2, size=(4, 24), dtype="i4"),
        "mask": (np.arange(24) < [[24], [9], [15], [20]]).astype("i4"),
    }
    result = ef.quantize(model, feeds)
    assert integer_kernels(result) == 1 and sqnr(run(model, feeds), run(result, feeds)) > 25
    floats = (x for x in Graph(result).constants.values() if x.dtype == np.float32 and x.ndim == 2)
    assert not list(floats)


@pytest.mark.parametrize("mask", [np.int32([[1], [1]]), np.int32([9, 7, 2, 3])], ids=np.shape)
def test_attention_stays_whole_if_only_it_can_read_its_mask(mask):
    model = model_from(
        f"""m (float[2, 9, {WIDTH}] x, int32{list(mask.shape)} given) => (y) {{
            mask = Abs(given)  a = com.microsoft.Attention<num_heads = 4>(x, qkv, b, mask)
            y = MatMul(a, w)
        }}""",
        qkv=normal(WIDTH, 3 * WIDTH, scale=0.1),
        b=(3 * WIDTH,),
        w=(WIDTH, WIDTH),
    )
    feeds = {"x": normal(2, 9, WIDTH), "given": mask}
    assert sqnr(run(model, feeds), run(ef.quantize(model, ef.Feeds([feeds])), feeds)) > 30
