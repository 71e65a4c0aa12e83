"""The same small networks in PyTorch and in Paddle, and one way to run and train either."""

import os
import subprocess
import sys
from contextlib import suppress
from types import SimpleNamespace

import numpy as np

from eightfold.frontends.paddle import import_paddle
from tests.support import normal
from tests.support.packages import need

IMAGES = normal(32, 3, 8, 8)
IDS = np.random.default_rng(0).integers(0, 40, (32, 6))


def in_torch():
    import torch
    from torch import nn

    def step(model, loss, rate):
        model.zero_grad()
        loss.backward()
        torch.optim.SGD(model.parameters(), rate).step()

    return SimpleNamespace(
        **vars(nn)
        | {
            "F": nn.functional,
            "tensor": torch.tensor,
            "step": step,
            "learnable": lambda x: nn.Parameter(torch.tensor(x)),
        },
        name="torch",
        seed=torch.manual_seed,
        cat=torch.cat,
        hook=lambda module, hook: module.register_forward_hook(hook),
        by_table=lambda x, table: nn.functional.linear(x, table),
        Encoder=lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0, batch_first=True),
        load=lambda model, state: model.load_state_dict(state),
    )


def in_paddle():
    with suppress(ImportError):
        import_paddle()  # It must load before some other libraries do.
    paddle = need("paddle")
    nn = paddle.nn

    def step(model, loss, rate):
        model.clear_gradients()
        loss.backward()
        paddle.optimizer.SGD(rate, model.parameters()).step()

    renamed = {name.replace("2D", "2d"): x for name, x in vars(nn).items()}
    renamed |= {"Module": nn.Layer, "ModuleList": nn.LayerList, "SiLU": nn.Silu}
    renamed |= {"Conv2d": lambda *a, bias=True, **k: nn.Conv2D(*a, bias_attr=bias and None, **k)}
    return SimpleNamespace(
        **renamed | {"F": nn.functional, "tensor": paddle.to_tensor, "step": step},
        name="paddle",
        learnable=lambda x: paddle.create_parameter(
            x.shape, "float32", default_initializer=nn.initializer.Assign(x)
        ),
        seed=paddle.seed,
        hook=lambda module, hook: module.register_forward_post_hook(hook),
        cat=lambda parts, axis: paddle.concat(parts, axis),
        by_table=lambda x, table: paddle.matmul(x, table, transpose_y=True),
        Encoder=lambda: nn.TransformerEncoderLayer(16, 2, 32, 0.0),
        load=lambda model, state: model.set_state_dict(state),
    )


def unit(nn, before, after, size, *activation, groups=1):
    conv = nn.Conv2d(before, after, size, padding=size // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(after), *activation)


def residual(nn):
    """Its layers include stem.0, blocks.0.conv1, blocks.1.conv2 and head."""

    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv1, self.conv2 = (nn.Conv2d(8, 8, 3, padding=1) for _ in range(2))
            self.norm = nn.BatchNorm2d(8)
            self.relu = nn.ReLU(True) if nn.name == "torch" else nn.ReLU()

        def forward(self, x):
            y = self.norm(self.conv2(self.relu(self.conv1(x))))
            y += x
            return self.relu(y)

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem = unit(nn, 3, 8, 3, nn.ReLU(), nn.MaxPool2d(2))
            self.blocks, self.head = nn.ModuleList([Block(), Block()]), nn.Linear(8, 5)

        def forward(self, image):
            x = self.stem(image)
            for block in self.blocks:
                x = block(x)
            return self.head(x.mean([2, 3]))

    return Net(), {"image": IMAGES}


def mobile(nn):
    class Inverted(nn.Module):
        def __init__(self, activation, gate):
            super().__init__()
            self.expand = unit(nn, 8, 16, 1, activation())
            self.spatial = unit(nn, 16, 16, 3, activation(), groups=16)
            self.excite = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(16, 16, 1), gate())
            self.project = unit(nn, 16, 8, 1)

        def forward(self, x):
            y = self.spatial(self.expand(x))
            return x + self.project(y * self.excite(y))

    blocks = [(nn.Hardswish, nn.Hardsigmoid), (nn.SiLU, nn.Sigmoid)]
    body = [unit(nn, 3, 8, 3, nn.ReLU6()), *(Inverted(*each) for each in blocks)]
    return nn.Sequential(*body, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5)), {
        "input": IMAGES
    }


