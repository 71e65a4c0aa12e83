"""Modules that reach their layers and features through functions, which `deepcopy` leaves out."""

import threading

import numpy as np
import pytest

import eightfold as ef
from tests.frontends.eager.networks import IMAGES, outputs, restless, state_of, train
from tests.frontends.eager.snapshot import snapshot
from tests.frontends.eager.ties import (
    WAYS,
)
from tests.support import normal, run, sqnr

pytestmark = pytest.mark.extras

X, UNSEEN = normal(64, 8), normal(16, 8, seed=1)


def built(nn, way):
    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.head = (nn.Linear(8, 8) for _ in range(3))
            self.kept = {}
            self.block = way(nn, self)

        def forward(self, x):
            return self.head(self.block(x))

    nn.seed(0)
    model = Net()
    model(nn.tensor(X[:1]))  # It now holds stale features.
    return model


@pytest.mark.parametrize("way", WAYS, ids=lambda way: way.__name__)
def test_the_file_is_right_and_a_qat_copy_trains_only_its_own_layers(nn, way):
    model = built(nn, way)
    (expected,), before = outputs(nn, model, {"x": UNSEEN}), snapshot(model)
    assert sqnr(expected, run(ef.quantize(model, X, effort="fast"), UNSEEN)) > 25
    qat = ef.prepare_qat(model, X, effort="fast")
    assert sqnr(expected, outputs(nn, qat, {"x": UNSEEN})[0]) > 25
    after = state_of(train(nn, qat, {"x": X}))
    assert all((after[name] != x).any() for name, x in state_of(model).items())
    result = ef.convert(qat)
    assert sqnr(outputs(nn, qat, {"x": UNSEEN})[0], run(result, UNSEEN)) > 35
    assert len([site for site in result.plan.sites if site.kind == "weight"]) == 3
    assert snapshot(model) == before


def test_a_copys_hook_still_fills_the_users_own_dict(nn):
    model, features = nn.Sequential(nn.Linear(8, 4), nn.Linear(4, 2)), {}
    nn.hook(model[0], lambda module, inputs, y: features.update(hidden=y))
    qat = ef.prepare_qat(model, X, effort="fast")
    assert not features
    qat(nn.tensor(UNSEEN))
    assert tuple(features["hidden"].shape) == (16, 4)


def test_a_layer_that_only_a_closure_holds_is_copied_too(nn):
    model, norm = nn.Sequential(nn.Conv2d(3, 4, 1), nn.Conv2d(4, 2, 1)), nn.BatchNorm2d(4)
    norm.eval()
    nn.hook(model[0], lambda module, inputs, y: norm(y))
    before = snapshot(norm)
    train(nn, ef.prepare_qat(model, IMAGES, effort="fast"), {"x": IMAGES})
    assert snapshot(norm) == before


def test_a_reference_that_cannot_be_copied_is_named(nn):
    def by_thread_local(nn, net):
        (local := threading.local()).layer = net.second
        return lambda x: local.layer(net.first(x))

    model = built(nn, by_thread_local)
    (expected,), before = outputs(nn, model, {"x": UNSEEN}), snapshot(model)
    assert sqnr(expected, run(ef.quantize(model, X, effort="fast"), UNSEEN)) > 25
    with pytest.raises(ef.ModelError, match="still uses the original's 'second'"):
        ef.prepare_qat(model, X)
    assert snapshot(model) == before


def test_a_copy_that_computes_something_else_is_named(nn):
    def by_identity(nn, net):
        gains = {id(net.first): 3.0}
        nn.hook(net.first, lambda module, inputs, y: y * gains.get(id(module), 1.0))
        return lambda x: net.second(net.first(x))

    with pytest.raises(ef.ModelError, match="copy differs from it, first in the layer 'second'"):
        ef.prepare_qat(built(nn, by_identity), X)


def test_an_export_that_differs_names_the_layer(nn):
    class Drifting(nn.Linear):
        calls = 0

        def forward(self, x):
            self.calls += 1
            return super().forward(x) * self.calls

    with pytest.raises(ef.ModelError, match="differs from .* first in the layer '1'"):
        ef.quantize(nn.Sequential(nn.Linear(8, 8), Drifting(8, 8), nn.Linear(8, 2)), X)


def test_an_adapter_that_merges_is_counted_once(nn):
    model = restless(nn)
    qat = ef.prepare_qat(model, IMAGES, effort="high")
    model.eval()
    qat.eval()
    expected = outputs(nn, model, {"image": IMAGES})[0]
    assert sqnr(expected, outputs(nn, qat, {"image": IMAGES})[0]) > 30
    assert sqnr(expected, run(ef.convert(qat), IMAGES)) > 30


def test_a_module_in_float64_keeps_its_type_and_its_gradients(nn):
    model = nn.Sequential(nn.Linear(8, 4))
    model.to(dtype=nn.tensor(np.zeros(1)).dtype)
    (expected := model(nn.tensor(X.astype(float)))).sum().backward()
    before = snapshot(model)
    assert sqnr(expected.detach().numpy(), run(ef.quantize(model, X), X)) > 30
    assert snapshot(model) == before
