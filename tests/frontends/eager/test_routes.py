"""A PyTorch QAT model runs its quantizers by whatever route the user's code takes."""

import copy
import io

import pytest

import eightfold as ef
from tests.support import sqnr
from tests.support.packages import need

pytestmark = pytest.mark.extras
torch = need("torch")
nn, F = torch.nn, torch.nn.functional
checkpoints = need("torch.utils.checkpoint")
checkpoint, checkpoint_sequential = checkpoints.checkpoint, checkpoints.checkpoint_sequential
X = 50 * torch.randn(16, 8, 6, 6, generator=torch.Generator().manual_seed(0))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b, self.c = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(3))
        self.norm, self.act, self.head = nn.BatchNorm2d(8), nn.ReLU(), nn.Linear(288, 4)

    def features(self, x, noise=None, otherwise=False):
        x = self.act(self.norm(self.a(x / 50)))
        y = self.b(x)
        if noise is not None:
            y = self.act(y.abs() + noise) * y.sign()
        if otherwise:  # noqa: SIM108
            x = y + x
        else:
            x = x + y
        return F.relu(self.c(x))

    def forward(self, x, **options):
        if isinstance(x, dict):
            return {"logits": self.forward(x["images"])}
        return self.head(self.features(x, **options).flatten(1))

    def by_method(self, x):
        return self.head(self.features(x).flatten(1))

    def two_views(self, x):
        return [self.head(self.features(view).flatten(1)) for view in (x.flip(3), x)][1]

    def in_float(self, x):
        return F.linear(self.features(x).flatten(1), self.head.weight, self.head.bias)


@pytest.fixture(scope="module")
def prepared():
    torch.manual_seed(0)
    return ef.prepare_qat(Net().eval(), X).eval()


@pytest.fixture
def qat(prepared):
    return copy.deepcopy(prepared)


ROUTES = {
    "forward calls itself": lambda qat: qat({"images": X})["logits"],
    "another method": lambda qat: qat.by_method(X),
    "two views": lambda qat: qat.two_views(X),
    "an optional step": lambda qat: qat(X, noise=torch.zeros(1)),
    "compiled, with that step": lambda qat: torch.compile(qat, backend="eager", fullgraph=True)(
        X, noise=torch.zeros(1)
    ),
}


@pytest.mark.parametrize("route", ROUTES)
def test_every_route_rounds_as_forward_does(qat, route):
    torch.testing.assert_close(ROUTES[route](qat), qat(X), rtol=0, atol=1e-5)


def test_a_layer_that_is_called_directly_rounds_its_input(qat):
    features = qat.features(X).flatten(1)
    off_the_grid = features * (1 + 1e-3 * torch.rand_like(features))
    assert torch.equal(qat.head(off_the_grid), qat(X))


def test_an_operation_that_cannot_be_matched_is_an_error_at_that_step(qat):
    with pytest.raises(ef.ModelError, match=r"add at test_routes.py, line \d+.*in its place"):
        qat(X, otherwise=True)
    assert qat(X).isfinite().all()


def test_convert_refuses_a_layer_that_was_trained_past_its_quantizer(qat):
    qat.in_float(X).sum().backward()
    with pytest.raises(ef.ModelError, match="changed '?head.weight'? without running"):
        ef.convert(qat)


class OwnKernel(nn.BatchNorm2d):
    """Like SyncBatchNorm on GPUs, it calls no function that a quantizer could surround."""

    def forward(self, x):
        scale = self.weight * (self.running_var + self.eps).rsqrt()
        shift = torch.addcmul(self.bias, self.running_mean, scale, value=-1)
        return torch.addcmul(shift[:, None, None], x, scale[:, None, None])


def swapped(qat, name, new):
    new.load_state_dict(getattr(qat, name).state_dict())
    setattr(qat, name, new)
    return qat


def checkpointed(qat):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

    qat.b = checkpoint_wrapper(qat.b)
    return qat


SWAPS = {
    "sync": nn.SyncBatchNorm.convert_sync_batchnorm,
    "own kernel": lambda qat: swapped(qat, "norm", OwnKernel(8)),
    "activation": lambda qat: swapped(qat, "act", nn.ReLU(inplace=True)),
    "layer": lambda qat: swapped(qat, "b", nn.Conv2d(8, 8, 3, padding=1)),
    "wrapper": checkpointed,
    "container": lambda qat: qat.add_module("b", nn.Sequential(nn.Identity(), qat.b)) or qat,
}


@pytest.mark.parametrize("swap", SWAPS)
def test_a_swapped_module_keeps_its_quantizers(prepared, qat, swap):
    qat = SWAPS[swap](qat).eval()
    assert sqnr(prepared(X).detach(), qat(X).detach()) > 55
    qat.train()(3 * X)
    assert (qat.eightfold_ranges[:2] != prepared.eightfold_ranges[:2]).any(0).all()


