"""What the backends that write Q/DQ ONNX files share."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from eightfold.backends.base import Artifact, Backend
from eightfold.backends.conformance import FileRules, violations
from eightfold.files import PathLike
from eightfold.graph.qdq.emit import emit
from eightfold.graph.qdq.reader import stored_plan
from eightfold.graph.qdq.writer import Encoding
from eightfold.graph.storage import stored_bytes, write_onnx
from eightfold.passes import Draft
from eightfold.placement.target import Kernel, kernels_for

COMPILER_KERNELS = {
    **kernels_for("BatchNormalization Conv ConvTranspose Gemm GlobalAveragePool", Kernel("none")),
    **kernels_for("MatMul Mul ReduceMean", Kernel("none")),
    **kernels_for("Concat MaxPool", Kernel("none", scale="input")),
    "Add": Kernel("none", fuses_branch=True),
    "AveragePool": Kernel("none", takes=lambda pool: "dilations" not in pool.attributes),
}
"""For a runtime that compiles the graph, and fuses what lies between a layer and the next Q."""


@dataclass(frozen=True)
class OnnxBackend(Backend):
    """`encoding` is how the runtime wants Q/DQ written, and `rules` what it accepts."""

    encoding: Encoding
    rules: FileRules
    artifact: type[OnnxArtifact]

    def write(self, draft: Draft) -> Artifact:
        config = draft.config
        model = emit(draft.graph, draft.plan, self.encoding, config.integer_io, config.float16)
        return self.artifact(self, draft.plan, model)

    def read(self, model: ir.Model) -> Artifact:
        return self.artifact(self, stored_plan(model), model)


@dataclass(frozen=True, eq=False)
class OnnxArtifact(Artifact):
    backend: OnnxBackend
    model: ir.Model

    def save(self, path: PathLike) -> None:
        write_onnx(self.model, path)

    def size(self) -> int:
        return stored_bytes(self.model)

    def as_qdq(self) -> ir.Model:
        return self.model

    def violations(self) -> tuple[str, ...]:
        return violations(self.model, self.backend.target, self.backend.rules)
