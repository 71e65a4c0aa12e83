"""Modules as people write them: nested inputs, states, computed weights, branches and detectors."""

from collections import namedtuple

import numpy as np
import pytest

import eightfold as ef
from eightfold.data import Dataset, Source
from eightfold.frontends.eager.signature import Parameters, Signature
from tests.frontends.eager.networks import IMAGES, in_torch, outputs, state_of, steps_apart, train
from tests.support import float_kernels, normal, run_all, sqnr
from tests.support.packages import need

pytestmark = pytest.mark.extras

A, B, C, CLASSES = normal(4, 3), normal(4, 5), normal(4, 2), np.arange(4)
Pair = namedtuple("Pair", "key value")


@pytest.fixture
def torch():
    torch = need("torch")
    torch.manual_seed(0)
    return torch


def module(nn, forward, **members):
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, member in members.items():
        if isinstance(member, np.ndarray):
            model.register_buffer(name, nn.tensor(member))
        else:
            setattr(model, name, member)
    model.eval()
    return model


def ends(values):
    dims = (x.type.tensor_type.shape.dim for x in values)
    return {x.name: [n.dim_value or None for n in d] for x, d in zip(values, dims, strict=True)}


def shapes_in(item):
    if isinstance(item, dict):
        return {key: shapes_in(x) for key, x in item.items()}
    if isinstance(item, list | tuple):
        return type(item), [shapes_in(x) for x in item]
    return getattr(item, "shape", [item])[-1]


def listed(parts: list, mask=None):
    pass


@pytest.mark.parametrize(
    ("forward", "data", "arguments", "names"),
    [
        (lambda x, past: 0, [(A, [B, C])], (A, [B, C]), "x past_0 past_1"),
        (lambda x, past=None: 0, [(A, (B, C), CLASSES)], (A, (B, C)), "x past_0 past_1"),
        (lambda x, past: 0, {"x": A, "past": [B, C]}, (A, [B, C]), "x past_0 past_1"),
        (lambda x: 0, [(A, {"boxes": B})], (A,), "x"),
        (lambda parts: 0, [[A, B, C]], ([A, B, C],), "parts_0 parts_1 parts_2"),
        (listed, [([A, B], C)], ([A, B], C), "parts_0 parts_1 mask"),
        (listed, [([A, B], CLASSES)], ([A, B],), "parts_0 parts_1"),
        (lambda maps, x: 0, [({"p": A, "q": B}, C)], ({"p": A, "q": B}, C), "maps.p maps.q x"),
        (
            lambda x, past: 0,
            ef.Feeds([{"x": A, "past": [Pair(B, C), None]}]),
            (A, [Pair(B, C), None]),
            "x past_0_0 past_0_1",
        ),
        (
            lambda batch: 0,
            [({"x": A, "more": {"y": [B]}}, CLASSES)],
            ({"x": A, "more": {"y": [B]}},),
            "x more.y_0",
        ),
    ],
)
def test_nested_arguments_reach_forward_as_they_were_given(forward, data, arguments, names):
    parameters, calls = Parameters(forward), []
    source = Source.of(parameters.adapted(data))
    signature = Signature.of(parameters, source)
    batch = next(iter(Dataset(source, signature.inputs)))
    assert batch.size == 4 and list(batch.feeds) == names.split()
    signature.call(lambda *args: calls.append(args), batch.feeds, lambda x: False)
    assert shapes_in(calls[0]) == shapes_in(arguments)


def test_a_decoder_is_traced_though_every_call_has_one_token_or_an_empty_cache(torch):
    def forward(self, x, past, mask):
        keys = torch.cat([past["keys"][0], self.key(x)], 1)
        return {"y": (x @ keys.transpose(1, 2) / 8 + mask[:, None]).softmax(-1) @ keys}

    def call(new, old):
        past = {"keys": [torch.randn(1, old, 16)]}
        return {"x": torch.randn(1, new, 16), "past": past, "mask": torch.zeros(1, new + old)}

    model = module(in_torch(), forward, key=torch.nn.Linear(16, 16))
    result = ef.quantize(model, [call(7, 0), call(1, 7), call(1, 8)], effort="fast")
    for unseen in (call(3, 0), call(1, 20)):
        assert sqnr(model(**unseen)["y"].detach(), result.predict(unseen)[0]) > 25
    with pytest.raises(ef.DataError, match="'past'.*tensors of length 0"):
        ef.quantize(model, [call(7, 0) | {"past": None}, call(1, 7)])


def test_a_module_for_a_batch_of_one_gets_a_file_with_that_batch(nn):
    model = module(nn, lambda self, x: self.head(x.reshape([1, -1])), head=nn.Linear(192, 8))
    result = ef.quantize(model, IMAGES, effort="fast")
    assert ends(result.model.graph.input) == {"x": [1, 3, 8, 8]}
    assert result.verify(IMAGES).sqnr > 30


