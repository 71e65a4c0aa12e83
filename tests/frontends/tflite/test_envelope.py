"""A result takes its .tflite source's place: the same ends, metadata and packed files."""

import io
import struct
import zipfile
from dataclasses import replace

import flatbuffers
import numpy as np
import pytest

import eightfold as ef
from eightfold.backends.litert import interpreter as sessions, lifting
from eightfold.backends.litert.parsing import parse
from eightfold.backends.litert.schema import schema
from eightfold.compat import tf_lite
from eightfold.errors import ModelError
from tests.frontends.tflite.edits import changing, edited, kernel
from tests.frontends.tflite.nets import WINDOW, Net, classifier
from tests.support import normal, sqnr
from tests.support.litert import content_of, interpreter, run_lite

NET, RESULT = classifier()
X, LABELS = normal(128, 8, 8, 3), b"cat\ndog\n" * 20


def flat(fields, identifier=None):
    """A flatbuffer: a dict by position is a table, and a list is a vector of tables."""
    builder = flatbuffers.Builder()

    def add(value):
        if isinstance(value, str):
            return builder.CreateString(value)
        if isinstance(value, np.ndarray):
            return builder.CreateNumpyVector(value)
        if isinstance(value, list):
            places = [add(each) for each in value]
            builder.StartVector(4, len(places), 4)
            for place in reversed(places):
                builder.PrependUOffsetTRelative(place)
            return builder.EndVector()
        places = {at: add(each) for at, each in value.items()}
        builder.StartObject(max(places) + 1)
        for at, place in places.items():
            builder.PrependUOffsetTRelativeSlot(at, place, 0)
        return builder.EndObject()

    builder.Finish(add(fields), identifier)
    return bytes(builder.Output())


def task_metadata(low, high):
    stats = {0: np.array([high], "f4"), 1: np.array([low], "f4")}
    return flat({0: "Pets", 3: [{2: [{0: "image", 5: stats}], 3: [{0: "scores"}]}]}, b"M001")


ENTRIES = {
    "TFLITE_METADATA": task_metadata(-1, 1),
    "min_runtime_version": b"1.5.0".ljust(16, b"\0"),
    "CONVERSION_METADATA": flat({0: {0: "2.9.1"}, 1: {0: np.array([1001], "i4")}}),
    "OfflineMemoryAllocation": struct.pack("<4i", 1, 0, 1, 0),
    "the app's own": b"\x00\xff",
}


def dressed(entries=ENTRIES):
    def edit(file, graph):
        file.description, graph.name, file.metadata = "Pets", "net", []
        file.signatureDefs[0].signatureKey = "classify"
        for name, entry in entries.items():
            file.metadata.append(schema().MetadataT(name, len(file.buffers)))
            file.buffers.append(schema().BufferT(np.frombuffer(entry, "u1")))

    stream = io.BytesIO(edited(edit))
    with zipfile.ZipFile(stream, "a") as archive:
        archive.writestr("labels.txt", LABELS)
        archive.writestr("vocabulary.txt", LABELS * 2, zipfile.ZIP_DEFLATED)
    return stream.getvalue()


SOURCE = dressed()


def entries_of(content):
    file = schema().ModelT.InitFromPackedBuf(content)
    return {x.name.decode(): bytes(file.buffers[x.buffer].data) for x in file.metadata}


def interface_of(content):
    file = schema().ModelT.InitFromPackedBuf(content)
    graph, loaded = file.subgraphs[0], interpreter(content)
    ends = [
        (x["name"], x["dtype"], x["shape"].tolist(), x["shape_signature"].tolist())
        for x in (*loaded.get_input_details(), *loaded.get_output_details())
    ]
    return file.description, graph.name, ends, loaded.get_signature_list()


WAYS = {
    "quantize": lambda: content_of(ef.quantize(SOURCE, X, target="litert")),
    "tune": lambda: content_of(ef.tune(SOURCE, X, min_sqnr=25, target="litert")),
    "debugger": lambda: ef.QuantizationDebugger(
        SOURCE, X, target="litert"
    ).get_nondebug_quantized_model(),
}


@pytest.mark.parametrize("way", WAYS)
def test_a_result_keeps_what_apps_read(way):
    made = WAYS[way]()
    assert interface_of(made) == interface_of(SOURCE)
    assert sqnr(run_lite(SOURCE, X)["y"], run_lite(made, X)["y"]) > 25
    with zipfile.ZipFile(io.BytesIO(made)) as archive:
        files = [(x.filename, x.compress_type, archive.read(x)) for x in archive.infolist()]
    assert files == [("labels.txt", 0, LABELS), ("vocabulary.txt", 8, LABELS * 2)]
    entries = entries_of(made)
    assert all(entries[name] == ENTRIES[name] for name in ("TFLITE_METADATA", "the app's own"))
    assert entries["min_runtime_version"] == b"2.14.0".ljust(16, b"\0")
    assert "OfflineMemoryAllocation" not in entries
    record = entries["CONVERSION_METADATA"]
    assert b"2.9.1" in record and struct.pack("<2i", 1, 1003) in record
    assert ef.verify(SOURCE, made, X).float_bytes == len(SOURCE)


