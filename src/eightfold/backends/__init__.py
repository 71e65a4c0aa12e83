"""Backends: each says what one runtime can do, and writes and runs its files."""

from eightfold.backends.base import Backend
from eightfold.backends.onnxruntime import ONNXRUNTIME, ONNXRUNTIME_AVX2
from eightfold.backends.openvino import OPENVINO
from eightfold.backends.tensorrt import TENSORRT
from eightfold.errors import ConfigError, listing

BACKENDS: dict[str, Backend] = {
    backend.target.name: backend for backend in (ONNXRUNTIME, ONNXRUNTIME_AVX2, OPENVINO, TENSORRT)
}


def backend_named(name: str) -> Backend:
    try:
        return BACKENDS[str(name).strip().lower()]
    except KeyError:
        raise ConfigError(
            f"There is no target {name!r}. Choose from {listing(BACKENDS)}."
        ) from None