@pytest.mark.parametrize("pooled", [lambda x: x / len(x), lambda x: x.reshape(1, -1, 8).amax(1)])
def test_batches_of_one_show_that_a_module_which_runs_on_two_is_meant_for_one(torch, pooled):
    model = module(in_torch(), lambda self, x: self.head(pooled(x)), head=torch.nn.Linear(8, 8))
    result = ef.quantize(model, list(IMAGES[:, None]), effort="fast")
    assert ends(result.model.graph.input) == {"x": [1, 3, 8, 8]} and result.check.sqnr > 30


def test_computed_weights_train_and_ship_in_integers(torch):
    nn, tools = torch.nn, torch.nn.utils.parametrizations

    class Standardized(nn.Conv2d):
        def forward(self, x):
            rows = self.weight.reshape(1, self.out_channels, -1)
            rows = nn.functional.batch_norm(rows, None, None, training=True, momentum=0.0)
            return nn.functional.conv2d(x, rows.reshape_as(self.weight) / 16, self.bias)

    model = nn.Sequential(
        tools.weight_norm(nn.Conv2d(3, 32, 3)),
        Standardized(32, 32, 3),
        tools.spectral_norm(nn.Conv2d(32, 32, 3)),
        nn.Flatten(),
        nn.utils.spectral_norm(nn.Linear(128, 96)),
    ).eval()
    qat = train(
        in_torch(), ef.prepare_qat(model, IMAGES, effort="fast"), {"input": IMAGES}, steps=1
    )
    result = ef.convert(qat)
    assert [x.layer for x in result.plan.sites if x.kind == "weight"] == ["0", "1", "2", "4"]
    assert float_kernels(result) == 0
    feeds = {"input": IMAGES}
    assert steps_apart(outputs(in_torch(), qat.eval(), feeds), run_all(result, feeds)) < 1


def test_recurrent_layers_take_any_length_and_their_states_any_batch(torch):
    def forward(self, x, state):
        y, (h, c) = self.lstm(x, state)
        return {"y": self.gru(y.transpose(0, 1))[0].transpose(0, 1), "h": h, "c": c}

    def call(batch, length):
        return torch.randn(batch, length, 8), tuple(torch.randn(2, 4, batch, 16))

    lstm = torch.nn.LSTM(8, 16, 2, batch_first=True, bidirectional=True)
    model = module(in_torch(), forward, lstm=lstm, gru=torch.nn.GRU(32, 16))
    result = ef.quantize(model, [call(4, length) for length in (5, 8, 12)], effort="fast")
    batch, length, _ = result.model.graph.input[0].type.tensor_type.shape.dim
    assert (batch.dim_param, length.dim_param) == ("batch", "x_1")
    for unseen in (call(3, 20), call(1, 1)):
        for own, ours in zip(model(*unseen).values(), result.predict(unseen), strict=True):
            assert own.shape == ours.shape and sqnr(own.detach(), ours) > 25


def test_cond_becomes_an_if_around_named_integer_layers(torch):
    def forward(self, x):
        return self.head(torch.cond(x.sum() > 0, lambda x: self.a(x).relu(), self.b, (x,)))

    layers = {name: torch.nn.Linear(32, 32) for name in ("a", "b", "head")}
    model, x = module(in_torch(), forward, **layers), torch.randn(16, 32)
    result = ef.quantize(model, [x + 1, x - 1], effort="fast")
    assert {x.layer for x in result.plan.sites if x.kind == "weight"} == {"a", "b", "head"}
    assert [node.op_type for node in result.model.graph.node].count("If") == 1
    for unseen, branch in ((x[:3] + 0.9, lambda x: model.a(x).relu()), (x[:3] - 0.9, model.b)):
        assert sqnr(model.head(branch(unseen)).detach(), result.predict(unseen)[0]) > 25


def streaming(nn):
    def forward(self, x):
        window = nn.cat([self.frames, x], 2)
        self.frames[:] = window[:, :, -4:]
        self.level = 0.5 * self.level + x.mean(2, keepdim=True)
        self.calls += 1
        return self.conv(window) + self.level

    buffers = {"frames": (2, 8, 4), "level": (1, 8, 1), "calls": ()}
    zeros = {name: np.zeros(shape, "f") for name, shape in buffers.items()}
    return module(nn, forward, conv=nn.Conv1d(8, 8, 5), **zeros)


def test_buffers_that_forward_writes_become_inputs_and_outputs(torch):
    model, stream = streaming(in_torch()), list(normal(64, 2, 8, 3))
    before, result = state_of(model), ef.quantize(model, stream)
    np.testing.assert_equal(state_of(model), before)
    states = {f"{name}_state": before[name] for name in ("frames", "level", "calls")}
    states["level_state"] = states["level_state"].repeat(2, axis=0)
    shapes = {name: list(x.shape) for name, x in ({"x": stream[0]} | states).items()}
    assert ends(result.model.graph.input) == shapes
    report = result.verify(stream)
    assert report.state_outputs == tuple(f"{name}_out" for name in states) and report.sqnr > 30
    np.testing.assert_allclose(
        result.predict(stream[0])[0], run_all(result, {"x": stream[0]} | states)[0], atol=1e-5
    )
    for x in normal(5, 2, 8, 3, seed=1):
        y, *new = run_all(result, {"x": x} | states)
        states = dict(zip(states, new, strict=True))
        assert sqnr(model(torch.tensor(x)).detach(), y) > 25


