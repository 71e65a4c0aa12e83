"""The cost model: which convolutions stay float because integer kernels would be slower."""

import itertools
from collections import Counter
from dataclasses import replace

import numpy as np
import onnx_ir as ir
import pytest

import eightfold as ef
from eightfold.backends.onnxruntime.costs import COSTS
from eightfold.cli.verify import Thresholds
from eightfold.graph.shapes import Shapes
from eightfold.job import Subject
from eightfold.pipeline import Pipeline
from eightfold.placement.costs import CostModel, Estimate, time_of
from eightfold.placement.regions import Reach
from eightfold.plan import FASTER_IN_FLOAT
from tests.support import Graph, float_kernels, kernels, model_from, normal, run, sqnr

NARROW = {"stem", "depthwise", "pointwise"}
IMAGES = normal(4, 3, 96, 96)


def network(sizes="96, 96", width=0):
    """Three narrow layers with SiLU, and with a `width`, two wide ones at a quarter of the side."""
    wide = """
        wide1 = Conv<pads = [1, 1, 1, 1], strides = [4, 4]>(pointwise, w3)
        relu = Relu(wide1)
        wide2 = Conv<pads = [1, 1, 1, 1]>(relu, w4)"""
    return model_from(
        f"""net (float[N, 3, {sizes}] x) => (float[N, C, 1, 1] y) {{
            stem = Conv<pads = [1, 1, 1, 1]>(x, w0)
            gate0 = Sigmoid(stem)
            silu0 = Mul(stem, gate0)
            depthwise = Conv<pads = [2, 2, 2, 2], group = 12>(silu0, w1)
            gate1 = Sigmoid(depthwise)
            silu1 = Mul(depthwise, gate1)
            pointwise = Conv(silu1, w2)
            {wide if width else ""}
            y = GlobalAveragePool({"wide2" if width else "pointwise"})
        }}""",
        w0=(12, 3, 3, 3),
        w1=(12, 1, 5, 5),
        w2=(8, 12, 1, 1),
        **({"w3": (width, 8, 3, 3), "w4": (width, width, 3, 3)} if width else {}),
    )


def chosen(plan):
    return {name for name, why in plan.float_layers.items() if why == FASTER_IN_FLOAT}


def placed(model, config=None, data=None, **options):
    subject = Subject.open(model, data)
    pipeline = Pipeline(subject.graph, subject.calibration, **options)
    return pipeline.placed(config or ef.QuantConfig()).plan


@pytest.fixture(scope="module")
def result():
    return ef.quantize(network(), IMAGES)


def test_narrow_layers_compute_in_float_and_store_integer_weights(result):
    assert chosen(result.plan) == NARROW
    assert {site.kind for site in result.plan.sites} == {"weight"}
    stored = Graph(result).constants.values()
    assert sorted(x.size for x in stored if x.dtype == np.int8) == [96, 300, 324]
    assert not {"Cast", "DequantizeLinear", "QuantizeLinear"} & set(kernels(result))
    assert sqnr(run(network(), IMAGES), run(result, IMAGES)) > 35
    assert not [x for x in result.check.warnings if "in float" in x]


def test_wide_layers_after_them_stay_in_integers():
    result = ef.quantize(network(width=64), IMAGES, config=ef.QuantConfig(effort="fast"))
    assert {"stem", "depthwise"} <= chosen(result.plan) <= {*NARROW, "wide1"}
    assert float_kernels(result) == len(chosen(result.plan))
    assert kernels(result)["QuantizeLinear"] == 1


def test_float_layers_between_integer_ones_keep_their_fast_kernels():
    model = model_from(
        """net (float[N, 8, 8, 8] x) => (float[N, 8, 4, 4] y) {
            a = Conv(x, w0) b = Conv(a, w1) p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(b)
            y = Conv(p, w2) }""",
        **dict.fromkeys(("w0", "w1", "w2"), (8, 8, 1, 1)),
    )
    config = ef.QuantConfig()
    config.add_name_config("b", activation=None, weight=ef.AUTO)
    found = kernels(ef.quantize(model, normal(4, 8, 8, 8), config=config))
    # No DQ is left for the weights of `b`, and a Sum keeps the Q behind the pooling.
    assert (found["DequantizeLinear"], found["Sum"]) == (2, 2)


def test_a_model_that_is_faster_than_float_stays_whole():
    assert chosen(placed(network(width=512))) == set()


def test_a_tiny_model_stays_whole():
    assert chosen(placed(network("16, 16"))) == set()


@pytest.mark.parametrize(("side", "layers"), [(16, set()), (96, NARROW)])
def test_dynamic_sizes_come_from_the_data(side, layers):
    assert chosen(placed(network("H, W"), data=normal(2, 3, side, side))) == layers


def test_dynamic_sizes_without_data_leave_the_model_whole():
    assert chosen(placed(network("H, W"))) == set()


