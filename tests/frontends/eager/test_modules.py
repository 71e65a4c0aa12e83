"""Modules of PyTorch and Paddle as models: their inputs, their names, and rules for them."""

import numpy as np
import onnx
import pytest

import eightfold as ef
from eightfold.data import Source
from eightfold.frontends.eager.signature import Parameters, Signature
from eightfold.quanters import MinMax
from tests.frontends.eager.networks import (
    IDS,
    IMAGES,
    made,
    outputs,
    residual,
    state_of,
    transformer,
)
from tests.support import float_kernels, kernels, normal, run, sqnr
from tests.support.litert import float_layers, run_lite

pytestmark = pytest.mark.extras


def shapes_of(values):
    dims = {x.name: x.type.tensor_type.shape.dim for x in values}
    return {name: [x.dim_param or x.dim_value for x in shape] for name, shape in dims.items()}


def test_a_module_is_quantized_as_it_is_and_left_as_it_was(nn):
    model, feeds = made(nn, residual)
    expected = outputs(nn, model, feeds)[0]
    model.train()
    before, attributes = state_of(model), set(vars(model))
    result = ef.quantize(model, (nn.tensor(IMAGES), expected.argmax(1)))
    assert model.training and set(vars(model)) == attributes
    np.testing.assert_equal(state_of(model), before)
    assert shapes_of(result.model.graph.input) == {"image": ["batch", 3, 8, 8]}
    assert sqnr(expected[:5], run(result, IMAGES[:5])) > 30
    assert (kernels(result)["QLinearAdd"], float_kernels(result)) == (2, 0)
    statuses = {layer.name: layer.status for layer in result.plan.layers}
    assert {statuses[name] for name in ("stem.0", "blocks.1.conv2", "blocks.0/Add")} == {"integer"}
    assert result.verify((IMAGES, expected.argmax(1))).float_accuracy == 1
    assert b"networks.py" not in result.model.SerializeToString()


def test_axes_on_which_the_batches_differ_are_dynamic(nn, tmp_path):
    model, _ = made(nn, transformer)
    batches = [{"ids": IDS[:1, :1], "labels": [3]}, {"ids": IDS[1:4, :4]}, {"ids": IDS[4:]}]
    ef.export_float(model=model, path=tmp_path / "m.onnx", data=batches)
    graph = onnx.load(tmp_path / "m.onnx").graph
    assert shapes_of(graph.input) == {"ids": ["batch", "ids_1"]}
    assert list(shapes_of(graph.output)) == ["logits"]
    longer = {"ids": IDS.reshape(3, -1)}
    assert sqnr(outputs(nn, model, longer)[0], run(tmp_path / "m.onnx", longer)) > 90


def test_rules_by_object_path_and_class_keep_their_priority(nn, tmp_path):
    model, feeds = made(nn, residual)
    config = ef.QuantConfig(repair=False)
    config.add_layer_config(model.blocks[1].conv1, ef.AUTO, MinMax(bits=7))
    config.add_layer_config(model.stem, ef.AUTO, MinMax(bits=3))
    config.add_name_config("blocks.1.conv*", ef.AUTO, MinMax(bits=6))
    config.add_type_config(type(model.stem[0]), ef.AUTO, MinMax(bits=5))
    config.add_name_config("head*")
    with pytest.raises(ef.ConfigError, match="no name of its own"):
        config.to_toml()
    lines = config.details(model).splitlines()
    assert any(x.startswith("blocks.1.conv1 ") and "layer 'blocks.1.conv1'" in x for x in lines)
    config.save(tmp_path / "rules.toml")
    plan = ef.quantize(model, feeds, config=tmp_path / "rules.toml").plan
    bits = {site.layer: site.format.bits for site in plan.sites if site.kind == "weight"}
    by_type = dict.fromkeys(["stem.0", "blocks.0.conv1", "blocks.0.conv2"], 5)
    assert bits == by_type | {"blocks.1.conv1": 7, "blocks.1.conv2": 6}
    assert "name 'head*'" in plan.float_layers["head"]
    config.add_name_config("haed")
    with pytest.raises(ef.ConfigError, match="matches nothing.*'head'"):
        config.details(model)


def test_a_customized_leaf_has_quantizers_only_on_its_inputs(nn):
    model, feeds = made(nn, residual)
    config = ef.QuantConfig(repair=False)
    config.add_customized_leaf(type(model.blocks[0]))
    result = ef.quantize(model, feeds, config=config)
    assert {site.layer for site in result.plan.sites if site.kind == "weight"} == {"stem.0", "head"}
    assert result.plan.site_for(("blocks.1.conv1", 0), "blocks.0.relu_1")
    assert not result.plan.site_for(("blocks.1.conv2", 0), "blocks.1.relu")


def test_the_debugger_and_tune_name_modules_and_their_config_applies_again(nn):
    model, feeds = made(nn, residual)
    config = ef.QuantConfig(target="litert", repair=False)
    config.add_layer_config(model.blocks[1].conv1, ef.quanters.FixedRange(0, 0.01), ef.AUTO)
    debugger = ef.QuantizationDebugger(model, feeds, config=config)
    assert debugger.ranking()[0].name == "blocks.1.conv1" and "blocks.1.conv1" in debugger.report()
    tuned = ef.tune(model, feeds, min_sqnr=30, config=debugger.suggested_config())
    assert sqnr(outputs(nn, model, feeds)[0], run_lite(tuned, IMAGES)["output"]) > 30
    assert float_layers(tuned) == 0


