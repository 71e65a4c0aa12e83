"""x86 without VNNI adds pairs of uint8 x int8 products in 16 bits, which can saturate."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from eightfold.errors import ModelError
from eightfold.graph.session import UNFUSED, Session

_PROBE = """<ir_version: 9, opset_import: ["": 17]>
probe (uint8[4, 64] x, int8[64, 16] w) => (int32[4, 16] y) { y = MatMulInteger(x, w) }"""


@functools.cache
def cpu_saturates() -> bool:
    """Found by multiplying the largest codes, which is surer than the CPU's flags."""
    feeds = {"x": np.full((4, 64), 255, np.uint8), "w": np.full((64, 16), 127, np.int8)}
    (sums,) = Session(ir.from_onnx_text(_PROBE), threads=1).run(feeds)
    return bool((sums != 64 * 255 * 127).any())


def exact_session(model: ir.Model) -> Session:
    """The model on slower kernels, which cannot saturate."""
    try:
        return Session(model, settings={"session.x64quantprecision": "1"})
    except ModelError:  # That mode cannot load tied weights.
        return Session(model, settings=UNFUSED)