def test_a_stateful_module_trains_and_its_cache_may_grow(torch):
    def forward(self, x):
        self.cache = torch.cat([self.cache.detach(), self.key(x)], 1)
        return self.head(x + self.cache.mean(1, keepdim=True))

    layers = {name: torch.nn.Linear(16, 16) for name in ("key", "head")}
    model = module(in_torch(), forward, cache=np.zeros((1, 0, 16), "f"), **layers)
    stream = list(normal(8, 1, 1, 16))
    result = ef.convert(ef.prepare_qat(model, stream, effort="fast"), stream)
    assert ends(result.model.graph.input) == {"x": [1, 1, 16], "cache_state": [1, None, 16]}
    assert result.check.sqnr > 25


def test_a_counter_that_nothing_reads_is_no_state(torch):
    def forward(self, x):
        self.calls += 1
        return self.head(x)

    model = module(in_torch(), forward, head=torch.nn.Linear(8, 8), calls=np.zeros((), "f"))
    assert ends(ef.quantize(model, IMAGES, effort="fast").model.graph.input) == {
        "x": [None, 3, 8, 8]
    }


def test_a_detector_takes_a_list_of_images_and_returns_a_list_of_dicts(torch):
    def forward(self, images, targets=None):
        found = []
        for rows in self.conv(torch.stack(images)).flatten(2).transpose(1, 2):
            scores = rows[:, 4].sigmoid()
            boxes, scores = rows[scores > 0.55, :4], scores[scores > 0.55]
            scores, best = scores.topk(min(10, scores.size(0)))
            found.append({"boxes": boxes[best], "scores": scores})
        return found

    model, images = module(in_torch(), forward, conv=torch.nn.Conv2d(3, 5, 3)), torch.tensor(IMAGES)
    batches = [(list(part), [{"boxes": torch.zeros(2, 4)}] * len(part)) for part in images.split(5)]
    result = ef.quantize(model, batches, effort="fast")
    assert ends(result.model.graph.input) == {"images": [1, 3, 8, 8]}
    assert ends(result.model.graph.output) == {"boxes": [None, 4], "scores": [None]}
    report = result.verify(batches)
    assert report.samples == 32 and report.sqnr > 25
    own = model([images[0]])[0]["scores"].detach()
    assert sqnr(own[:3], result.predict([images[0]])[1][:3]) > 25


def test_images_of_any_size_are_resized_and_padded_as_python_rounds(torch):
    from eightfold.frontends.torch.vision import padded_batch, resized

    def forward(self, images):
        image, _ = resized(images[0], 16, 40)
        return [{"image": image, "map": self.conv(padded_batch(None, [image], 8))}]

    model = module(in_torch(), forward, conv=torch.nn.Conv2d(3, 4, 1))
    data = [[torch.rand(3, 20, 30), torch.rand(3, 33, 24)]]
    result = ef.quantize(model, data, effort="fast")
    # In float64, 16 / 49 * 49 is just under 16. The last image is limited by its longer side.
    for size, scaled in {(49, 70): (15, 22), (32, 16): (32, 16), (10, 80): (5, 40)}.items():
        image, features = result.predict([torch.rand(3, *size)])
        assert image.shape[1:] == scaled
        assert features.shape[2:] == tuple(-(-side // 8) * 8 for side in scaled)


def test_an_image_and_its_mask_are_no_list_of_images(torch):
    pairs = torch.utils.data.TensorDataset(torch.tensor(IMAGES), torch.tensor(IMAGES[:, :1]))
    parameters = Parameters(lambda images: 0)
    signature = Signature.of(parameters, parameters.adapted(pairs))
    assert signature.is_plain and signature.inputs[0].shape == (None, 3, 8, 8)


def test_a_state_in_a_plain_attribute_is_named(nn):
    def forward(self, x):
        self.gains.append(2.0)
        return self.head(x) * sum(self.gains)

    with pytest.raises(ef.ModelError, match="carries a state from call to call, in 'gains'\\."):
        ef.quantize(module(nn, forward, head=nn.Linear(8, 4), gains=[]), IMAGES)


@pytest.mark.parametrize(
    ("step", "cause", "not_the_cause"),
    [
        (lambda x: x if x.sum() > 0 else -x, "reads a tensor's values at .*x.sum", "size"),
        (lambda x: x / len(x), r"fixes the dynamic size 'x.shape\[0\]' at .*len\(x\)", "values"),
    ],
)
def test_an_error_names_its_one_cause(torch, step, cause, not_the_cause):
    model = module(in_torch(), lambda self, x: self.head(step(x)), head=torch.nn.Linear(8, 4))
    with pytest.raises(ef.ModelError, match=cause) as error:
        ef.quantize(model, IMAGES)
    assert not_the_cause not in str(error.value).rpartition("`. ")[2]