def test_a_branch_on_a_value_is_refused_at_once_with_its_line(nn):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 4, 1)

        def forward(self, x):
            if x.sum() > 0:
                x = -x
            return self.conv(x)

    with pytest.raises(ef.ModelError, match=r"(?s)test_modules.py, line \d+.*if x.sum\(\) > 0"):
        ef.prepare_qat(Branching(), IMAGES)


def test_an_export_that_differs_from_the_module_is_refused(nn):
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.calls = nn.Conv2d(3, 4, 1), 0

        def forward(self, x):
            self.calls += 1
            return {"scaled": self.conv(x) * self.calls}

    with pytest.raises(ef.ModelError, match="differs from .* in the output 'scaled'"):
        ef.quantize(Counting(), IMAGES)


def test_missing_and_unfit_data_are_named(nn):
    model, _ = made(nn, residual)
    with pytest.raises(ef.DataError, match="does not declare its inputs"):
        ef.prepare_qat(model)
    with pytest.raises(ef.ModelError, match=r"fails on inputs of shape .*2, 8, 8, 3.*networks.py"):
        ef.quantize(model, np.moveaxis(IMAGES, 1, -1))


def test_images_of_another_layout_or_type_are_named(nn):
    model, _ = made(nn, residual)
    with pytest.raises(ef.ModelError, match=r"NHWC data.*np.moveaxis\(x, -1, 1\)"):
        ef.quantize(model, np.moveaxis(IMAGES, 1, -1))
    with pytest.raises(ef.ModelError, match="pixels are uint8"):
        ef.quantize(model, np.moveaxis(IMAGES, 1, -1).astype(np.uint8))


def test_a_float_module_is_not_taken_for_the_quantized_one(nn):
    model, _ = made(nn, residual)
    with pytest.raises(ef.ModelError, match="float model comes first"):
        ef.verify(model, model, IMAGES)


def test_a_dict_of_one_array_stays_a_dict_if_forward_wants_one(nn):
    class Keyed(nn.Linear):
        def forward(self, batch):
            return super().forward(batch["image"])

    model = Keyed(8, 4)
    batches = iter([{"image": IMAGES, "label": np.arange(32), "file": ["a.jpg"] * 32}])
    expected = model({"image": nn.tensor(IMAGES)}).detach().numpy()
    assert sqnr(expected, run(ef.quantize(model, batches), {"image": IMAGES})) > 30


def test_batches_must_agree_in_their_settings():
    batches = Source.of([{"x": IMAGES, "raw": True}, {"x": IMAGES, "raw": False}])
    with pytest.raises(ef.DataError, match="no tensors.*True.*False"):
        Signature.of(Parameters(lambda x, raw: 0), batches)


X, MASK, CLASSES = normal(4, 3), np.ones((4, 3), bool), np.arange(4)


@pytest.mark.parametrize(
    ("forward", "data", "names"),
    [
        (lambda x: 0, [(X, CLASSES)], "x"),
        (lambda x: 0, [(X, X)], "x"),
        (lambda x: 0, {"image": X}, "image"),
        (lambda x, mask=None: 0, [(X, CLASSES)], "x"),
        (lambda x, mask=None: 0, [(X, MASK)], "x mask"),
        (lambda x, mask=None: 0, (X, MASK, CLASSES), "x mask"),
        (lambda x, ids: 0, (X, CLASSES), "x ids"),
        (lambda x, ids: 0, [((X, CLASSES), CLASSES)], "x ids"),
        (lambda x=None, labels=None: 0, [(X, X)], "x"),
        (lambda a=None, b=None, c=None, labels=None: 0, [{"c": X, "labels": X, "a": X}], "a c"),
        (lambda batch: 0, [{"x": X, "mask": MASK}], "x mask"),
        (lambda x=None, mask=None: 0, {"image": X}, "image"),
        (lambda x, mode: int(mode != "sum"), {"x": X, "mode": "sum", "file": [*"abcd"]}, "x"),
        (lambda x, raw=False: int(not raw), [({"x": X, "raw": True}, CLASSES)], "x"),
        (lambda x, mask=1: int(mask is not None), [{"x": X, "mask": None, "file": "a"}], "x"),
        (lambda batch: int(not batch["raw"]), [{"x": X, "mask": MASK, "raw": True}], "x mask"),
        (lambda parts: 0, [([X, X], CLASSES)], "parts_0 parts_1"),
        (lambda *inputs: 0, [(X, MASK)], "input_0 input_1"),
    ],
)
def test_inputs_are_named_after_forwards_parameters(forward, data, names):
    parameters = Parameters(forward)
    source = Source.of(parameters.adapted(data))
    signature = Signature.of(parameters, source)
    assert [spec.name for spec in signature.inputs] == names.split()
    assert signature.call(forward, signature.samples[0], lambda x: x == 0) == {"output": 0}
    batch = next(iter(ef.data.Dataset(source, signature.inputs)))
    assert batch.size == 4 and list(batch.feeds) == names.split()
