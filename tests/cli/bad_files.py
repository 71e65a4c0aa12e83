"""Files that are no models, each with the words that its error must have."""

import pickle
from pathlib import Path

from tests.support import residual_network

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n"


def damaged(damage):
    damage(model := residual_network())
    return model.SerializeToString()


def cut_weights(model):
    model.graph.initializer[0].raw_data = bytes(40)


MODELS = {
    "weights.onnx": (damaged(cut_weights), "'w0' are cut off"),
    "bare.onnx": (
        damaged(lambda m: m.graph.node[4].input.__delitem__(slice(1, 3))),
        "'conv1' lacks",
    ),
    "opset.onnx": (damaged(lambda m: setattr(m.opset_import[0], "version", 99)), "opset 99"),
    "format.onnx": (damaged(lambda m: setattr(m, "ir_version", 99)), "IR version 99"),
    "old.keras": (b"\x89HDF\r\n\x1a\n" + bytes(40), "damaged or cut off"),
    "missing.onnx": (None, "does not exist"),
    "missing.keras": (None, "does not exist"),
    "empty.onnx": (b"", "empty"),
    "cut.onnx": (residual_network().SerializeToString()[:900], "cut off"),
    "cut.keras": (b"PK\x03\x04" + bytes(40), "cut off"),
    "pointer.onnx": (LFS_POINTER, "git lfs pull"),
    "model.tflite": (b"\x1c\0\0\0TFL3" + bytes(40), "cut off or damaged"),
    "model.pt": (pickle.dumps({}), "torch.onnx.export"),
    "model.h5": (b"\x89HDF\r\n\x1a\n" + bytes(40), ".keras"),
}


def files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
