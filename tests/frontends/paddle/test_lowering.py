"""Each lowering is compared with Paddle's own result."""

import re

import numpy as np
import onnx
import onnx_ir as ir
import pytest

from eightfold.errors import ModelError
from tests.support import normal, run_all
from tests.support.packages import need

pytestmark = pytest.mark.extras
paddle = need("paddle")

from eightfold.frontends.paddle.lowering import LOWERINGS, lower, operators_of  # noqa: E402
from eightfold.frontends.paddle.tracing import position, trace  # noqa: E402

nn, F = paddle.nn, paddle.nn.functional
ROWS, IMAGES, VOLUMES = (4, 8), (4, 7, 8), (4, 4, 5, 6)
LAST = {"data_format": "NHWC"}


class Function(nn.Layer):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.LayerList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def results(layer, x):
    return {f"y{i}": y for i, y in enumerate(paddle.utils.flatten(layer(x)))}


def exported(layer, shape):
    traced = trace(lambda x: results(layer, x["x"]), {"x": (np.float32, (None, *shape))}, layer)
    return lower(traced.program, traced.inputs, traced.outputs, traced.parameters, "step {}".format)


def check(layer, shape, *others, shake=True):
    """`others` are the shapes to run at, where `shape` has dynamic axes."""
    for seed, x in enumerate(layer.parameters() if shake else ()):
        x.set_value(x.numpy() + np.abs(normal(*x.shape, seed=seed, scale=0.1)))
    model = exported(layer, shape)
    onnx.checker.check_model(proto := ir.to_proto(model), full_check=True)
    layer.eval()
    for batch, sizes in zip((1, 3), others or (shape, shape), strict=True):
        x = normal(batch, *sizes, seed=batch, scale=2)
        expected = [y.numpy() for y in results(layer, paddle.to_tensor(x)).values()]
        for index, (ours, theirs) in enumerate(zip(run_all(proto, x), expected, strict=True)):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), index
            ours, theirs = ours.astype(float), theirs.astype(float)
            limit = 2e-5 * np.abs(theirs).max()
            np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=limit, err_msg=str(index))
    return [node.op_type for node in model.graph]


def assigned(x):
    y = x + 1
    y[:, 0] = 2.0
    y[:, 1:3, ::2] = x[:, :2, :4]
    y.add_(x)
    y.clip_(0, 3)
    return y


def copied(x):
    y = paddle.zeros_like(x)
    paddle.assign(x * 2, y)
    return y


def ids(x):
    return (x.abs() * 3).astype("int64") % 4


def methods(names, prepare=lambda x: x):
    return lambda x: [getattr(paddle, name)(prepare(x)) for name in names.split()]