@pytest.mark.parametrize("swap", ["sync", "wrapper"])
def test_a_model_with_a_swapped_module_converts(qat, swap):
    qat = SWAPS[swap](qat).eval()
    assert sqnr(qat(X).detach(), ef.convert(qat).predict(X.numpy())[0]) > 45


def test_a_model_whose_normalization_was_fused_still_runs_but_does_not_convert(prepared, qat):
    qat.a = nn.utils.fuse_conv_bn_eval(qat.a, qat.norm)
    del qat.norm
    qat.norm = lambda x: x
    assert sqnr(prepared(X).detach(), qat(X).detach()) > 35
    with pytest.raises(ef.ModelError, match="has changed since `prepare_qat`"):
        ef.convert(qat)


def test_a_pickle_that_outlives_an_edit_of_its_code_still_rounds(qat):
    places = qat._eightfold_simulator.taps.places
    places.checksums = dict.fromkeys(places.checksums, 0)
    places.children = {}
    torch.save(qat, file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert sqnr(loaded(X).detach(), ef.convert(loaded).predict(X.numpy())[0]) > 45


@pytest.mark.parametrize("cast", [nn.Module.half, lambda x: nn.Sequential(x).to(torch.bfloat16)])
def test_ranges_and_steps_stay_float32(cast):
    config = ef.QuantConfig(weight=ef.quanters.LearnedStep())
    qat = ef.prepare_qat(nn.Linear(6, 4), X[:, 0, 0], config=config)
    before = {name: x.clone() for name, x in qat.state_dict().items() if "eightfold" in name}
    cast(qat)
    assert qat.weight.dtype != torch.float32
    torch.testing.assert_close(
        {name: qat.state_dict()[name] for name in before}, before, rtol=0, atol=0
    )


def add(x, y):
    return x + y


class Part(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return F.relu(self.first(x))

    def decode(self, x):
        return F.relu(self.second(x * 8))


class Deep(nn.Module):
    """Each option takes another route to the same result, as `blocks[0]` adds nothing."""

    def __init__(self):
        super().__init__()
        self.part, self.act, self.head = Part(), nn.ReLU(), nn.Linear(16, 4)
        self.blocks = nn.ModuleList(nn.Linear(16, 16) for _ in range(3))
        self.stack = nn.Sequential(nn.Linear(16, 16), nn.ReLU(), nn.Linear(16, 16), nn.ReLU())
        with torch.no_grad():
            for block, factor in zip(self.blocks, (0, 10, 10), strict=True):
                block.weight *= factor
                block.bias *= factor

    def forward(self, x, option=None):
        x = self.part.decode(self.part(x))
        if option == "helper":
            x = add(x, torch.zeros(1))
        for block in self.blocks[option == "dropped" :]:
            x = add(x, block(x))
        if option == "sequence":
            x = checkpoint_sequential(self.stack, 2, x, use_reentrant=False)
        else:
            x = self.stack(x)
        if option == "other line":
            return self.head(self.act(self.blocks[1](x)))
        return self.head(self.act(self.blocks[1](x)))


@pytest.fixture(scope="module")
def deep():
    torch.manual_seed(0)
    rows = torch.randn(32, 16)
    return ef.prepare_qat(Deep(), rows, effort="fast").eval(), rows


@pytest.mark.parametrize("option", [None, "helper", "dropped", "sequence", "other line"])
def test_helpers_loops_and_the_methods_of_parts_keep_their_own_ranges(deep, option):
    qat, rows = deep
    found = qat(rows, option)
    found.sum().backward()
    expected = ef.convert(qat).predict(rows.numpy())[0] if option is None else qat(rows).detach()
    assert sqnr(expected, found.detach()) > (40 if option == "dropped" else 60)


def test_a_parts_method_rounds_when_called_from_outside_or_recomputed(deep):
    qat, rows = deep
    assert len(qat.part.decode(rows).unique()) <= 256
    for function in (qat.part.decode, lambda x: qat.part.decode(x).relu()):
        checkpoint(function, rows.clone().requires_grad_(), use_reentrant=False).sum().backward()


def test_another_operation_at_the_end_of_a_block_is_an_error_too():
    class Residual(nn.Linear):
        def forward(self, x):
            if self.training:
                return x + F.dropout(F.linear(x, self.weight, self.bias))
            return x + F.linear(x, self.weight, self.bias)

    rows = torch.randn(32, 16)
    model = nn.Sequential(nn.Linear(16, 16), Residual(16, 16), nn.Linear(16, 4))
    with pytest.raises(ef.ModelError, match="add at test_routes.py.*in '1'"):
        ef.prepare_qat(model, rows, effort="fast").train()(rows)
