"""One small network in Keras, PyTorch and Paddle, and one way to run, train and restore each."""

import importlib

import numpy as np
import pytest

from eightfold.frontends import frontend_for
from tests.frontends.eager import networks as eager
from tests.support import normal

_STEEP = np.linspace(0.1, 1.5, 16, dtype="f")
_SPREAD = np.geomspace(0.03, 3, 16, dtype="f")  # Channels this uneven get smoothed.


class InKeras:
    name, x = "keras", normal(32, 8, 8, 3)

    def __init__(self):
        import keras

        self._keras = keras

    def network(self, activation):
        """Three convolutions, with the activation after the first two."""
        layers, ops = self._keras.layers, self._keras.ops
        slope = self._keras.initializers.Constant(0.25)

        def steep(shape, dtype=None):
            return _STEEP.reshape(shape)

        class Scaled(layers.Layer):
            def build(self, shape):
                self.scale = self.add_weight(shape=(1,), initializer="ones")
                self.shift = self.add_weight(shape=(1,), initializer="zeros")

            def call(self, x):
                return self.scale * x + self.shift

        function = {
            "PReLU": lambda x: layers.PReLU(slope, shared_axes=[1, 2])(x),
            "steep PReLU": lambda x: layers.PReLU(steep, shared_axes=[1, 2])(x),
            "hard-swish and a learned scale": lambda x: Scaled()(ops.hard_silu(x)),
            "hard-swish": lambda x: x * ops.relu6(x + 3) / 6,
            "SiLU": lambda x: layers.Activation("silu")(x),
            "abs of ReLU": lambda x: ops.abs(layers.ReLU()(x)),
        }[activation]
        convolutions = [layers.Conv2D(n, 3, padding="same") for n in (16, 16, 8)]
        y = inputs = self._keras.Input(self.x.shape[1:])
        for each in convolutions[:2]:
            y = function(each(y))
        model = self._keras.Model(inputs, convolutions[2](y))
        for layer, (kernel, bias) in zip(convolutions, _weights(), strict=True):
            layer.set_weights([kernel.transpose(2, 3, 1, 0), bias])
        return model

    def outputs(self, model):
        return np.asarray(model.predict_on_batch(self.x))

    def train(self, model):
        model.compile(self._keras.optimizers.SGD(0.01), "mse")
        for _ in range(3):
            model.train_on_batch(self.x, np.ones((32, 8, 8, 8), "f"))
        return model

    def gradient_of_input(self, model, x):
        return self._gradient(lambda x: model(x, training=True), x)

    def gradient_at_zero(self, function, x):
        ops = self._keras.ops
        return self._gradient(lambda at: function(at, ops.array(x), ops), np.zeros(1, "f"))

    def _gradient(self, function, x):
        keras, x = self._keras, self._keras.ops.array(x)
        name = keras.backend.backend()
        backend = importlib.import_module(name)

        def total(x):
            with keras.StatelessScope():
                return keras.ops.sum(function(x))

        if name == "jax":
            return np.asarray(backend.jit(backend.grad(total))(x))
        if name == "torch":
            return backend.autograd.grad(total(x.requires_grad_()), x)[0].numpy()
        with backend.GradientTape() as tape:
            tape.watch(x)
            y = total(x)
        return tape.gradient(y, x).numpy()

    def save(self, model, stem):
        model.save_weights(f"{stem}.weights.h5")

    def load(self, model, stem):
        model.load_weights(f"{stem}.weights.h5")


class InModules:
    x = normal(32, 3, 8, 8)

    def __init__(self, nn):
        self._nn, self.name = nn, nn.name

    def network(self, activation):
        nn = self._nn

        class Function(nn.Module):
            def forward(self, x):
                return (
                    x * nn.F.relu6(x + 3) / 6 if activation == "hard-swish" else nn.F.relu(x).abs()
                )

        class Scaled(nn.Module):
            def __init__(self):
                super().__init__()
                self.scale, self.shift = (nn.learnable(np.float32([x])) for x in (1, 0))

            def forward(self, x):
                return self.scale * nn.F.hardswish(x) + self.shift

        def steep():
            layer = nn.PReLU(16)
            nn.load(layer, dict.fromkeys(layer.state_dict(), nn.tensor(_STEEP)))
            return layer

        make = {
            "PReLU": lambda: nn.PReLU(16),
            "steep PReLU": steep,
            "SiLU": nn.SiLU,
            "hard-swish and a learned scale": Scaled,
        }.get(activation, Function)
        layers = []
        for kernel, bias in _weights():
            layers += [nn.Conv2d(kernel.shape[1], len(kernel), 3, padding=1), make()]
            nn.load(layers[-2], {"weight": nn.tensor(kernel), "bias": nn.tensor(bias)})
        model = nn.Sequential(*layers[:-1])
        model.eval()
        return model

    def outputs(self, model):
        return eager.outputs(self._nn, model, {"x": self.x})[0]

    def train(self, model):
        return eager.train(self._nn, model, {"x": self.x}, rate=0.01)

    def gradient_of_input(self, model, x):
        model.train()
        return self._gradient(model, x)

    def gradient_at_zero(self, function, x):
        xp = frontend_for(self._nn.Module).framework.xp
        return self._gradient(lambda at: function(at, self._nn.tensor(x), xp), np.zeros(1, "f"))

    def _gradient(self, function, x):
        x = self._nn.learnable(x)
        function(x).sum().backward()
        return np.array(x.grad)

    def save(self, model, stem):
        np.savez_compressed(f"{stem}.npz", **eager.state_of(model))

    def load(self, model, stem):
        self._nn.load(
            model, {name: self._nn.tensor(x) for name, x in np.load(f"{stem}.npz").items()}
        )


def float_layers(result):
    """Apart from the Transposes at the two ends of a Keras model."""
    return [name for name in result.plan.float_layers if not name.endswith("Transpose")]


def _weights():
    """Each convolution's kernel, as (outputs, inputs, height, width), and its bias."""
    first = normal(16, 3, 3, 3, seed=1, scale=0.3) * _SPREAD[:, None, None, None]
    second = normal(16, 16, 3, 3, seed=2, scale=0.05) / _SPREAD[:, None, None]
    kernels = first, second, normal(8, 16, 3, 3, seed=3, scale=0.1)
    return [(kernel, normal(len(kernel), seed=4, scale=0.01)) for kernel in kernels]


FRAMEWORKS = [
    pytest.param(InKeras, id="keras", marks=[pytest.mark.keras, pytest.mark.slow]),
    pytest.param(lambda: InModules(eager.in_torch()), id="torch", marks=pytest.mark.extras),
    pytest.param(lambda: InModules(eager.in_paddle()), id="paddle", marks=pytest.mark.extras),
]