ACTIVATIONS = (
    "CELU ELU GELU GLU Hardshrink Hardsigmoid Hardswish Hardtanh LeakyReLU LogSigmoid LogSoftmax "
    "Mish PReLU RReLU ReLU ReLU6 SELU Sigmoid Silu Softmax Softplus Softshrink Softsign Swish Tanh "
    "Tanhshrink ThresholdedReLU Dropout Dropout2D AlphaDropout Flatten Identity"
)
LAYERS = {
    IMAGES: [
        *(f"{name}()" for name in ACTIVATIONS.split()),
        *("LeakyReLU(0.3)", "ELU(1.75)", "GELU(True)", "Softplus(2.0, 1.0)", "PReLU(4)"),
        "PReLU(8, **LAST)",
        "Dropout(0.3, mode='downscale_in_infer')",
        *("Flatten(0, 1)", "Flatten(2)", "Maxout(2)", "Linear(8, 3)", "LocalResponseNorm(3)"),
        "Conv2D(4, 6, 3, 2, [0, 1, 2, 1], groups=2)",
        "Conv2D(4, 4, 3, padding=2, dilation=2, groups=4)",
        "Conv2D(4, 4, 4, 2, 'SAME', bias_attr=False)",
        "Conv2D(4, 4, 3, 1, 'SAME', dilation=2)",
        "Conv2D(4, 4, 3, 1, 1, padding_mode='reflect')",
        "Conv2D(8, 4, 3, padding='VALID', **LAST)",
        "Conv2DTranspose(4, 6, 3, 2, 1, output_padding=1)",
        "Conv2DTranspose(4, 4, 3, 2, 'SAME', groups=4)",
        "Conv2DTranspose(8, 4, 2, 2, **LAST)",
        *("BatchNorm2D(4)", "BatchNorm2D(8, **LAST)", "BatchNorm(4, act='relu')"),
        "BatchNorm2D(4, weight_attr=False, bias_attr=False)",
        *("GroupNorm(2, 4, 0.1)", "GroupNorm(2, 8, **LAST)", "InstanceNorm2D(4)"),
        *("LayerNorm(8)", "LayerNorm([7, 8])", "LayerNorm(8, weight_attr=False, bias_attr=False)"),
        *("MaxPool2D(3, 2, 1)", "MaxPool2D(2, ceil_mode=True)", "MaxPool2D(3, 2, 'SAME', **LAST)"),
        *("AvgPool2D(3, 2, 1)", "AvgPool2D(3, 2, 1, exclusive=False)"),
        *("AvgPool2D(3, 2, 1, True)", "AvgPool2D(3, 2, 1, True, exclusive=False)"),
        *(f"Adaptive{k}Pool2D({n})" for k in ("Avg", "Max") for n in (1, (7, 2), (3, 5), (1, 9))),
        "AdaptiveAvgPool2D(1, **LAST)",
        *(
            f"Upsample({size}, mode={mode!r}, align_corners={corners})"
            for size in ("None, 2", "None, 1.5", "[5, 11]", "[14, 8]")
            for mode, corners in [("nearest", False), ("bilinear", False), ("bilinear", True)]
        ),
        *("Upsample(None, 2, 'bicubic')", "Upsample(None, 2, 'bilinear', align_mode=1, **LAST)"),
        *(f"Pad2D([1, 2, 0, 3], {x!r})" for x in ("reflect", "replicate", "circular")),
        *("Pad2D([1, 2, 0, 3], value=2.0, **LAST)", "PixelShuffle(2)", "PixelShuffle(2, **LAST)"),
        "ChannelShuffle(2)",
    ],
    (6, 4, 8): ["PixelUnshuffle(2)", "PixelUnshuffle(2, **LAST)", "ChannelShuffle(2, **LAST)"],
    ROWS: [
        *("Conv1D(4, 6, 3, 2, 1)", "Conv1D(8, 8, 3, padding='SAME', groups=8, data_format='NLC')"),
        *("Conv1D(4, 4, 3, padding=[2, 0])", "Conv1DTranspose(4, 6, 3, 2, 1, output_padding=1)"),
        *("MaxPool1D(2)", "AvgPool1D(3, 2, 1)", "AdaptiveAvgPool1D(1)", "AdaptiveMaxPool1D(3)"),
        *("BatchNorm1D(4)", "BatchNorm1D(8, data_format='NLC')", "Pad1D([1, 2])"),
        "Upsample(None, 2, 'linear', data_format='NCW')",
        *("LSTM(8, 3)", "LSTM(8, 3, 2, 'bidirect')", "GRU(8, 3, 2, 'bidirect')", "SimpleRNN(8, 3)"),
        "SimpleRNN(8, 3, direction='bidirect', activation='relu')",
        "MultiHeadAttention(8, 2)",
    ],
    VOLUMES: [
        *("Conv3D(4, 2, 3, padding=1)", "Conv3DTranspose(4, 2, 2, 2)", "BatchNorm3D(4)"),
        *("MaxPool3D(2)", "AdaptiveAvgPool3D(1)", "AdaptiveMaxPool3D(2)", "Pad3D(1)"),
        "Upsample(None, 2, 'trilinear', data_format='NCDHW')",
    ],
}
FUNCTIONS = {
    "unary": methods("abs asinh atan ceil cos cosh erf exp expm1 floor round sign sin sinh square"),
    "positive": methods("acosh log log10 log1p log2 reciprocal rsqrt sqrt", lambda x: x.abs() + 2),
    "bounded": methods("acos asin atanh tan isnan isinf", lambda x: x.tanh() / 2),
    "arithmetic": lambda x: [x + x, x - x[:1], x * x, x / (x + 20), 2 / x, 1 - x, -x, x**2, 2**x],
    "extremes": lambda x: [x.maximum(-x), x.minimum(-x), x.clip(0, 1), x.clip(min=0.5)],
    "scale": lambda x: [x.scale(2, 3, bias_after_scale=False), paddle.add_n([x, x, x]), ids(x) * 2],
    "division": lambda x: [x // 2, x % 2, (ids(x) - 2) // 3, (ids(x) - 2) % 3, ids(x) / 2],
    "tests": lambda x: [x > 0, x >= 1, x < 0, x <= 1, ids(x) == 1, ids(x) != 1],
    "logic": lambda x: [(a := x > 0) & (b := x < 1), a | b, a ^ b, ~a, ids(x) & ids(-x + 1)],
    "logical": lambda x: [(a := x > 0).logical_not(), a.logical_and(x < 1), a.logical_or(x < -1)],
    "masks": lambda x: [paddle.where(x > 0, x, x * 2), x.masked_fill(x > 0, -1.0)],
    "reductions": methods("sum mean max min amax amin prod logsumexp argmax argmin cumsum numel"),
    "axes": lambda x: [x.sum([1, 2], keepdim=True), x.mean(-1), x.std(1), (x > 0).sum(1)],
    "truth": lambda x: [(x > 0).any(1), (x > 0).all(-1)],
    "order": lambda x: [x.argmax(1), x.cumsum(1), x.topk(2), x.sort(1), x.argsort(descending=True)],
    "norms": lambda x: [F.normalize(x), *(x.norm(p, 1) for p in (1, 3, np.inf))],
    "products": lambda x: [paddle.matmul(x, x, True), x.bmm(x.mT), paddle.einsum("bij,bkj", x, x)],
    "reshape": lambda x: [x.reshape([0, -1]), x.reshape([x.shape[0] * 2, 16]), x.flatten()],
    "axes of one": lambda x: [x.unsqueeze([0, -1]), x[:, :1].squeeze([1, 2]), x[:, None]],
    "join": lambda x: [paddle.concat([x, x * 2], 1), paddle.stack([x, x * 2], -1)],
    "split": lambda x: [x.split(2, 1), x.split([1, -1, 2], 2), x.unbind(1), x.unstack(1)],
    "slice": lambda x: [x[:, -1], x[:, 1:, ::3], x[:, 1, 2], x[:, ::-1], x[: x.shape[0], :2]],
    "assign": lambda x: [assigned(x), copied(x), x.clone(), x.detach(), x],
    "spread": lambda x: [x.tile([2]), x.tile([2, 1, 1, 2]), x[:, :1].expand([-1, 3, -1])],
    "spread as": lambda x: [x[:1].expand_as(x), x[:1].expand([x.shape[0], -1, -1])],
    "move": lambda x: [x.flip([1, 2]), x.roll([1, -11], [1, 2]), x.tril(), x.triu(1)],
    "fill": lambda x: [paddle.ones_like(x), paddle.zeros([x.shape[0], 2]), paddle.ones([99, 99])],
    "constants": lambda x: [paddle.arange(x.shape[0]), paddle.to_tensor([1.5, 2]), paddle.shape(x)],
    "gather": lambda x: [x.gather(i := paddle.arange(2), 1), x.index_select(i, 2), x[:, [0, 2]]],
    "pick": lambda x: [
        x.take_along_axis(ids(x), 1),
        F.one_hot(ids(x), 4),
        x.repeat_interleave(2, 1),
    ],
    "pad": lambda x: [F.pad(x, [0, 0, 1, 2, 3, 4]), F.pad(x[:, None], [0, x.shape[0], 1, 0])],
    "grid": lambda x: paddle.meshgrid(x[:, 0, 0], x[0, 0], x[0, :, 0]),
    "sample": lambda x: F.grid_sample(x[:, None], x.reshape([0, 4, 4, 2]).tanh()),
    "attention": lambda x: F.scaled_dot_product_attention(*[x.reshape([0, 4, 2, 4])] * 3),
}


def built(text):
    return eval(text, {**vars(nn), "LAST": LAST})


@pytest.mark.parametrize(("shape", "text"), [(s, x) for s, each in LAYERS.items() for x in each])
def test_layer(shape, text):
    check(built(text), shape)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_function(name):
    check(Function(FUNCTIONS[name]), ROWS)


@pytest.mark.parametrize(
    ("shape", "text", "nodes"),
    [
        (IMAGES, "Conv2D(4, 4, 3)", "Conv"),
        (IMAGES, "Conv2DTranspose(4, 4, 3)", "ConvTranspose"),
        (ROWS, "Sequential(Conv1D(4, 4, 3), MaxPool1D(2))", "Conv MaxPool"),
        (ROWS, "Linear(8, 3)", "MatMul Add"),
        (IMAGES, "Sequential(Pad2D(1), ELU(3.0), Dropout())", "Pad Elu"),
        (IMAGES, "Sequential(Swish(), AdaptiveAvgPool2D(1))", "Sigmoid Mul GlobalAveragePool"),
        (
            IMAGES,
            "Sequential(Conv2D(8, 4, 3, **LAST), BatchNorm2D(4, **LAST))",
            "Transpose Conv BatchNormalization Transpose",
        ),
    ],
)
def test_plain_forms(shape, text, nodes):
    assert check(built(text), shape) == nodes.split()


@pytest.mark.parametrize("is_zero", [True, False])
def test_padding_of_an_embedding(is_zero):
    layer = Function(lambda x, table: table(ids(x)), nn.Embedding(4, 3, padding_idx=1))
    assert (check(layer, ROWS, shake=not is_zero)[-1] == "Gather") == is_zero


def test_encoder_with_a_mask_and_any_length():
    def forward(x, encoder):
        batch, length, width = x.shape
        mask = (x[:, :, 0] > -2).reshape([batch, 1, 1, length])
        return encoder(x + paddle.arange(length).astype("float32")[:, None] / width, mask)

    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 16, activation="gelu"), 2)
    check(Function(forward, encoder), (None, 8), (5, 8), (9, 8))


