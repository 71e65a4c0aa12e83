"""Pairing the inputs and outputs of two models."""

import pytest

from eightfold.errors import ModelError
from eightfold.evaluate.ends import End, Ends


def ends(text):
    """`a=4 b=?` are two ends of the shapes (1, 4) and (1, None). `ids` holds integers."""
    pairs = (each.split("=") for each in text.split())
    return [End(name, (1, None if n == "?" else int(n)), name[:3] != "ids") for name, n in pairs]


def paired(inputs, their_inputs, outputs="y=2", their_outputs="y=2"):
    return Ends.between([ends(inputs), ends(outputs)], [ends(their_inputs), ends(their_outputs)])


@pytest.mark.parametrize(
    ("ours", "theirs", "expected"),
    [
        ("a=4 b=4", "b=4 a=4", "a b"),
        ("a=4 b=4", "b_int8=4 a_int8=4", "a_int8 b_int8"),
        ("a=4 b=4", "serving_default_b:0=4 a=4", "a serving_default_b:0"),
        ("a=4 b=8", "p=8 q=4", "q p"),
        ("a=? b=8", "p=8 q=4", "q p"),
        ("a=4 ids=4", "ids_1=4 q=4", "q ids_1"),
        ("input_1=4 input_2=8", "input_2=4 input_3=8", "input_2 input_3"),
    ],
)
def test_inputs_pair_by_name_or_else_by_shape_and_type(ours, theirs, expected):
    assert [*paired(ours, theirs).inputs.values()] == expected.split()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        (("a=4 b=4", "p=4 q=4"), "inputs 'a', 'b' cannot be paired.*'p', 'q'.*same names"),
        (("input_1=4 input_2=4", "input_2=4 input_3=4"), "cannot be paired"),
        (("a=4", "p=4", "y=2 z=2", "u=2 v=2"), "outputs 'y', 'z' cannot be paired"),
        (("a=4", "a_int8=5"), r"not the same model.*\(1, 4\).*\(1, 5\)"),
        (("a=4 b=4", "p=4 q=5"), "not the same model"),
        (("a=4", "a=4 b=8"), "not the same model"),
        (("a=4", "p=4", "y=2", "u=3"), "not the same model.*outputs"),
    ],
)
def test_a_doubtful_pairing_is_an_error(given, message):
    with pytest.raises(ModelError, match=message):
        paired(*given)


def test_outputs_go_in_order_only_with_a_warning():
    by_shape = paired("a=4", "a=4", "y=2 z=3", "u=3 v=2")
    assert by_shape.outputs == [1, 0] and not by_shape.notes
    numbered = paired("a=4", "a=4", "y=2 z=2", "output_1=2 output_0=2")
    assert numbered.outputs == [1, 0] and "'output_0', 'output_1', in that" in numbered.notes[0]
