"""Checks that quantizing, and the debugger's ranking, take time in proportion to depth."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx_ir as ir

import eightfold as ef
from eightfold.graph.editing import Editor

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


def cost(path: Path, shape: tuple[int, ...], effort: str) -> float:
    """The seconds that quantizing and saving take."""
    samples = RANDOM.standard_normal((8, *shape), np.float32)
    start = time.perf_counter()
    ef.quantize(path, samples, effort=effort).save(path.with_name("int8.onnx"))
    return time.perf_counter() - start


def time_by_depth(path: Path, depth: int) -> None:
    for block, shape in ((convolutions, (16, 8, 8)), (feed_forward, (16, 64))):
        seconds = []
        for blocks in (2, depth, 10 * depth):  # The first only warms up.
            ir.save(chain(blocks, shape, block), path)
            seconds.append([cost(path, shape, effort) for effort in EFFORTS])
        for effort, _, short, long in zip(EFFORTS, *seconds, strict=True):
            print(f"{block.__name__}, {effort}: {short:.2f} s, {long:.2f} s, {long / short:.1f}x")


def ranking_by_depth(depth: int) -> None:
    shape, seconds = (16, 8, 8), []
    samples = RANDOM.standard_normal((8, *shape), np.float32)
    for blocks in (2, depth, 10 * depth):
        model, config = chain(blocks, shape, convolutions), ef.QuantConfig(effort="fast")
        debugger = ef.QuantizationDebugger(ir.to_proto(model), samples, config=config)
        debugger.run()
        start = time.process_time()
        debugger.ranking()
        seconds.append(time.process_time() - start)
    _, short, long = seconds
    print(f"ranking: {short:.2f} CPU s, {long:.2f} CPU s, {long / short:.1f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--depth", type=int, default=20, help="blocks in the shallower model")
    parser.add_argument("--ranking", action="store_true", help="time the ranking instead")
    options = parser.parse_args()
    if options.ranking:
        ranking_by_depth(options.depth)
        return
    with tempfile.TemporaryDirectory() as folder:
        time_by_depth(Path(folder, "model.onnx"), options.depth)


if __name__ == "__main__":
    main()
