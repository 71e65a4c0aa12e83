"""Checks each target's cost model on networks that it has not seen, and fits its table.

`python -m benchmarks.costs --target NAME` prints the table for that backend's `costs.py`.
"""

import argparse
import statistics
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy import optimize

import eightfold as ef
from benchmarks.page import Row
from benchmarks.tasks import TASKS
from eightfold.backends import backend_named
from eightfold.backends.base import Artifact
from eightfold.backends.onnxruntime.costs import COSTS
from eightfold.graph.attention import AttentionSize
from eightfold.graph.shapes import Shapes, planar_convolutions
from eightfold.job import Subject
from eightfold.pipeline import Pipeline
from eightfold.placement.costs import AttentionForm, Estimate
from eightfold.plan import FASTER_IN_FLOAT

FITTED_SEEDS = 1000  # The table is fitted from this seed on, and checked from seed 0.
ACTIVATIONS = ("Relu", "Relu", "SiLU", "SiLU", "HardSwish", "written out", "LeakyRelu")
BLOCKS = ("plain", "residual", "separable", "inverted", "inverted", "grouped", "joined", "pyramid")
OPERATORS = (
    "pointwise pool gate depthwise depthwise activation activation affine norm Add Mul".split()
)
WIDTHS = (8, 12, 16, 24, 32, 40, 48, 64)
TOKENS = (200, 260, 320, 400, 512, 700, 1000)
FORMS = ((False,) * 3, *((True, x, y) for x in (False, True) for y in (False, True)))
TARGETS = ("onnxruntime", "openvino", "litert")
REAL = ("efficientnet", "ocr-cls", "ocr-det-v3", "ocr-det", "lite0")


