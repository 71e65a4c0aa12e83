"""PyTorch's ways to fake-quantize all give the values and the gradients of the plain formula."""

from importlib import import_module

import pytest

import eightfold as ef
from tests.frontends.eager.networks import IMAGES, in_torch, made, residual
from tests.support.packages import need

pytestmark = pytest.mark.extras


@pytest.fixture
def torch():
    return need("torch")


@pytest.mark.parametrize("shape", [(40,), (32, 8), (4, 16, 64), (4, 16, 8, 8), (32, 4, 3, 3)])
@pytest.mark.parametrize("clipped", [0, 2, 200])
@pytest.mark.parametrize("with_relu", [False, True])
def test_only_clipped_values_lose_their_gradient(torch, shape, clipped, with_relu):
    framework = import_module("eightfold.frontends.torch.framework").Torch()
    torch.manual_seed(0)
    x, given, scale = torch.rand(shape) * 2 - 1, torch.randn(shape), torch.tensor(0.125)
    x.view(-1)[torch.randperm(x.numel())[:clipped]] *= 1000
    before, steps = given.clone(), x / scale
    if with_relu:
        found = framework.fake_quantize_relu(x.requires_grad_(), scale, 15)
    else:
        found = framework.fake_quantize(x.requires_grad_(), scale, -16, 15)
    found.backward(given)
    assert torch.equal(found, steps.round().clamp(0 if with_relu else -16, 15) * scale)
    assert torch.equal(x.grad, given * (steps > (0 if with_relu else -16.5)) * (steps < 15.5))
    assert torch.equal(given, before)


def test_fusing_a_relu_with_its_quantizer_changes_nothing(torch, monkeypatch):
    framework = import_module("eightfold.frontends.torch.framework").Torch
    model, found = made(in_torch(), residual)[0], []
    for fuses in (True, False):
        monkeypatch.setattr(framework, "fuses_relu", lambda self, x, fuses=fuses: fuses)
        qat = ef.prepare_qat(model, IMAGES).train()
        output = qat(torch.tensor(3 * IMAGES))
        output.square().sum().backward()
        found.append([output, qat.eightfold_ranges, *(x.grad for x in qat.parameters())])
    assert all(torch.equal(*pair) for pair in zip(*found, strict=True))
