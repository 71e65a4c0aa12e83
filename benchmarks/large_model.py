"""Peak memory of each command on a model over 2 GB with external data, as a share of its size."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx_ir as ir

WIDTH = 4096


def write_model(path: Path, layers: int) -> None:
    """Residual MatMuls. Each weight is made only when it is written."""

    def weight(seed: int) -> ir.Value:
        def make():
            uniform = np.random.default_rng(seed).random((WIDTH, WIDTH), np.float32)
            return ir.tensor((uniform - 0.5) * np.float32(WIDTH**-0.5))

        lazy = ir.LazyTensor(make, ir.DataType.FLOAT, ir.Shape([WIDTH, WIDTH]))
        return ir.Value(name=f"w{seed}", const_value=lazy)

    tape = ir.tape.Tape()
    x = source = ir.val("x", ir.DataType.FLOAT, ["N", WIDTH])
    weights = [weight(seed) for seed in range(layers)]
    for value in weights:
        x = tape.op("Add", [x, tape.op("Tanh", [tape.op("MatMul", [x, value])])])
    x.name, x.type, x.shape = "y", source.type, source.shape
    graph = ir.Graph([source], [x], nodes=tape.nodes, initializers=weights, opset_imports={"": 17})
    graph.name = "large"
    ir.save(ir.Model(graph, ir_version=9), path, external_data="float.onnx.data")


def peak_of(folder: str, command: str) -> tuple[int, float]:
    start = time.perf_counter()
    arguments = [sys.executable, "-m", "eightfold.cli", *command.split(), "--data", "x.npy"]
    process = subprocess.Popen(arguments, cwd=folder, stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, command
    return usage.ru_maxrss * 1024, time.perf_counter() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=33)
    layers = parser.parse_args().layers
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder, "float.onnx"), layers)
        np.save(Path(folder, "x.npy"), np.random.default_rng(0).standard_normal((16, WIDTH), "f"))
        size = Path(folder, "float.onnx.data").stat().st_size
        print(f"The model holds {size / 1e9:.2f} GB of weights.")
        for command in (
            "quantize float.onnx -o int8.onnx",
            "verify float.onnx int8.onnx",
            "debug float.onnx int8.onnx",
        ):
            peak, seconds = peak_of(folder, command)
            print(
                f"{command.split()[0]}: {peak / size:.2f} times its size, {seconds:.0f} s",
                flush=True,
            )
