"""A few `keras.applications`, small. `benchmarks/applications.py` runs one of every family."""

import pytest

from benchmarks.applications import measure, network


@pytest.mark.slow
@pytest.mark.parametrize(("name", "layers"), [("MobileNetV3Small", 54), ("MobileNet", 28)])
def test_float_export_and_a_training_step(name, layers):
    error, verification = measure(*network(name, 32))
    assert error < 1e-4
    assert (verification.integer_kernels, verification.float_kernels) == (layers, 0)
