"""A seeded share of the `onnx` package's operator cases. `benchmarks/operators.py` runs all."""

import random
from functools import cache

import numpy as np
import pytest

from eightfold.backends import BACKENDS
from tests.support.operator_cases import NEAR, REFUSED, WRONG, collect, judged, modules, outcome

SLOW_TO_GENERATE = ("lppool", "maxpool")
MODULES, CASES = 36, 10


@cache
def some_cases():
    """Those of each module together, so that no operator with many cases takes all the turns."""
    names = random.Random(0).sample([x for x in modules() if x not in SLOW_TO_GENERATE], MODULES)
    return [cases for name in names if (cases := collect([name])[0])]


@pytest.mark.slow
@pytest.mark.parametrize(
    "target", [pytest.param(x, marks=[pytest.mark.extras] * (x == "openvino")) for x in BACKENDS]
)
def test_each_case_runs_near_float_or_is_refused(target):
    r = random.Random(target)
    cases = map(r.choice, r.sample(some_cases(), CASES))
    found = {case.name: outcome(case, target) for case in cases}
    assert not {name: x for name, x in found.items() if x[0] not in (NEAR, REFUSED)}
    assert any(kind == NEAR for kind, _ in found.values())


@pytest.mark.parametrize("name", ["test_relu", "test_floor"])
def test_a_wrong_result_is_not_taken_for_near(name):
    (case,) = (x for x in collect([name.removeprefix("test_")])[0] if x.name == name)
    (y,) = case.expected
    assert judged(case, [y])[0] == NEAR
    for wrong in ([y / 2], [y[::-1]], [y[1:]], [y * np.nan], [y, y]):
        assert judged(case, wrong)[0] == WRONG
