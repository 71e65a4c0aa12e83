"""A target is a table: a new one needs no change to placement."""

from dataclasses import replace

import numpy as np
import pytest

import eightfold as ef
from eightfold.arithmetic import Format
from eightfold.backends import BACKENDS
from eightfold.placement.target import Kernel
from tests.support import Graph, normal, residual_network, run, run_all, sqnr

X = normal(16, 3, 16, 16)


@pytest.fixture
def quantize_for(monkeypatch):
    def quantize(**capabilities):
        backend = BACKENDS["onnxruntime"]
        target = replace(backend.target, name="new", **capabilities)
        monkeypatch.setitem(BACKENDS, "new", replace(backend, target=target))
        return ef.quantize(residual_network(), X, config=ef.QuantConfig(target="new", repair=False))

    return quantize


def test_signed_asymmetric_activations(quantize_for):
    result = quantize_for(activations=(Format(signed=True),))
    zero_point = Graph(result).zero_point("conv2")
    assert (zero_point.dtype, zero_point) == (np.int8, -128)
    assert sqnr(run(residual_network(), X), run_all(result, X, fuse=False)[0]) > 30


def test_a_kernel_decides_its_outputs_quantizer(quantize_for):
    kernels = BACKENDS["onnxruntime"].target.kernels
    assert quantize_for().plan.output_site("logits") is None
    result = quantize_for(kernels=kernels | {"Gemm": Kernel("required", scale=(-51, 204))})
    site = result.plan.output_site("logits")
    assert (site.scale, site.zero_point) == (1, 51)


def test_a_formats_type_follows_its_other_fields():
    assert replace(Format(), bits=16).type == "uint16"
    assert replace(Format(4).packed(), signed=True).type == "int4"
    assert replace(Format(4, signed=True).packed(), bits=8).type == "int8"
