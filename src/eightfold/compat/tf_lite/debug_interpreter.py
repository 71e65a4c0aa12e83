"""Runs a .tflite debug model, and reads its intermediate tensors and `NumericVerify` probes."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.backends.litert.interpreter import litert
from eightfold.compat.tf_lite.probing import PROBE
from eightfold.graph.session import runtime_errors


@dataclass(frozen=True)
class Probe:
    """One `NumericVerify` operator.

    Attributes:
        name: The name of the probe's output tensor.
        kind: The operator that it measures, such as `CONV_2D`.
        difference: The index of its output, which is the dequantized `codes` minus `reference`.
    """

    name: str
    kind: str
    difference: int
    codes: int
    reference: int
    scale: np.float32
    zero_point: np.int32


class DebugInterpreter:
    """Runs a file's first subgraph on real values, converting any integer inputs and outputs.

    Only the outputs and the probes' differences outlive a run, unless it `keeps_all` tensors.
    """

    def __init__(self, content: bytes, keeps_all: bool = False) -> None:
        module = litert()
        with runtime_errors("LiteRT cannot load the model"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*experimental_preserve_all_tensors")
            self._interpreter = module.Interpreter(
                model_content=content,
                num_threads=os.cpu_count(),
                experimental_preserve_all_tensors=keeps_all,
            )
        self._shapes: list[tuple[int, ...]] | None = None
        # Only private methods give tensor indices. Call them before a delegate adds its nodes.
        nodes = self._interpreter._get_ops_details()  # noqa: SLF001
        kinds = {tensor: node["op_name"] for node in nodes for tensor in node["outputs"]}
        self.probes = [self._probe(node, kinds) for node in nodes if node["op_name"] == PROBE]

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        interpreter = self._interpreter
        with runtime_errors("LiteRT cannot run the model on this data"):
            feeds = list(zip(interpreter.get_input_details(), inputs, strict=True))
            if self._shapes != (shapes := [array.shape for array in inputs]):
                for detail, array in feeds:
                    interpreter.resize_tensor_input(detail["index"], array.shape)
                interpreter.allocate_tensors()
                self._shapes = shapes
            for detail, array in feeds:
                interpreter.set_tensor(detail["index"], _quantize_input(array, detail))
            interpreter.invoke()
        return [_dequantize_output(self[x["index"]], x) for x in interpreter.get_output_details()]

    def __getitem__(self, index: int) -> Array:
        return np.asarray(self._interpreter.get_tensor(index))

    def _probe(self, node: dict[str, Any], kinds: dict[int, str]) -> Probe:
        with runtime_errors(f"The model has a damaged {PROBE} operator"):
            codes, reference = map(int, node["inputs"])
            result, measured = (
                self._interpreter._get_tensor_details(index, subgraph_index=0)  # noqa: SLF001
                for index in (node["outputs"][0], codes)
            )
        scale, zero_point = measured["quantization"]
        qparams = np.float32(scale), np.int32(zero_point)
        return Probe(
            result["name"], kinds.get(codes, ""), result["index"], codes, reference, *qparams
        )


def _quantize_input(values: Array, detail: dict[str, Any]) -> Array:
    scale, zero_point = detail["quantization"]
    if not scale or values.dtype == detail["dtype"]:
        return values
    span = np.iinfo(detail["dtype"])
    codes = np.rint(values / np.float32(scale) + zero_point).clip(span.min, span.max)
    return np.asarray(codes, detail["dtype"])


def _dequantize_output(codes: Array, detail: dict[str, Any]) -> Array:
    scale, zero_point = detail["quantization"]
    if not scale or codes.dtype.kind == "f":
        return codes
    return np.asarray((codes.astype(np.float32) - zero_point) * np.float32(scale))