def test_u_net_of_any_size():
    def forward(x, down, up):
        low = down(x)
        resized = F.interpolate(low, x.shape[2:], mode="bilinear")
        return paddle.concat([x, resized, up(low)], 1).flatten(1, 2)

    layer = Function(forward, nn.Conv2D(2, 4, 3, 2, "SAME"), nn.Conv2DTranspose(4, 2, 2, 2))
    check(layer, (2, None, None), (2, 8, 6), (2, 4, 10))


def test_lengths_of_sequences():
    layer = Function(lambda x, rnn: rnn(x, sequence_length=ids(x)[:, 0, 0] + 1), nn.LSTM(8, 3))
    check(layer, ROWS)


def test_size_of_a_transposed_convolution():
    check(Function(lambda x, up: up(x, [16, 17]), nn.Conv2DTranspose(4, 2, 3, 2)), IMAGES)


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "shufflenet_v2_x0_25", "squeezenet1_1"])
def test_vision_model(name):
    check(getattr(paddle.vision.models, name)(num_classes=4), (3, 32, 32), shake=False)


def test_the_table_has_only_operators_of_paddle():
    known = set(dir(paddle.base.core.pir.ops))
    names = [name for name in LOWERINGS if not name.startswith("builtin.")]
    assert not [name for name in names if not {name, name.rstrip("_")} & known]


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (paddle.lgamma, r"'lgamma' in step 1: .*Write that step"),
        (F.dropout, r"'dropout' in step 2: .*eval mode"),
        (lambda x: F.max_pool1d(x, 2, return_mask=True), "result of 'max_pool2d_with_index'"),
        (lambda x: paddle.static.nn.cond(x.sum() > 0, lambda: x + 1, lambda: x - 1), "branches"),
    ],
)
def test_refusals(function, message):
    with pytest.raises(ModelError, match=message):
        exported(Function(function), ROWS)