class Network:
    """A seeded image classifier. Its channels differ in range, as trained ones do."""

    def __init__(self, seed: int) -> None:
        self.seed, self.random = seed, np.random.default_rng(seed)
        self.nodes, self.constants = [], []
        self.activation = self.random.choice(ACTIVATIONS)
        self.has_gates = self.random.random() < 0.4
        x, width = self.body()
        x = self.add("Flatten", self.add("GlobalAveragePool", x))
        x = self.add("Gemm", x, self.constant(self.random.normal(0, width**-0.5, (width, 10))))
        ends = [
            [helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["n", *shape])]
            for name, shape in (("x", self.shape[1:]), (x, [10]))
        ]
        graph = helper.make_graph(self.nodes, "network", *ends, self.constants)
        self.model = helper.make_model(
            graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]
        )

    def body(self) -> tuple[str, int]:
        """Sets the input's shape, and gives the last feature map with its number of channels."""
        random = self.random
        blocks, width = random.choice(BLOCKS, 2), int(random.choice(WIDTHS))
        side = int(random.choice([64, 96, 128, 160, 224]))
        self.shape = (1, 3, side, side)
        x = self.activated(self.conv("x", 3, width, 3, 2))
        for stage in range(random.integers(3, 5)):
            if stage:
                x, width = self.narrowed(x, width)
            for _ in range(random.integers(1, 4)):
                x = self.block(random.choice(blocks), x, width)
        return x, width

    def samples(self, count: int) -> np.ndarray:
        return self.random.standard_normal((count, *self.shape[1:]), np.float32)

    def add(self, operator: str, *inputs: str, **attributes) -> str:
        name = f"{operator}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def constant(self, values) -> str:
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(values, np.float32), name))
        return name

    def conv(self, x: str, before: int, width: int, side=1, stride=1, groups=1) -> str:
        shape = (width, before // groups, side, side)
        spread = self.random.lognormal(0, 0.3, (width, 1, 1, 1)) / np.prod(shape[1:]) ** 0.5
        weights, bias = self.random.normal(0, spread, shape), self.random.normal(0, 0.3, width)
        options = {"pads": [side // 2] * 4, "strides": [stride] * 2, "group": groups}
        return self.add("Conv", x, self.constant(weights), self.constant(bias), **options)

    def activated(self, x: str) -> str:
        if self.activation == "SiLU":
            return self.add("Mul", x, self.add("Sigmoid", x))
        if self.activation == "written out":  # Hard-swish, as Paddle's older exports have it.
            three, zero, six = map(self.constant, (3, 0, 6))
            gate = self.add("Clip", self.add("Add", x, three), zero, six)
            return self.add("Div", self.add("Mul", x, gate), six)
        return self.add(self.activation, x)

    def normalized(self, x: str, width: int) -> str:
        parts = [self.constant(self.random.uniform(0.5, 1, width)) for _ in range(4)]
        return self.add("BatchNormalization", x, *parts)

    def gated(self, x: str, width: int) -> str:
        if not self.has_gates:
            return x
        inner = self.add("Relu", self.conv(self.add("GlobalAveragePool", x), width, width // 4))
        curve = "Sigmoid" if self.activation == "SiLU" else "HardSigmoid"
        return self.add("Mul", x, self.add(curve, self.conv(inner, width // 4, width)))

    def narrowed(self, x: str, width: int) -> tuple[str, int]:
        """Half the side, and more channels."""
        wider = width * 2 if width < 128 else width + 64
        if self.random.random() < 0.3:
            x = self.add("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        else:
            x = self.conv(x, width, width, 3, 2, width)
        return self.activated(self.conv(x, width, wider)), wider

    def block(self, kind: str, x: str, width: int) -> str:
        conv, activated, side = self.conv, self.activated, int(self.random.choice([3, 3, 5]))
        if kind == "plain":
            return activated(conv(x, width, width, 3))
        if kind == "separable":
            x = self.gated(activated(conv(x, width, width, side, 1, width)), width)
            return activated(conv(x, width, width))
        if kind == "joined":
            parts = [activated(conv(x, width, width // 2, each)) for each in (1, 3)]
            return self.add("Concat", *parts, axis=1)
        if kind == "pyramid":
            y = self.add(
                "Resize", activated(conv(x, width, width)), "", self.constant([1, 1, 2, 2])
            )
            y = conv(y, width, width, 3, 2, width)
        elif kind == "inverted":
            wide = width * int(self.random.choice([2, 3, 4, 6]))
            y = activated(conv(activated(conv(x, width, wide)), wide, wide, side, 1, wide))
            y = conv(self.gated(y, wide), wide, width)
        elif kind == "grouped":
            groups = width // 8 if width % 8 == 0 else 2
            y = activated(conv(activated(conv(x, width, width)), width, width, 3, 1, groups))
            y = conv(self.gated(y, width), width, width)
        else:
            y = conv(activated(conv(x, width, width, 3)), width, width, 3)
        return self.add("Add", x, y)


class Chain(Network):
    """One block or operator, repeated, which tells its cost from that of the others."""

    def body(self) -> tuple[str, int]:
        random = self.random
        kind = random.choice([*BLOCKS, *OPERATORS])
        depth = int(random.choice([1, 2, 4, 8]))
        width, side = depth * int(random.choice([*WIDTHS, 10, 18])), random.choice([40, 64, 96])
        side = max(int(side) // depth, 7)
        if random.random() < 0.25:
            self.shape = (1, 3, 2 * side, 2 * side)
            x = self.conv("x", 3, width, (3, 3, 5, 7)[self.seed % 4], 2)
        else:
            self.shape = (1, width, side, side)
            x = self.conv("x", width, width, 3, 1, width)
        for _ in range(random.integers(1, 3) if kind in BLOCKS else random.integers(3, 9)):
            x = self.block(kind, x, width) if kind in BLOCKS else self.operator(kind, x, width)
        return self.conv(x, width, 16), 16

    def operator(self, kind: str, x: str, width: int) -> str:
        if kind == "pointwise":
            return self.add("Relu", self.conv(x, width, width))
        if kind == "pool":
            return self.add("MaxPool", x, kernel_shape=[3, 3], pads=[1] * 4)
        if kind == "gate":
            self.has_gates = True
            return self.gated(x, width)
        y = self.conv(x, width, width, int(self.random.choice([3, 3, 5, 7])), 1, width)
        if kind == "activation":
            return self.activated(y)
        if kind == "norm":
            return self.normalized(self.add("Relu", y), width)
        if kind == "affine":
            y = self.add("Mul", self.add("Relu", y), self.constant(0.9))
            return self.add("Add", y, self.constant(0.1))
        y = self.add("Clip", y, self.constant(0), self.constant(2))
        return y if kind == "depthwise" else self.add(kind, x, y)


def cpu_times(runs: list, seconds: float) -> list[float]:
    """Each run's median CPU time in nanoseconds. Each turn first warms the caches."""
    times: list[list[int]] = [[] for _ in runs]
    deadline = time.process_time() + seconds
    while len(times[0]) < 5 or time.process_time() < deadline:
        for run, own in zip(runs, times, strict=True):
            run()
            start = time.process_time_ns()
            run()
            own.append(time.process_time_ns() - start)
    return [statistics.median(each) for each in times]


def runner(artifact: Artifact, feeds: dict):
    return partial(artifact.session(threads=1), feeds)


def in_float(model: onnx.ModelProto, target: str) -> Artifact:
    return backend_named(target).read(Subject.open(model).onnx)


def without_costs(subject: Subject) -> Pipeline:
    return Pipeline(
        subject.graph,
        subject.calibration,
        adapt_target=lambda x: replace(x, costs=replace(x.costs, is_fitted=False)),
    )


def equations(seed: int, target: str, yardstick) -> Iterator[tuple[dict, float, float]]:
    """A chain's work and time in float, in integers and mixed, each with the yardstick's time."""
    network = Chain(seed)
    data = network.samples(2)
    subject, config = Subject.open(network.model, data), ef.QuantConfig(target=target)
    mixed, graph = config.replace(), subject.graph.graph
    for node in planar_convolutions(graph):
        if network.random.random() < 0.4:
            mixed.add_name_config(node.name, activation=None, weight=ef.quanters.Auto())
    shapes, pipeline = Shapes.stated(graph), without_costs(subject)
    costs = backend_named(target).target.costs
    works, models = [Estimate(graph, shapes, costs).work(())], [in_float(network.model, target)]
    for each in (config, mixed):
        draft = pipeline.placed(each)
        estimate = Estimate(draft.graph.graph, shapes, costs)
        works.append(estimate.work(estimate.integer_nodes(draft.plan)))
        models.append(pipeline.build(each))
    *times, unit = cpu_times([*(runner(x, {"x": data[:1]}) for x in models), yardstick], 0.12)
    return ((work, each, unit) for work, each in zip(works, times, strict=True))


def attention_model(size: AttentionSize, has_mask: bool) -> onnx.ModelProto:
    """One attention on given queries, keys and values, before a layer that takes no time."""
    width, mask = size.heads * size.value_channels, "m = Add(s, mask)" if has_mask else ""
    model = onnx.parser.parse_model(f"""
        <ir_version: 9, opset_import: ["": 17]>
        attention (float[1, {size.heads}, {size.queries}, {size.key_channels}] q,
                   float[1, {size.heads}, {size.key_channels}, {size.keys}] k,
                   float[1, {size.heads}, {size.keys}, {size.value_channels}] v,
                   float[1, 1, 1, {size.keys}] mask) => (float[1, {size.queries}, 1] y)
        <int64[3] joined = {{1, {size.queries}, {width}}}> {{
            [scores] s = MatMul(q, k)
            {mask}
            p = Softmax({"m" if has_mask else "s"})
            [mixes] o = MatMul(p, v)
            t = Transpose<perm = [0, 2, 1, 3]>(o)
            r = Reshape(t, joined)
            y = MatMul(r, w)
        }}""")
    model.graph.initializer.append(numpy_helper.from_array(np.ones((width, 1), "f"), "w"))
    return model


def attention_equations(seed: int) -> Iterator[tuple[dict, float, float]]:
    """Each form's work and time beyond those of plain attention, with the time to weigh it by."""
    random = np.random.default_rng(seed)
    tokens, channels = int(random.choice(TOKENS)), int(random.choice([32, 48, 64, 64, 80]))
    heads, has_mask = int(random.choice([4, 6, 8, 12])), bool(seed % 2)
    size = AttentionSize(heads, tokens, tokens, channels, channels, 2 + has_mask)
    model = attention_model(size, has_mask)
    shapes = {
        x.name: [n.dim_value for n in x.type.tensor_type.shape.dim] for x in model.graph.input
    }
    data = [{k: random.normal(0, 0.5, x).astype("f") for k, x in shapes.items()} for _ in range(2)]
    subject, forms = Subject.open(model, data), [AttentionForm(*x) for x in FORMS]
    runs = []
    for form in forms:
        # With these prices, the wanted form is the only one that gains.
        prefers = partial(lambda form, _, tried: {"float operator": 1 + (tried != form)}, form)
        target = partial(replace, costs=replace(COSTS, attention=prefers))
        pipeline = Pipeline(subject.graph, subject.calibration, adapt_target=target)
        runs.append(runner(pipeline.build(ef.QuantConfig()), data[0]))
    (plain, *times), before = cpu_times(runs, 0.5), COSTS.attention(size, forms[0])
    for form, each in zip(forms[1:], times, strict=True):
        work = Counter(COSTS.attention(size, form))
        work.subtract(before)
        yield work, each - plain, plain
    yield before, plain, 2 * plain


def fitted_attention(rows: list[tuple[dict, float, float]]) -> dict[str, float]:
    units = sorted({unit for work, *_ in rows for unit in work if work[unit]})
    counts = np.array([[work.get(unit, 0) / whole for unit in units] for work, _, whole in rows])
    shares, scales = np.array([each / whole for _, each, whole in rows]), abs(counts).max(axis=0)
    prices = optimize.nnls(counts / scales, shares)[0] / scales
    errors = np.percentile(abs(counts @ prices - shares), [50, 90])
    print(f"# Attention's shares err by {errors[0]:.0%} (median) and {errors[1]:.0%} (90%).")
    return dict(zip(units, prices, strict=True))


def fitted(rows: list[tuple[dict, float, float]]) -> dict[str, float]:
    """The prices with the least relative error. The yardstick takes out the machine's drift."""
    # A call has a fixed cost too, which no choice changes, so the table leaves it out.
    rows = [({**work, "call": 1}, *times) for work, *times in rows]
    units = sorted({unit for work, *_ in rows for unit in work if work[unit]})
    times, yardsticks = np.array([row[1:] for row in rows], float).T
    times *= np.median(yardsticks) / yardsticks
    counts = np.array([[work.get(unit, 0) for unit in units] for work, *_ in rows]) / times[:, None]
    # A choice rests on a file's share of float's time, so that is fitted too, at twice the weight.
    shares = np.concatenate([counts[1::3] - counts[::3], counts[2::3] - counts[::3]])
    wanted, scales = np.r_[np.ones(len(counts)), np.zeros(len(shares))], counts.max(axis=0)
    prices = optimize.nnls(np.r_[counts, 2 * shares] / scales, wanted)[0] / scales
    errors = np.percentile(abs(shares @ prices), [50, 90])
    print(f"# Shares of float's time err by {errors[0]:.0%} (median) and {errors[1]:.0%} (90%).")
    return dict(zip(units, prices, strict=True))


def compared(
    model: onnx.ModelProto, target: str, data, feeds: dict, seconds: float
) -> tuple[float, float, int]:
    """The default file's share of float's time, that of the whole one, and the layers in float."""
    config = ef.QuantConfig(target=target)
    result = ef.quantize(model, data, config=config)
    count = list(result.plan.float_layers.values()).count(FASTER_IN_FLOAT)
    models = [in_float(model, target), result.artifact]
    if count:
        models.append(without_costs(Subject.open(model, data)).build(config))
    times = cpu_times([runner(each, feeds) for each in models], seconds)
    return times[1] / times[0], times[-1] / times[0], count


def random_networks(count: int, target: str) -> Iterator[tuple[float, float, int]]:
    for seed in range(count):
        network = Network(seed)
        data = network.samples(8)
        yield compared(network.model, target, data, {"x": data[:1]}, 0.5)


def costs(data: Path, count: int = 100) -> Iterator[Row]:
    for target in TARGETS:
        yield from ({"Target": f"`{target}`"} | row for row in costs_in(target, data, count))


def costs_in(target: str, data: Path, count: int) -> Iterator[Row]:
    def row(title: str, default: float, whole: float, in_float: str) -> Row:
        times = {"Latency": f"{default:.2f}", "All in integers": f"{whole:.2f}"}
        return {"Model": title, **times, "Faster in float": in_float}

    warnings.simplefilter("ignore", ef.EightfoldWarning)
    for task in map(TASKS.get, REAL):
        feeds = task.calibration(data)
        default, whole, layers = compared(onnx.load(task.path(data)), target, feeds, feeds[0], 3)
        yield row(task.title, default, whole, f"{layers} layers")
    defaults, wholes, layers = np.array(list(random_networks(count, target))).T
    changed = f"in {np.count_nonzero(layers)} networks"
    yield row(
        f"{count} random networks, the median", np.median(defaults), np.median(wholes), changed
    )
    yield row(f"{count} random networks, the slowest", defaults.max(), wholes.max(), "")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--target", choices=TARGETS, default=TARGETS[0])
    parser.add_argument("--networks", type=int, default=500)
    parser.add_argument("--attention", type=int, default=30)
    options, prices = parser.parse_args(), {}
    warnings.simplefilter("ignore", ef.EightfoldWarning)
    network = Chain(FITTED_SEEDS)
    yardstick = runner(in_float(network.model, TARGETS[0]), {"x": network.samples(1)})
    if seeds := range(FITTED_SEEDS, FITTED_SEEDS + options.networks):
        prices |= fitted([x for seed in seeds for x in equations(seed, options.target, yardstick)])
    if options.target == TARGETS[0] and (seeds := range(options.attention)):
        prices |= fitted_attention([row for seed in seeds for row in attention_equations(seed)])
    for name in sorted({unit.partition(" ")[2] for unit in prices} - {""}):
        pair = (float(f"{prices.get(f'{kind} {name}', 0):.3g}") for kind in ("float", "integer"))
        print(f'    "{name}": {tuple(pair)},')


if __name__ == "__main__":
    main()
