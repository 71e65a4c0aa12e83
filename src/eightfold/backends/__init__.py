"""Backends: each says what one runtime can do, and writes and runs its files."""

import onnx_ir as ir

from eightfold.backends.base import Artifact, Backend
from eightfold.backends.litert.artifact import MICRO_MARK
from eightfold.backends.litert.backend import LITERT, LITERT_MICRO
from eightfold.backends.litert.lifting import LITERT_FILE
from eightfold.backends.onnxruntime import ONNXRUNTIME, ONNXRUNTIME_AVX2
from eightfold.backends.openvino import OPENVINO
from eightfold.backends.qnn import QNN
from eightfold.backends.tensorrt import TENSORRT
from eightfold.errors import ConfigError, listing
from eightfold.graph.qdq.reader import quantized_node, stored_plan

BACKENDS: dict[str, Backend] = {
    backend.target.name: backend
    for backend in (ONNXRUNTIME, ONNXRUNTIME_AVX2, OPENVINO, TENSORRT, LITERT, LITERT_MICRO, QNN)
}


def is_quantized(model: ir.Model) -> bool:
    """Whether the model has quantized nodes or a stored plan. Some of our forms have no Q/DQ."""
    return bool(quantized_node(model) or stored_plan(model))


def artifact_of(model: ir.Model, target: str | None = None) -> Artifact:
    """Wrap a quantized model for `target`, or else for the runtime its plan or format names."""
    plan, usual = stored_plan(model), _backend_of_format(model)
    backend = backend_named(target or (plan.target if plan else usual.target.name))
    if usual is not ONNXRUNTIME and backend.suffix != usual.suffix:
        raise ConfigError(
            f"The target {target!r} cannot run a .tflite file. Leave the target out, or choose "
            "'litert' or 'litert-micro'."
        )
    return backend.read(model)


def _backend_of_format(model: ir.Model) -> Backend:
    if LITERT_FILE not in model.meta:
        return ONNXRUNTIME
    _, lite = model.meta[LITERT_FILE]
    return LITERT_MICRO if lite.envelope.description.endswith(MICRO_MARK) else LITERT


def backend_named(name: str) -> Backend:
    try:
        return BACKENDS[str(name).strip().lower()]
    except KeyError:
        raise ConfigError(
            f"There is no target {name!r}. Choose from {listing(BACKENDS)}."
        ) from None