def test_every_refusal_comes_at_once():
    def forward(x):
        x = F.dropout(x.lgamma().lgamma().reshape([0, -1]))
        return paddle.static.nn.cond(x.sum() > 0, x.digamma, x.exp)

    layer = Function(forward)
    with pytest.raises(ModelError) as raised:
        exported(layer, ROWS)
    assert re.findall(r"- '(\w+)'", str(raised.value)) == ["lgamma", "dropout", "if", "digamma"]


def test_positions_and_names():
    layers, spans = nn.LayerList([nn.Conv2D(4, 4, 1), nn.ReLU(), nn.Linear(8, 2)]), []

    def call(feeds):
        x = feeds["x"]
        for layer in layers:
            start, x = position(), layer(x)
            spans.append(range(start, position()))
        return {"y": x}

    traced = trace(call, {"x": ("float32", (None, *IMAGES))}, layers)
    graph = lower(traced.program, traced.inputs, traced.outputs, traced.parameters, str).graph
    assert spans[-1].stop == len(operators_of(traced.program))
    inside = [[node.op_type for node in graph if node.meta["position"] in x] for x in spans]
    assert inside == [["Conv"], ["Relu"], ["MatMul", "Add"]]
    assert set(graph.initializers) == {x.name for x in layers.parameters()}
    assert graph.outputs[0].shape[0] == graph.inputs[0].shape[0]