def transformer(nn):
    """Its head is tied to its embedding."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.encoder = nn.Embedding(40, 16), nn.Encoder()

        def forward(self, ids):
            return {"logits": nn.by_table(self.encoder(self.embed(ids)), self.embed.weight)}

    return Net(), {"ids": IDS}


def twins(nn):
    """Two inputs of unlike ranges through one shared layer, and two outputs."""

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.shared, self.merge = nn.Conv2d(3, 8, 3), nn.Conv2d(16, 4, 1)

        def forward(self, left, right):
            a, b = nn.F.relu(self.shared(left)), nn.F.relu(self.shared(right))
            if self.training:
                a = a + 0.0 * b  # It shifts the count of this module's steps.
            return self.merge(nn.cat([a + b, b], 1)), a

    return Net(), {"left": IMAGES, "right": 5 * normal(32, 3, 8, 8, seed=1)}


def made(nn, network):
    """With the statistics of its data, and in evaluation mode."""
    nn.seed(0)
    model, feeds = network(nn)
    for _ in range(20):
        call(nn, model, feeds)
    model.eval()
    return model, feeds


def call(nn, model, feeds):
    result = model(*map(nn.tensor, feeds.values()))
    result = tuple(result.values()) if isinstance(result, dict) else result
    return result if isinstance(result, tuple) else (result,)


def outputs(nn, model, feeds):
    return [y.detach().numpy() for y in call(nn, model, feeds)]


def train(nn, model, feeds, steps=3, rate=0.02):
    model.train()
    for _ in range(steps):
        nn.step(model, sum(((y - 1) ** 2).mean() for y in call(nn, model, feeds)), rate)
    model.eval()
    return model


def state_of(model):
    return {name: np.array(x.detach().numpy()) for name, x in model.state_dict().items()}


def steps_apart(trained, shipped):
    """The largest root mean square difference of any output, in 255ths of its range."""
    pairs = zip(trained, shipped, strict=True)
    return max(np.sqrt(np.mean((a - b) ** 2)) * 255 / np.ptp(np.append(a, 0)) for a, b in pairs)


def restless(nn):
    """It changes itself as it runs and in `eval()`. It is in mid-training, with mixed modes."""

    class Merging(nn.Linear):
        """As loralib's layers, it adds its adapter to its weights for evaluation."""

        def __init__(self):
            super().__init__(8, 8)
            self.adapter, self.is_merged = nn.tensor(normal(8, 8, scale=0.2)), False

        def merge(self, wanted):
            if wanted != self.is_merged:
                self.weight.detach().add_(self.adapter if wanted else -self.adapter)
                self.is_merged = wanted

        def forward(self, x):
            return super().forward(x) + (0 if self.is_merged else nn.F.linear(x, self.adapter))

    class Net(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)
            self.adapted, self.head = Merging(), nn.Linear(8, 5)
            self.block = lambda x: nn.F.relu(self.norm(self.conv(x)))
            self.kept, self.log, self.calls = {}, [], 0
            self.register_buffer("passes", nn.tensor(np.zeros(1, np.float32)))
            nn.hook(self.conv, lambda module, inputs, y: self.kept.update(skip=y))

        def train(self, *mode):
            self.adapted.merge(mode == (False,))
            return super().train(*mode)

        def eval(self):
            self.adapted.merge(True)
            return super().eval()

        def forward(self, image):
            self.calls += 1
            self.log.append("called")
            if nn.name == "torch":  # Paddle's export refuses a write to a buffer.
                self.passes.add_(1)
            features = self.block(image) + self.kept["skip"]
            return self.head(self.adapted(features.mean([2, 3])))

    nn.seed(0)
    model = Net()
    model.conv.bias.requires_grad = False
    model(nn.tensor(IMAGES)).sum().backward()
    model.head.eval()
    return model


def uneven(nn, model):
    """Channels of very different sizes, as trained networks have, so that the start has gains."""
    for seed, (name, value) in enumerate(model.state_dict().items()):
        if name.endswith("weight") and len(value.shape) == 1:
            scaled = value.numpy() * np.exp(normal(*value.shape, seed=seed, scale=1.2))
            nn.load(model, {**model.state_dict(), name: nn.tensor(scaled)})
    return model


def run_on_two_ranks(module, folder):
    """Run a module of these tests in two processes, which get their rank and the folder."""
    command = [sys.executable, "-m", f"tests.frontends.eager.{module}"]
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    ranks = [subprocess.Popen([*command, str(n), folder], env=loopback) for n in range(2)]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
