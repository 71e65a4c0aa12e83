"""Parsing: what a file may hold, and what is said of one that is damaged or beyond us."""

import zlib
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pytest

from eightfold.backends.litert import parsing
from eightfold.backends.litert.lifting import lift
from eightfold.backends.litert.model import Operator, Tensor
from eightfold.backends.litert.parsing import parse
from eightfold.backends.litert.schema import schema
from eightfold.backends.litert.serializing import serialize
from eightfold.errors import ModelError
from tests.frontends.tflite.edits import NET, RESULT, WHOLE, changing, edited, kernel
from tests.frontends.tflite.nets import Net


def test_a_file_gives_back_what_was_written():
    model = replace(NET.model(RESULT), metadata={"eightfold.note": b"\xff"})
    model.operators[1] = replace(model.operators[1], name="/features/0/Conv")
    found = parse(serialize(model))
    assert [x.name for x in found.operators] == [x.name for x in model.operators]
    assert found.metadata == model.metadata
    assert found.operators[1].options.items() >= model.operators[1].options.items()
    for ours, theirs in zip(found.tensors(), model.tensors(), strict=True):
        assert (ours.name, ours.dtype, ours.shape) == (theirs.name, theirs.dtype, theirs.shape)
        assert np.array_equal(ours.data, theirs.data)


def test_an_odd_number_of_int4_codes_is_unpacked():
    n = Net((1,))
    codes = n.codes(n.weights(3, 5), highest=7)
    found = parse(n.content(n("DEQUANTIZE", codes, dtype="f4"))).operators[0].inputs[0]
    assert found.is_packed and found.quantization == codes.quantization
    assert np.array_equal(found.data, codes.data) and codes.data.min() < 0


def test_weights_may_follow_the_flatbuffer():
    weights, start = NET.operators[1].inputs[1].data, 2 * len(WHOLE)
    move = changing(
        lambda *both: both[0].buffers[kernel(*both).buffer],
        data=None,
        offset=start,
        size=weights.nbytes,
    )
    content = edited(move).ljust(start, b"\0") + weights.tobytes()
    assert np.array_equal(parse(content).operators[1].inputs[1].data, weights)
    with pytest.raises(ModelError, match="cut off"):
        parse(content[:-1])


def test_without_a_signature_the_ends_have_their_tensors_names():
    model = parse(edited(changing(lambda file, _: file, signatureDefs=None)))
    assert [*model.inputs, *model.outputs] == ["input", "head"]


@pytest.mark.parametrize(
    ("keys", "wanted", "taken"),
    [
        (["a", "serving_default"], None, "serving_default"),
        (["a", "b"], None, "a"),
        ("ab", "b", "b"),
    ],
)
def test_one_of_several_signatures_is_taken(keys, wanted, taken):
    def sign(file, graph):
        ends = [[schema().TensorMapT(f"{key}_in", graph.inputs[0])] for key in keys]
        file.signatureDefs = list(map(schema().SignatureDefT, ends, [[], []], keys))

    model = parse(content := edited(sign), signature=wanted)
    assert (model.signature, list(model.inputs)) == (taken, [f"{taken}_in"])
    with pytest.raises(ModelError, match="no signature 'c'. It has: 'a'"):
        parse(content, signature="c")


def scales(count):
    return schema().QuantizationParametersT(scale=[1.0] * count)


DAMAGE = {
    "has 864 bytes, but its shape": changing(kernel, shape=[2**31 - 1] * 4),
    "has the shape": changing(kernel, shape=[-8, 3, 3, -3]),
    "number 999 of its .* Buffers": changing(kernel, buffer=999),
    "number -2 of its .* Tensors": changing(lambda _, x: x.operators[0], inputs=[-2]),
    "number 77 of its .* OperatorCodes": changing(lambda _, x: x.operators[0], opcodeIndex=77),
    "5 scales": changing(kernel, type=9, shape=[8, 3, 3, 12], quantization=scales(5)),
    "beyond its own end": changing(lambda x, _: x.buffers[1], data=None, offset=8, size=2**62),
    "no outputs": changing(lambda _, x: x, outputs=[]),
    "schema version 4": changing(lambda x, _: x, version=4),
    "a padding is 9": changing(lambda _, x: x.operators[1].builtinOptions, padding=9),
    "the sparse tensor .* cannot be read": changing(
        kernel, sparsity=schema().SparsityParametersT()
    ),
    "has the type COMPLEX128": changing(kernel, type=11),
    "cannot be unpacked": changing(lambda x, _: x.metadata[0], buffer=1),
    "nothing before it makes the tensor 'pool'": lambda _, x: x.operators.reverse(),
    "'CONV_2D' .* 'stem' .* lacks input 1": changing(lambda _, x: x.operators[1], inputs=[0]),
    "stride is 0": changing(lambda _, x: x.operators[1].builtinOptions, strideW=0),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_damage_is_named(message):
    with pytest.raises(ModelError, match=message):
        lift(parse(edited(DAMAGE[message])))


def test_a_foreign_or_cut_off_file_is_named():
    with pytest.raises(ModelError, match="m.bin is not a .tflite file"):
        parse(b"\x08\x09 some ONNX", "m.bin")
    for length in range(8, len(WHOLE) - 16, 97):
        with pytest.raises(ModelError, match="cut off"):
            parse(WHOLE[:length])


def test_metadata_may_not_unpack_without_end(monkeypatch):
    monkeypatch.setattr(parsing, "_MAX_METADATA", 1 << 20)
    packed = list(zlib.compress(bytes(2 << 20)))
    with pytest.raises(ModelError, match="unpacks to over 1 MB"):
        parse(edited(changing(lambda x, _: x.buffers[x.metadata[0].buffer], data=packed)))


def test_a_file_may_not_point_to_one_list_over_and_over():
    class Shared:
        place = None

        def Pack(self, builder):
            self.place = self.place or schema().OperatorT(0, [0] * 500, [0]).Pack(builder)
            return self.place

    with pytest.raises(ModelError, match="longer than the file itself"):
        parse(edited(changing(lambda _, x: x, operators=[Shared()] * 500)))


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("FlexErf", "Flex delegate.*SELECT_TF_OPS"),
        ("MyGate", "a custom operator, with no layer before it"),
        ("NumericVerify", "get_nondebug_quantized_model"),
        ("IF", "control flow"),
        ("SVDF", "not among those"),
    ],
)
def test_an_operator_beyond_us_is_parsed_and_then_refused_by_name(kind, words):
    model, result = NET.model(RESULT), Tensor("odd", RESULT.dtype, RESULT.shape)
    model.operators.append(Operator(kind, [RESULT], [result]))
    parsed = parse(serialize(replace(model, outputs={"y": result})))
    with pytest.raises(ModelError, match=f"'{kind}' that makes the tensor 'odd' .*{words}"):
        lift(parsed)


def test_changed_bytes_give_only_our_own_errors():
    random, lifted = np.random.default_rng(0), 0
    for _ in range(200):
        content = np.frombuffer(WHOLE, np.uint8).copy()
        content[random.integers(8, len(WHOLE), 3)] = random.choice([0, 1, 2, 127, 255], 3)
        with suppress(ModelError):
            lifted += bool(lift(parse(content.tobytes())))
    assert 20 < lifted < 180