def test_captured_tensors():
    table, index = paddle.to_tensor(normal(4, 8)), paddle.to_tensor([1, 0])

    def forward(x):
        tensors = [table * x, x + table, 2 * table[1] - x, x @ table.T, x[:, index], table]
        return [*tensors, table.astype("int32"), x * table.sum(), x + layer.offset]

    layer = Function(forward)
    layer.register_buffer("offset", paddle.to_tensor(normal(4, 8, seed=1)))
    layer.offset.name = table.name
    check(layer, ROWS)


def test_shapes_can_be_compared():
    check(Function(lambda x: x + 1 if x.shape == (x * 2).shape else x), ROWS)


def test_a_state_is_refused():
    def forward(x):
        layer.total = layer.total + x.sum()
        return layer.total

    layer = Function(forward)
    layer.register_buffer("total", paddle.zeros([]))
    with pytest.raises(ModelError, match="keeps a state"):
        exported(layer, ROWS)


@pytest.mark.parametrize("full_graph", [True, False])
def test_a_layer_under_to_static(full_graph):
    layer = paddle.jit.to_static(nn.Sequential(nn.Linear(8, 3)), full_graph=full_graph)
    assert [node.op_type for node in exported(layer, ROWS).graph] == ["MatMul", "Add"]


def test_weight_norm():
    check(nn.utils.weight_norm(nn.Conv2D(4, 4, 3)), IMAGES)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.sum() > 0 else -x,
        lambda x: x * float(x.sum()),
        lambda x: x * x.numpy().sum(),
    ],
)
def test_reading_a_value_shows_the_line(function):
    with pytest.raises(
        ModelError, match=r"tensor's value.*test_lowering.py, line \d+:\n +lambda x"
    ):
        exported(Function(function), ROWS)
    assert paddle.in_dynamic_mode()


def test_a_trace_leaves_nothing_behind():
    def forward(x, norm):
        layer.last = norm(x)
        return layer.last

    def state():
        owners = (layer, layer.layers[0], paddle.Tensor, paddle.pir.Value)
        return [{name: id(x) for name, x in vars(owner).items()} for owner in owners]

    layer = Function(forward, nn.BatchNorm1D(4))
    before = state()
    exported(layer, ROWS)
    assert state() == before
    layer(paddle.to_tensor(normal(2, *ROWS))).sum().backward()
    assert layer.layers[0].weight.grad is not None


@pytest.mark.parametrize("seed", range(40))
def test_pooling_at_random(seed):
    random = np.random.default_rng(seed)
    kernel, stride = random.integers(2, 5, 2).tolist(), random.integers(1, 4, 2).tolist()
    padding = ["SAME", 0, 1, random.integers(0, 2, 4).tolist()][seed % 4]
    options = {"ceil_mode": bool(random.integers(2))}
    if is_mean := seed % 3 > 0:  # Otherwise Paddle's mean of padding alone is NaN.
        options["exclusive"] = not options["ceil_mode"] and seed % 3 == 1
    pool = (nn.AvgPool2D if is_mean else nn.MaxPool2D)(kernel, stride, padding, **options)
    layer = nn.Sequential(pool, nn.Hardtanh(-9, 9))  # The lowest float would hide any error.
    first, second = ((4, *random.integers(4, 12, 2).tolist()) for _ in range(2))
    check(layer, first)
    check(layer, (4, None, None), first, second)


@pytest.mark.parametrize("size", [[1, 1], [1, 5]])
def test_resizing_to_one_pixel(size):
    check(nn.Upsample(size, mode="bilinear"), IMAGES)
    check(nn.Upsample([1, *size], mode="trilinear", data_format="NCDHW"), VOLUMES)
    with pytest.raises(ModelError, match="bicubically to one pixel"):
        exported(nn.Upsample(size, mode="bicubic"), IMAGES)
