"""Seeded random ONNX graphs whose tensors change rank and shape from step to step.

Sizes repeat on purpose: a runtime that applies scales along the wrong axis notices nothing when
two axes are equally long. Channels have unequal gains, so that such a mix-up shows in the result.
"""

import math

import numpy as np

from tests.support import model_from

BATCH = 4
SIZES = (1, 3, 4, 4, 6, 8, 8, 16)
LARGEST_SAMPLE = 2048


class Builder:
    """Each step is a method that reads the latest tensor, or adds nothing if its shape is unfit."""

    def __init__(self, shape):
        self.lines, self.constants, self.random = [], {}, None
        self.x, self.shapes = "x", {"x": shape}

    @property
    def shape(self):
        return self.shapes[self.x]

    @property
    def rank(self):
        return len(self.shape)

    def pick(self, *options):
        return options[self.random.integers(len(options))]

    def axis(self):
        return int(self.random.integers(1, self.rank))

    def resized(self, axis, size):
        return (*self.shape[:axis], size, *self.shape[axis + 1 :])

    def constant(self, array, dtype=np.float32):
        name = f"c{len(self.constants)}"
        self.constants[name] = np.asarray(array, dtype)
        return name

    def gains(self, *shape):
        return self.random.uniform(0.4, 1.6, shape)

    def shifts(self, *shape):
        return self.constant(self.random.normal(0, 0.4, shape))

    def weights(self, shape, axis):
        gains = self.gains(*(n if at == axis else 1 for at, n in enumerate(shape)))
        fan_in = math.prod(shape) / shape[axis]
        return self.constant(self.random.normal(0, fan_in**-0.5, shape) * gains)

    def add(self, operator, inputs, shape=None):
        name = f"t{len(self.lines)}"
        self.lines.append(f"{name} = {operator}({', '.join(inputs)})")
        self.x, self.shapes[name] = name, tuple(shape or self.shape)

    def matmul(self):
        outputs = self.pick(*SIZES, self.shape[1])
        weights = self.weights((self.shape[-1], outputs), 1)
        self.add("MatMul", [self.x, weights], (*self.shape[:-1], outputs))
        if self.pick(True, False):
            self.add("Add", [self.x, self.shifts(outputs)])

    def gemm(self):
        if self.rank > 2:
            self.flatten()
        outputs = self.pick(*SIZES)
        inputs = [self.x, self.weights((outputs, self.shape[1]), 0), self.shifts(outputs)]
        self.add("Gemm<transB = 1>", inputs[: self.pick(2, 3)], (BATCH, outputs))

    def conv(self):
        if self.rank == 2:
            return self.gemm()
        channels, size, axes = self.shape[1], self.pick(1, 3), self.rank - 2
        groups = self.pick(1, 1, channels, math.gcd(channels, 2))
        outputs = channels if groups > 1 else self.pick(*SIZES)
        operator, shape, axis = "Conv", (outputs, channels // groups), 0
        if groups == 1 and self.pick(True, False, False, False):
            operator, shape, axis = "ConvTranspose", (channels, outputs), 1
        inputs = [self.x, self.weights((*shape, *[size] * axes), axis), self.shifts(outputs)]
        operator += f"<group = {groups}, pads = {[size // 2] * 2 * axes}>"
        return self.add(operator, inputs[: self.pick(2, 3)], self.resized(1, outputs))

    def batch_normalization(self):
        channels = self.shape[1]
        gamma, variance = self.constant(self.gains(channels)), self.constant(self.gains(channels))
        beta, mean = self.shifts(channels), self.shifts(channels)
        self.add("BatchNormalization", [self.x, gamma, beta, mean, variance])

    def layer_normalization(self):
        if self.shape[-1] > 3:
            gamma, beta = self.constant(self.gains(self.shape[-1])), self.shifts(self.shape[-1])
            self.add("LayerNormalization", [self.x, gamma, beta])

    def instance_normalization(self):
        if math.prod(self.shape[2:]) > 3:
            gamma, beta = self.constant(self.gains(self.shape[1])), self.shifts(self.shape[1])
            self.add("InstanceNormalization", [self.x, gamma, beta])

    def per_channel(self):
        axis = self.axis()
        shape = (self.shape[axis], *[1] * (self.rank - axis - 1))
        shape = self.pick(shape, shape, (1,) * axis + shape, self.shape[1:], ())
        operator = self.pick("Mul", "Mul", "Add", "Add", "Sub", "Div", "PRelu")
        signs = self.pick(1, 1, -1, self.random.choice([-1, 1], shape))
        inputs = [self.x, self.constant(self.gains(*shape) * signs)]
        is_swapped = operator in ("Mul", "Add", "Sub") and self.pick(True, False, False)
        self.add(operator, inputs[::-1] if is_swapped else inputs)

    def activation(self):
        operator = self.pick("Relu", "Relu", "Clip", "LeakyRelu", "HardSwish", "Tanh", "Sigmoid")
        limits = [self.constant(self.pick(0, -1)), self.constant(2)] if operator == "Clip" else []
        self.add(operator, [self.x, *limits])

    def pool(self):
        if self.rank > 2:
            kernel = [min(n, self.pick(2, 3)) for n in self.shape[2:]]
            sizes = [n - k + 1 for n, k in zip(self.shape[2:], kernel, strict=True)]
            operator = f"{self.pick('Max', 'Average')}Pool<kernel_shape = {kernel}>"
            self.add(operator, [self.x], (*self.shape[:2], *sizes))

    def global_pool(self):
        if self.rank > 2:
            shape = (*self.shape[:2], *[1] * (self.rank - 2))
            self.add(self.pick("GlobalAveragePool", "GlobalMaxPool"), [self.x], shape)

    def reduce(self):
        if self.rank > 2:
            axes = sorted({self.axis(), self.axis()})
            keeps = int(len(axes) == self.rank - 1 or self.pick(True, False))
            sizes = enumerate(self.shape)
            shape = [1 if at in axes else n for at, n in sizes if keeps or at not in axes]
            operator = f"Reduce{self.pick('Mean', 'Mean', 'Max', 'Min')}"
            self.add(f"{operator}<axes = {axes}, keepdims = {keeps}>", [self.x], shape)

    def gate(self):
        """SiLU, or the factor of a gated unit."""
        value = self.x
        self.add("Sigmoid", [self.pick(value, self.earlier(lambda shape: shape == self.shape))])
        self.add("Mul", [value, self.x])

    def select(self):
        if self.rank > 2:
            axis = self.axis()
            shape = (*self.shape[:axis], *self.shape[axis + 1 :])
            self.add(f"Gather<axis = {axis}>", [self.x, self.constant(0, np.int64)], shape)

    def unsqueeze(self):
        if self.rank < 5:
            axis = self.axis() + self.pick(0, 1)
            shape = (*self.shape[:axis], 1, *self.shape[axis:])
            self.add("Unsqueeze", [self.x, self.constant([axis], np.int64)], shape)

    def softmax(self):
        self.add(f"Softmax<axis = {self.axis()}>", [self.x])

    def attend(self):
        if self.rank > 2:
            queries, shape = self.x, self.shape
            order = [*range(self.rank - 2), self.rank - 1, self.rank - 2]
            self.x = self.earlier(lambda other: other == shape)
            self.add(f"Transpose<perm = {order}>", [self.x], [shape[at] for at in order])
            self.add("MatMul", [queries, self.x], (*shape[:-1], shape[-2]))

    def widen(self):
        axis = self.axis()
        shape = self.resized(axis, 2 * self.shape[axis])
        if self.shape[axis] == 1:
            self.add("Expand", [self.x, self.constant(shape[1:], np.int64)], shape)
        elif axis > 1 and self.rank == 4:
            factors = self.constant(np.divide(shape, self.shape))
            self.add("Resize", [self.x, '""', factors], shape)
        else:
            amounts = [0] * self.rank + np.subtract(shape, self.shape).tolist()
            self.add("Pad", [self.x, self.constant(amounts, np.int64)], shape)

    def flatten(self):
        self.add("Flatten", [self.x], (BATCH, math.prod(self.shape[1:])))

    def reshape(self):
        axis = self.axis()
        before, size, after = self.shape[1:axis], self.shape[axis], self.shape[axis + 1 :]
        if after and (self.rank == 5 or self.pick(True, False)):
            sizes = (*before, size * after[0], *after[1:])
        elif self.rank < 5:
            part = math.gcd(size, self.pick(1, 2, 4, size))
            sizes = (*before, part, size // part, *after)
        else:
            return
        target = self.constant([self.pick(0, -1), *sizes], np.int64)
        self.add("Reshape", [self.x, target], (BATCH, *sizes))

    def transpose(self):
        order = [0, *(1 + self.random.permutation(self.rank - 1)).tolist()]
        self.add(f"Transpose<perm = {order}>", [self.x], [self.shape[at] for at in order])

    def slice(self):
        axis = self.axis()
        if (size := self.shape[axis]) > 3:
            bounds = [self.constant([n], np.int64) for n in (size // 2, size, axis)]
            self.add("Slice", [self.x, *bounds], self.resized(axis, size - size // 2))

    def concat(self):
        axis = self.axis()
        other = self.earlier(lambda shape: self.resized(axis, shape[axis]) == shape)
        size = self.shape[axis] + self.shapes[other][axis]
        self.add(f"Concat<axis = {axis}>", [self.x, other], self.resized(axis, size))

    def join(self):
        other = self.earlier(
            lambda shape: all(n in (1, m) for m, n in zip(self.shape, shape, strict=True))
        )
        self.add(self.pick("Add", "Add", "Mul"), self.pick([self.x, other], [other, self.x]))

    def branch(self):
        """Go back to an earlier tensor, so that a later join has two branches to choose from."""
        self.x = self.earlier(lambda shape: True)

    def earlier(self, fits):
        same_rank = {name: x for name, x in self.shapes.items() if len(x) == self.rank}
        names = [name for name, shape in same_rank.items() if name != self.x and fits(shape)]
        return self.pick(*names or [self.x])


LAYERS = ("matmul", "matmul", "conv", "conv", "gemm")
STEPS = (
    *("matmul", "matmul", "matmul", "conv", "conv", "conv", "gemm"),
    *("batch_normalization", "batch_normalization", "per_channel", "per_channel", "per_channel"),
    *("layer_normalization", "activation", "activation", "pool", "pool", "global_pool", "reduce"),
    *("reshape", "reshape", "transpose", "slice", "concat", "concat", "join", "join", "branch"),
    *("reduce", "softmax", "attend", "widen", "instance_normalization"),
    *("gate", "select", "unsqueeze"),
)


def random_graph(seed, without=()):
    """A model and its data. Leaving steps out by their numbers shrinks a graph that fails."""
    random = np.random.default_rng(seed)
    rank = random.choice([2, 3, 3, 3, 4, 4, 4, 5])
    shape = (BATCH, *random.choice(SIZES[: 6 if rank == 5 else None], rank - 1).tolist())
    batch, builder = random.choice(["N", str(BATCH)]), Builder(shape)
    steps = random.choice(STEPS, 10)
    steps[[random.integers(3), random.integers(4, 10)]] = random.choice(LAYERS, 2)
    for number, step in enumerate(steps):
        before, builder.random = builder.x, np.random.default_rng([seed, number])
        if number not in without:
            getattr(builder, step)()
        if math.prod(builder.shape[1:]) > LARGEST_SAMPLE:
            builder.x = before
    # Each loose end is an output, so that no step is dead code.
    body = " ".join(builder.lines)
    ends = [x for x in builder.shapes if not any(f"{x}{mark}" in body for mark in ",)")]
    declared = {
        name: f"float[{', '.join(map(str, [batch, *sizes[1:]]))}] {name}"
        for name, sizes in builder.shapes.items()
    }
    text = f"g ({declared['x']}) => ({', '.join(declared[name] for name in ends)}) {{ {body} }}"
    x = random.standard_normal((4 * BATCH, *shape[1:]), np.float32)
    return model_from(text, **builder.constants), x
