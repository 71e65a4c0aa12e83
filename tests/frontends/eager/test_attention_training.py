"""Training simulates the integer attention that its file will have."""

import pickle

import numpy as np
import pytest

import eightfold as ef
from tests.support import normal, run, sqnr
from tests.support.packages import need
from tests.support.recipes import prefer_integer_attention

pytestmark = pytest.mark.extras
torch = need("torch")
nn, F = torch.nn, torch.nn.functional
DATA = normal(4, 200, 64)


class Block(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.kind, self.out = kind, nn.Linear(64, 64)
        self.q, self.k, self.v = (nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        q, k, v = (f(x).unflatten(2, (2, 32)).transpose(1, 2) for f in (self.q, self.k, self.v))
        if self.kind == "products":
            mixed = (q @ k.transpose(2, 3) * 2).softmax(-1) @ v
        else:
            mixed = F.scaled_dot_product_attention(
                q, k, v, is_causal=self.kind == "causal", scale=2
            )
        return self.out(mixed.transpose(1, 2).flatten(2))


@pytest.mark.parametrize("kind", ["products", "fused", "causal"])
def test_the_file_computes_what_was_trained(kind, monkeypatch):
    prefer_integer_attention(monkeypatch)
    torch.manual_seed(0)
    config, x = ef.QuantConfig(repair=False), torch.from_numpy(DATA)
    config.add_name_config(["q", "k", "v"], activation=None, weight=None)
    config.add_name_config("out", activation=None, weight=ef.AUTO)
    block = Block(kind)
    model = ef.prepare_qat(block, DATA, config=config)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model.train()(x).square().mean().backward()
    assert all(layer.weight.grad.abs().max() > 0 for layer in (model.q, model.k, model.v))
    optimizer.step()

    result = ef.convert(model)
    layers = [x for x in result.plan.layers if x.op_type == "MatMul" and x.status == "integer"]
    assert len(layers) == 2
    with torch.no_grad():
        trained = pickle.loads(pickle.dumps(model)).eval()(x).numpy()
        block.load_state_dict(model.state_dict(), strict=False)
        unrounded = block(x).numpy()
    shipped = run(result, DATA)
    assert np.isfinite(shipped).all()
    assert sqnr(trained, shipped) > sqnr(unrounded, shipped) + 15
