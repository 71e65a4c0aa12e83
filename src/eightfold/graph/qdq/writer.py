"""What the parts of the emitter share: the graph being written, and its stored constants."""

from __future__ import annotations

import hashlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.graph.editing import Editor, name_of, values_by_name
from eightfold.plan import Plan, Site, Status


@dataclass(frozen=True)
class Encoding:
    """How a runtime wants things written.

    Attributes:
        integer_bias: Biases as int32 behind a DQ, rather than as floats.
        clip_codes: Narrow activations as a Clip between Q and DQ, rather than before Q.
        guard_float: A one-input Sum before float layers, so that the runtime leaves them float.
        normalize_by_conv: An integer BatchNormalization as a depthwise convolution of one tap.
    """

    integer_bias: bool = False
    clip_codes: bool = False
    guard_float: bool = False
    normalize_by_conv: bool = False


class Writer(Editor):
    """An editor that knows the plan. `stored_as` names the constants of each site's parameters."""

    def __init__(self, graph: ir.Graph, plan: Plan, encoding: Encoding) -> None:
        super().__init__(graph)
        self.plan, self.encoding = plan, encoding
        self.nodes = {name_of(node): node for node in graph}
        self.values = values_by_name(graph)
        self.layers = {layer.name: layer for layer in plan.layers}
        self.stored_as: dict[str, tuple[str, str]] = {}
        self._shared: dict[bytes, ir.Value] = {}

    def status(self, node: ir.Node) -> Status | None:
        layer = self.layers.get(name_of(node))
        return layer.status if layer else None

    def store(
        self, name: str, array: Any, dtype: ir.DataType | None = None, private_to: str = ""
    ) -> ir.Value:
        """Equal constants are stored once, which also keeps shared weights tied."""
        array = np.asarray(array, order="C")
        digest = hashlib.sha256(f"{array.dtype}{array.shape}{dtype}{private_to}".encode())
        digest.update(array.reshape(-1).view(np.uint8).data)
        if (key := digest.digest()) not in self._shared:
            self._shared[key] = self.constant(name, array.astype(dtype.numpy()) if dtype else array)
        return self._shared[key]

    def qparams(self, site: Site) -> tuple[ir.Value, ir.Value]:
        """The constants that hold the site's scale and zero point."""
        scale, zero_point = site.qparams
        # The runtime's exact x86 mode rewrites a weight's zero point, and fails on a shared one.
        private = site.tensor if site.kind == "weight" else ""
        values = (
            self.store(f"{site.group or site.tensor}/scale", scale),
            self.store(f"{private}/zero".lstrip("/"), zero_point, private_to=private),
        )
        self.stored_as[site.name] = name_of(values[0]), name_of(values[1])
        return values
