"""The models and samples that the manual's examples take for granted."""

from pathlib import Path

import numpy as np
import onnx
from onnx.numpy_helper import from_array
from PIL import Image

from tests.support import normal, residual_network, run
from tests.support.keras_models import small_cnn


def write_files():
    """Into the working directory."""
    model, test = residual_network(), normal(64, 3, 16, 16, seed=1)
    onnx.save(model, "model.onnx")
    small_cnn().save("model.keras")
    np.save("calibration.npy", normal(64, 3, 16, 16))
    np.savez("test.npz", x=test, labels=run(model, test).argmax(axis=1))
    np.save("images.npy", normal(64, 16, 16, 3))
    np.save("labels.npy", np.arange(64) % 10)
    cell = """cell (float[N, 40] frame, float[N, 32] state) => (float[N, 32] next_state) {
        a = MatMul(frame, w)  b = MatMul(state, u)  c = Add(a, b)  next_state = Tanh(c) }"""
    streaming = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 17]> {cell}')
    for name, rows in (("w", 40), ("u", 32)):
        streaming.graph.initializer.append(from_array(normal(rows, 32) / 8, name))
    onnx.save(streaming, "streaming.onnx")
    np.save("clips.npy", normal(4, 50, 1, 40))
    Path("photos").mkdir()
    for index, pixels in enumerate(np.random.default_rng(0).integers(0, 256, (8, 24, 32, 3), "u1")):
        Image.fromarray(pixels).save(f"photos/{index}.jpg")