def test_the_limits_of_an_integer_input_become_codes():
    config = ef.QuantConfig(target="litert", integer_io=True)
    made = content_of(ef.quantize(SOURCE, X, config=config))
    scale, zero_point = interpreter(made).get_input_details()[0]["quantization"]
    limits = (round(x / scale) + zero_point for x in (-1, 1))
    assert entries_of(made)["TFLITE_METADATA"] == task_metadata(*limits)


def test_ends_keep_their_order_and_their_first_sizes():
    n = Net((2, 6, 8, 4), dynamic=[0, 1])
    first = n.conv(n.x, name="zebra")
    second = n("ARG_MAX", n.conv(first, name="inner"), 3, dtype="i8", outputType=4, name="apple")

    def edit(file, graph):
        file.signatureDefs[0].outputs.reverse()
        graph.tensors[graph.inputs[0]].shape = [2, 6, 8, 4]

    source = edited(edit, n.content(first, second))
    made = content_of(ef.quantize(source, normal(8, 6, 8, 4), target="litert", effort="fast"))
    assert interface_of(made) == interface_of(source)
    listed = schema().ModelT.InitFromPackedBuf(made).signatureDefs[0].outputs
    assert [x.name for x in listed] == [b"y1", b"y"]


def test_a_detectors_scores_near_zero_keep_their_sign():
    n = Net((1, 8, 8, 4))
    x = n.conv(n.x, 8, fusedActivationFunction="RELU")
    # As in a real detector, the background's logits are far below zero.
    weights, bias = -np.abs(normal(2, 1, 1, 8, scale=0.3)), np.array([1, -300], "f4")
    logits = n("CONV_2D", x, weights, bias, name="scores", **WINDOW)
    source, data = n.content(n("RESHAPE", logits, [1, 128, 1])), normal(32, 8, 8, 4)
    result = ef.quantize(source, data, target="litert")
    expected, found = (run_lite(model, data[:1])["y"] for model in (source, result))
    assert np.abs(found - expected).max() < 0.1 and "'scores'" in result.check.repairs[0]


def test_a_misread_layer_is_named(monkeypatch):
    n = Net((1, 6, 8, 4))
    x = n("ADD", n.conv(n.x), n.conv(n.x), name="sum")
    source = n.content(n.conv(x, name="head"))
    monkeypatch.setitem(
        lifting._LIFTS, "ADD", lambda b, x: lifting.OPERATORS["SUB"](b, replace(x, kind="SUB"))
    )
    for data, config in ((normal(4, 6, 8, 4), None), (None, ef.QuantConfig(activation=None))):
        with pytest.raises(ModelError, match=r"the layer 'sum' \(ADD\) otherwise than LiteRT"):
            ef.quantize(source, data, config=config)


def test_an_onnx_result_is_verified_against_litert(monkeypatch):
    result, run = ef.quantize(SOURCE, X), sessions.LiteRtSession.__call__
    assert result.verify(X).sqnr > 25
    monkeypatch.setattr(sessions.LiteRtSession, "__call__", lambda *x: [2 * run(*x)[0]])
    assert result.verify(X).sqnr == pytest.approx(6, abs=0.5)
    assert ef.verify(SOURCE, result, X).sqnr == pytest.approx(6, abs=0.5)


DAMAGED = {
    "packed files cannot be read .*not a zip": SOURCE[:-30],
    "packed files cannot be read .*CRC": SOURCE.replace(b"cat\n", b"rat\n", 1),
    "'TFLITE_METADATA' cannot be read": dressed({"TFLITE_METADATA": task_metadata(0, 1)[:40]}),
    "has the shape": edited(changing(lambda _, x: x.tensors[x.inputs[0]], shape=[1 << 20] * 4)),
    "stride is 0": edited(changing(lambda _, x: x.operators[1].builtinOptions, strideW=0)),
    "LiteRT cannot load it": edited(changing(lambda x, _: x.operatorCodes[1], version=99)),
    "of its .* Buffers": edited(changing(kernel, buffer=999)),
}


@pytest.mark.parametrize("message", DAMAGED)
def test_a_damaged_file_is_named(tmp_path, message):
    (path := tmp_path / "broken.tflite").write_bytes(DAMAGED[message])
    for use in (lambda: ef.quantize(path, X), lambda: ef.verify(SOURCE, path, X)):
        with pytest.raises(ModelError, match=f"broken.tflite.*{message}"):
            use()


def test_a_file_that_crashes_litert_is_an_error(tmp_path):
    n = Net((1, 512))
    parts = n("SPLIT", 1, n.x, dtype=["f4"] * 4, numSplits=4)
    damage = changing(lambda _, x: x.operators[0].builtinOptions, numSplits=0)
    (path := tmp_path / "broken.tflite").write_bytes(edited(damage, n.content(*parts)))
    with pytest.raises(ModelError, match="broken.tflite is cut off or damaged"):
        tf_lite.QuantizationDebugger(path)


def test_weights_may_look_like_an_archive():
    n = Net((1, 4))
    weights = np.frombuffer(b"PK\x05\x06" + bytes(60), "f4").reshape(4, 4)
    assert parse(n.content(n("FULLY_CONNECTED", n.x, weights, None))).envelope.packed is None
