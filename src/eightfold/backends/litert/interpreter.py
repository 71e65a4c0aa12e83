"""Runs a .tflite file in LiteRT's interpreter, or in tflite-micro's."""

import hashlib
import importlib.util
import os
import subprocess
import sys
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.backends.litert import trial_run
from eightfold.backends.litert.model import Model
from eightfold.backends.litert.parsing import damaged
from eightfold.errors import import_extra
from eightfold.graph.session import runtime_errors

_ARENA_MARGIN_BYTES = 1 << 20
_TRIAL_SECONDS = 60  # The timeout grows by one second for each megabyte of the file.
_passed_trial_run: set[tuple[bytes, str]] = set()


def litert() -> Any:
    return import_extra("ai_edge_litert.interpreter", "litert", "Running a .tflite file")


def has_micro() -> bool:
    return importlib.util.find_spec("tflite_micro") is not None


def survive(content: bytes, model: Model, name: str) -> None:
    """Run a user's file in another process first, since a damaged one can crash LiteRT."""
    known = hashlib.sha256(content).digest(), model.signature
    # A frozen executable, such as PyInstaller's, has no Python interpreter to start.
    if known in _passed_trial_run or not sys.executable or getattr(sys, "frozen", False):
        return
    arguments = [trial_run.__file__, ascii(model.signature), str(model.envelope.graph_index)]
    seconds = _TRIAL_SECONDS + (len(content) >> 20)
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            input=content,
            capture_output=True,
            timeout=seconds,
            check=False,
        )
    except subprocess.TimeoutExpired:
        raise damaged(name, f"LiteRT does not finish it in {seconds} seconds") from None
    except OSError:  # Subprocesses are unavailable, so the trial run is skipped.
        return
    if done.returncode == trial_run.REFUSED:
        raise damaged(name, done.stdout.decode(errors="replace"))
    if not 0 <= done.returncode <= 255:  # Killed by a signal, or by a Windows exception.
        raise damaged(name, "it crashes LiteRT")
    _passed_trial_run.add(known)


class LiteRtSession:
    """Runs the .tflite bytes `content` on the CPU, for the signature that `model` describes.

    `threads` of 0 means all the cores. Without `xnnpack`, LiteRT's built-in kernels run it.
    With `keeps_all`, `tensors` returns the intermediate values of the last run.
    """

    def __init__(
        self,
        content: bytes,
        model: Model,
        threads: int = 0,
        xnnpack: bool = True,
        keeps_all: bool = False,
    ) -> None:
        module, self._model = litert(), model
        self._has_variables = any(x.is_variable for x in model.tensors())
        resolver = "AUTO" if xnnpack else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
        with runtime_errors(f"LiteRT cannot load {model.file}"), warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".*experimental_preserve_all_tensors")
            self._interpreter = module.Interpreter(
                model_content=content,
                num_threads=threads or os.cpu_count(),
                experimental_op_resolver_type=module.OpResolverType[resolver],
                experimental_preserve_all_tensors=keeps_all,
            )

    def __call__(self, feeds: Mapping[str, Array]) -> list[Array]:
        interpreter, key = self._interpreter, self._model.signature
        with runtime_errors(f"LiteRT cannot run {self._model.file} on this data"):
            if self._has_variables:  # A fused LSTM would go on from the last call's state.
                interpreter.allocate_tensors()
                interpreter.reset_all_variables()
            # The signature runner is not cached, since a live one blocks tensor allocation.
            has_key = key in interpreter.get_signature_list()
            run = interpreter.get_signature_runner(key) if has_key else self._run_without_signature
            results = run(**{name: np.asarray(feeds[name]) for name in self._model.inputs})
            return [results[name] for name in self._model.outputs]

    def tensors(self) -> dict[str, Array]:
        graph, found = self._model.envelope.graph_index, {}
        for detail in self._interpreter.get_tensor_details(graph):
            with suppress(ValueError):  # A tensor that no operator uses has no memory.
                found[detail["name"]] = self._interpreter.get_tensor(detail["index"], graph)
        return found

    def _run_without_signature(self, /, **feeds: Array) -> dict[str, Array]:
        interpreter = self._interpreter
        inputs = list(zip(interpreter.get_input_details(), feeds.values(), strict=True))
        for detail, array in inputs:
            interpreter.resize_tensor_input(detail["index"], array.shape)
        interpreter.allocate_tensors()
        for detail, array in inputs:
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        outputs = (interpreter.get_tensor(x["index"]) for x in interpreter.get_output_details())
        return dict(zip(self._model.outputs, outputs, strict=True))

    def undelegated(self) -> list[int]:
        """The positions of the operators that XNNPACK leaves to the built-in kernels."""
        with runtime_errors(f"LiteRT cannot prepare {self._model.file}"):
            self._interpreter.allocate_tensors()
            # Only this private API lists delegate nodes. They come last, and win in `producers`.
            nodes = self._interpreter._get_ops_details()  # noqa: SLF001
            outputs = self._interpreter.get_output_details()
        producers = {tensor: node for node in nodes for tensor in node["outputs"]}
        waiting, reached = [x["index"] for x in outputs], {}
        for tensor in waiting:
            if (node := producers.get(tensor)) and node["index"] not in reached:
                reached[node["index"]] = node["op_name"]
                waiting += list(node["inputs"])
        return sorted(index for index, kind in reached.items() if kind != "DELEGATE")


def ample_arena(content: bytes, model: Model) -> int:
    """tflite-micro sizes its default arena by the file, which is too small for large images."""
    sizes = (x.dtype.itemsize * np.prod([n or 1 for n in x.shape]) for x in model.tensors())
    return int(sum(sizes)) + 4 * len(content) + _ARENA_MARGIN_BYTES


class MicroSession:
    """Runs the .tflite bytes `content` in `tflite-micro`, on a microcontroller's kernels."""

    def __init__(self, content: bytes, model: Model) -> None:
        runtime = importlib.import_module("tflite_micro.python.tflite_micro.runtime")
        arena, self._model = ample_arena(content, model), model
        with runtime_errors(f"LiteRT for microcontrollers cannot load {model.file}"):
            self._interpreter = runtime.Interpreter.from_bytes(content, arena_size=arena)

    def __call__(self, feeds: Mapping[str, Array]) -> list[Array]:
        with runtime_errors("LiteRT for microcontrollers cannot run the model on this data"):
            for index, name in enumerate(self._model.inputs):
                self._interpreter.set_input(np.asarray(feeds[name], order="C"), index)
            self._interpreter.invoke()
        return [self._interpreter.get_output(i).copy() for i in range(len(self._model.outputs))]