def test_looking_at_the_sizes_takes_no_pass_over_the_data():
    passes = Counter()

    def samples(sizes):
        passes[sizes] += 1
        yield from IMAGES[:, None]

    for sizes in ("96, 96", "H, W"):
        subject = Subject.open(network(sizes), lambda sizes=sizes: samples(sizes))
        draft = Pipeline(subject.graph, subject.calibration).observed(ef.QuantConfig())
        assert draft.statistics.samples == len(IMAGES)
    assert passes["H, W"] == passes["96, 96"]


@pytest.mark.parametrize(
    "settings",
    [{"integer_io": True}, {"activation": ef.quanters.MinMax()}, {"target": "tensorrt"}],
    ids=lambda settings: next(iter(settings)),
)
def test_other_settings_keep_every_layer_in_integers(settings):
    assert placed(network(), ef.QuantConfig(**settings)).integer_layers >= NARROW


def test_training_gets_the_same_choice():
    assert chosen(placed(network(), reach=Reach(trains=True))) == NARROW


def test_a_rule_wins():
    config = ef.QuantConfig()
    config.add_name_config("depthwise", activation=ef.AUTO, weight=ef.AUTO)
    assert "depthwise" in placed(network(), config).integer_layers
    config.add_type_config("Conv", activation=ef.AUTO, weight=ef.AUTO)
    assert placed(network(), config).integer_layers >= NARROW


def test_verify_tells_these_layers_from_those_that_failed(result):
    report = result.verify(IMAGES)
    assert set(report.faster_in_float) == set(report.float_layers) == NARROW
    headings = Counter(heading for heading, _ in report.rows())
    assert (headings["Faster in float"], headings["In float"]) == (1, 0)
    assert not list(Thresholds(strict=True).missed_by(report))
    flawed = replace(report, float_layers=report.float_layers | {"head": "no kernel"})
    assert list(Thresholds(strict=True).missed_by(flawed)) == ["These layers run in float: 'head'."]


@pytest.mark.slow
def test_such_a_file_can_be_debugged_and_tuned(result):
    debugger = ef.QuantizationDebugger(network(), IMAGES, quantized_model=result)
    debugger.run()
    assert {x.name for x in debugger.ranking()} == NARROW
    tuned = ef.tune(network(), normal(8, 3, 96, 96), min_sqnr=30)
    assert tuned.met_budget
    assert chosen(tuned.plan) == NARROW


def test_a_layers_work_follows_from_its_shapes():
    graph = Subject.open(network(width=64)).graph.graph
    shapes, nodes = Shapes.stated(graph), {node.name: node for node in graph}
    assert COSTS.kernel(nodes["wide2"], shapes, True)["integer dense"] == 24 * 24 * 64 * 64 * 9
    assert COSTS.kernel(nodes["relu"], shapes, False) == {}
    # Twelve channels fit the float kernel, but not the direct integer one.
    products = 96 * 96 * 12 * 25
    assert COSTS.kernel(nodes["depthwise"], shapes, False)["float depthwise"] == products
    assert COSTS.kernel(nodes["depthwise"], shapes, True)["integer unaligned depthwise"] == products


@pytest.mark.parametrize("seed", range(8))
def test_the_cut_is_the_fastest_of_all_choices(seed):
    random, count = np.random.default_rng(seed), 7
    lines = [f"c{i} = Conv({f'c{random.integers(i)}' if i else 'x'}, w)" for i in range(count)]
    text = f"net (float[1, 1, 1, 1] x) => (float[1, 1, 1, 1] y) {{ {' '.join(lines)} y = Neg(c6) }}"
    graph = ir.from_proto(model_from(text, w=(1, 1, 1, 1))).graph
    for node in graph:
        node.outputs[0].dtype = ir.DataType.FLOAT
    layers = list(graph)[:count]
    prices = {f"{x.name} {y}": 100 * random.integers(1, 20) for x in graph for y in (False, True)}
    prices |= {"conversion": 300}
    costs = CostModel(
        lambda node, shapes, is_integer: {f"{node.name} {is_integer}": 1},
        lambda shape, to_integers: {"conversion": 1},
        (prices,),
        smoothing={},
    )
    estimate = Estimate(graph, Shapes({}), costs)
    with_margin = {unit: x * (1.08 if "True" in unit else 1) for unit, x in prices.items()}
    choices = (itertools.compress(layers, x) for x in itertools.product((0, 1), repeat=count))
    best = min(time_of(estimate.work(set(choice)), with_margin) for choice in choices)
    cut = estimate.fastest(set(layers), set(layers), prices)
    assert time_of(estimate.work(cut), with_margin) == pytest.approx(best)


@pytest.mark.parametrize("target", ["onnxruntime", "openvino", "litert"])
def test_a_product_of_two_activations_has_a_price(target):
    text = """net (float[N, 8, 16, 16] x) => (float[N, 8, 16, 16] y) {
        left = Conv(x, w0) right = Conv(left, w1) both = MatMul(left, right) y = Conv(both, w2) }"""
    model = model_from(text, w0=(8, 8, 1, 1), w1=(8, 8, 1, 1), w2=(8, 8, 1, 1))
    assert ef.quantize(model, normal(16, 8, 16, 16), target=target).check.verdict == "good"
