"""Time at ten times the depth, and peak memory on a model over 2 GB."""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir

import eightfold as ef
from benchmarks import measuring
from benchmarks.page import Row
from eightfold.graph.editing import Editor

WIDTH, LAYERS = 4096, 33  # 2.2 GB of weights.
EFFORTS = ("fast", "default", "high")
RANDOM = np.random.default_rng(0)


def chain(depth: int, shape: tuple[int, ...], block) -> ir.Model:
    value = ir.val("x", ir.DataType.FLOAT, ["N", *shape])
    editor = Editor(ir.Graph([value], [], nodes=[], opset_imports={"": 17}, name="chain"))
    for _ in range(depth):
        value = editor.add("Add", [value, block(editor, value, shape)], "sum")
    value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(["N", *shape])
    editor.graph.outputs.append(value)
    return ir.Model(editor.graph, ir_version=9)


def convolutions(editor: Editor, x: ir.Value, shape: tuple[int, ...]) -> ir.Value:
    for _ in range(2):
        kernel = 0.02 * RANDOM.standard_normal((shape[0], shape[0], 3, 3), np.float32)
        x = editor.add("Conv", [x, editor.constant("w", kernel)], "conv", pads=[1, 1, 1, 1])
        x = editor.add("Relu", [x], "relu")
    return x


def feed_forward(editor: Editor, x: ir.Value, shape: tuple[int, ...]) -> ir.Value:
    """Its normalization makes outlier channels, so that every block is smoothed."""
    width = shape[-1]
    gamma = np.where(np.arange(width) % 16, 1, 30).astype(np.float32)
    x = editor.add("LayerNormalization", [x, editor.constant("gamma", gamma)], "norm")
    matrix = RANDOM.standard_normal((width, width), np.float32) / (width * gamma[:, None])
    x = editor.add("MatMul", [x, editor.constant("w", matrix)], "product")
    return editor.add("Add", [x, editor.constant("b", np.zeros(width, np.float32))], "biased")


def costs(model: ir.Model, shape: tuple[int, ...]) -> dict[str, float]:
    """The seconds that each effort takes, and the debugger's ranking."""
    proto, samples = ir.to_proto(model), RANDOM.standard_normal((8, *shape), np.float32)
    jobs = {effort: partial(ef.quantize, proto, samples, effort=effort) for effort in EFFORTS}
    debugger = ef.QuantizationDebugger(proto, samples, config=ef.QuantConfig(effort="fast"))
    debugger.run()
    jobs["ranking"] = debugger.ranking
    return {name: measuring.seconds(job) for name, job in jobs.items()}


def depth(data: Path) -> Iterator[Row]:
    for block, shape in ((convolutions, (16, 8, 8)), (feed_forward, (16, 64))):
        # The first only warms up.
        _, short, long = (costs(chain(blocks, shape, block), shape) for blocks in (2, 10, 100))
        yield {"Blocks": block.__name__} | {x: f"{long[x] / short[x]:.1f}" for x in short}


def write_model(path: Path) -> None:
    """Residual MatMuls. Each weight is made only when it is written."""

    def weight(seed: int) -> ir.Value:
        def make():
            uniform = np.random.default_rng(seed).random((WIDTH, WIDTH), np.float32)
            return ir.tensor((uniform - 0.5) * np.float32(WIDTH**-0.5))

        lazy = ir.LazyTensor(make, ir.DataType.FLOAT, ir.Shape([WIDTH, WIDTH]))
        return ir.Value(name=f"w{seed}", const_value=lazy)

    tape = ir.tape.Tape()
    x = source = ir.val("x", ir.DataType.FLOAT, ["N", WIDTH])
    weights = [weight(seed) for seed in range(LAYERS)]
    for value in weights:
        x = tape.op("Add", [x, tape.op("Tanh", [tape.op("MatMul", [x, value])])])
    x.name, x.type, x.shape = "y", source.type, source.shape
    graph = ir.Graph([source], [x], nodes=tape.nodes, initializers=weights, opset_imports={"": 17})
    graph.name = "large"
    ir.save(ir.Model(graph, ir_version=9), path, external_data="float.onnx.data")


def peak_bytes(folder: str, command: str) -> int:
    arguments = [sys.executable, "-m", "eightfold.cli", *command.split(), "--data", "x.npy"]
    process = subprocess.Popen(arguments, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_maxrss * 1024


def large_model(data: Path) -> Iterator[Row]:
    commands = {
        "quantize": "float.onnx -o int8.onnx",
        "verify": "float.onnx int8.onnx",
        "debug": "float.onnx int8.onnx",
    }
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder, "float.onnx"))
        np.save(Path(folder, "x.npy"), RANDOM.standard_normal((16, WIDTH), "f"))
        size = Path(folder, "float.onnx.data").stat().st_size
        yield {
            f"`{name}`": f"{peak_bytes(folder, f'{name} {files}') / size:.2f}"
            for name, files in commands.items()
        }
