"""A saved .tflite file gives back the Q/DQ graph that it was lowered from."""

import json
from dataclasses import replace

import numpy as np
import pytest
from onnx import numpy_helper

import eightfold as ef
from eightfold.api import open_quantized
from eightfold.backends.litert.metadata import CHANNELS_LAST, GRAPH, INDEX
from eightfold.backends.litert.parsing import parse
from eightfold.backends.litert.serializing import serialize
from eightfold.graph.storage import to_proto
from tests.placement import networks
from tests.placement.networks import X, network
from tests.support import model_from, normal, residual_network
from tests.support.litert import content_of


def sequences():
    return model_from(
        """g (float[N, 8, 8, 8] x) => (float[N, 8, ?] y) {
            rows = Reshape(x, shape) a = Conv(rows, w0) y = ConvTranspose<strides = [3]>(a, w1)
        }""",
        shape=np.array([0, 8, 64]),
        w0=(8, 8, 3),
        w1=(8, 8, 4),
    )


def overlapping():
    return network("a = Conv(x, w0) y = ConvTranspose<strides = [2, 2]>(a, w1)", w1=(8, 4, 3, 3))


@pytest.mark.parametrize("make", [*networks.ALL, sequences, overlapping])
def test_the_graph_comes_back_and_holds_no_second_copy_of_the_weights(make):
    result = ef.quantize(make(), X, target="litert", effort="fast")
    read = open_quantized(content := content_of(result))
    assert read.plan == result.plan
    ours, theirs = result.model.graph, to_proto(read.as_qdq()).graph
    assert {x.name: x for x in theirs.node} == {x.name: x for x in ours.node}
    for a, b in zip(ours.initializer, theirs.initializer, strict=True):
        np.testing.assert_array_equal(numpy_helper.to_array(a), numpy_helper.to_array(b))
    stored = type(result.model).FromString(parse(content).metadata[GRAPH]).graph.initializer
    assert max(np.count_nonzero(numpy_helper.to_array(x)) for x in stored) < 16


def test_the_debugger_finds_in_the_file_what_it_finds_in_the_result():
    config = ef.QuantConfig(target="litert", repair=False)
    config.add_name_config("up", ef.AUTO, ef.quanters.MinMax(bits=3))
    result = ef.quantize(model := networks.upsampling(), X, config=config)
    live, saved = (
        ef.QuantizationDebugger(model, X, quantized_model=x) for x in (result, content_of(result))
    )
    assert [(x.name, x.score) for x in saved.ranking()] == [
        (x.name, x.score) for x in live.ranking()
    ]
    assert saved.ranking()[0].name == "up" and not saved.verdict().notes


@pytest.fixture(scope="module")
def content():
    return content_of(ef.quantize(networks.residual(), X, target="litert", effort="fast"))


def with_index(content, **changes):
    model = parse(content)
    index = json.dumps(json.loads(model.metadata[INDEX]) | changes).encode()
    return serialize(replace(model, metadata=model.metadata | {INDEX: index}))


@pytest.mark.parametrize(
    "changes",
    [{"operators": []}, {"initializers": {"w0": ["gone"]}}, {"initializers": normal(2).tolist()}],
)
def test_a_file_that_another_tool_has_changed_is_read_as_that_tools(content, changes, caplog):
    found = ef.verify(networks.residual(), changed := with_index(content, **changes), X)
    assert found.sqnr > 25 and open_quantized(changed).plan is None
    assert "Another tool has rewritten" in caplog.text


@pytest.mark.parametrize(
    "entry",
    [
        *({CHANNELS_LAST: x} for x in (b"{", b"[]", b'{"inputs": 3}', b'{"outputs": ["gone"]}')),
        {GRAPH: b""},
    ],
)
def test_metadata_that_makes_no_sense_is_set_aside(content, entry, caplog):
    model = parse(content)
    changed = serialize(replace(model, metadata=model.metadata | entry))
    assert ef.verify(networks.residual(), changed, X).sqnr > 25
    assert "Another tool has rewritten" in caplog.text


def test_a_graph_whose_layout_is_not_the_files_is_set_aside():
    config = ef.QuantConfig(target="litert", effort="fast", channels_last=True)
    model = parse(content_of(ef.quantize(residual_network(), normal(2, 3, 16, 16), config=config)))
    assert open_quantized(serialize(model)).plan
    del model.metadata[CHANNELS_LAST]
    assert open_quantized(serialize(model)).plan is None


def test_a_newer_version_is_refused(content):
    with pytest.raises(ef.ModelError, match="format version 2.*Upgrade"):
        open_quantized(with_index(content, version=2))
