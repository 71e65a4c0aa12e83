"""A saved Paddle model, loaded and run by Paddle itself."""

import json
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.errors import ModelError
from eightfold.files import read_head
from eightfold.frontends.paddle import import_paddle, old_format
from eightfold.frontends.paddle.lowering import (
    SUPPRESSIONS,
    CannotLower,
    kind_of,
    lower,
    operators_of,
)
from eightfold.frontends.paddle.weights_file import require_shapes, tensor_shapes
from eightfold.frontends.translated import Feeds, Original
from eightfold.graph.agreement import Comparison, agree
from eightfold.graph.session import Session
from eightfold.graph.simplify import normalized

PROGRAM, WEIGHTS, OLD_PROGRAM = ".json", ".pdiparams", ".pdmodel"
ADVICE = "Copy or download its files again, or save the model again with paddle.jit.save."


def with_suffix(prefix: Path, suffix: str) -> Path:
    return Path(f"{prefix}{suffix}")


def validated_files(prefix: Path) -> list[Path]:
    """The paths of the program and any weights file, validated since Paddle does not do so."""
    program, weights = with_suffix(prefix, PROGRAM), with_suffix(prefix, WEIGHTS)
    if not program.exists() and (old := with_suffix(prefix, OLD_PROGRAM)).exists():
        read_head(program := old, ModelError)
    if not (weights.exists() if program.suffix == OLD_PROGRAM else _has_weights(program)):
        return [program]
    tensor_shapes(weights)
    return [program, weights]


class SavedProgram(Original):
    """A Paddle program and its weights, in a private scope. `paths` has each operator's layer."""

    framework = "Paddle"

    def __init__(self, prefix: Path) -> None:
        self._prefix, self.files = prefix, validated_files(prefix)
        self.file, weights = self.files[0], with_suffix(prefix, WEIGHTS)
        self._is_old = self.file.suffix == OLD_PROGRAM
        self.remedy = (
            "To quantize what comes before that step and run the rest in Paddle, cut the model in "
            f"two at its layer:\n    {self._split_command} LAYER"
        )
        self._paddle = paddle = import_paddle()
        self._scope = paddle.static.Scope()
        try:
            with self.static_mode():
                self._executor = paddle.static.Executor(paddle.CPUPlace())
                self.program = self._load(weights)
            ops = operators_of(self.program)
            self.inputs = {name: op.result(0) for name, op in _ends(ops, "data", "feed")}
            self.outputs = {name: op.operand_source(0) for name, op in _ends(ops, "fetch")}
            self.paths = [
                old_format.layer_path(op) if self._is_old else op.attrs().get("struct_name", "/")
                for op in ops
            ]
        except ModelError:
            raise
        except Exception as cause:  # Paddle's errors share no narrower base.
            raise ModelError(
                f"Paddle cannot load {prefix}: {self.file.name} is damaged or comes from a newer "
                f"Paddle, or {weights.name} is cut off or belongs to another model. {ADVICE}"
            ) from cause
        if not self.outputs:
            raise ModelError(f"{self.file} has no outputs, so it is no inference model. {ADVICE}")

    @property
    def _split_command(self) -> str:
        return f"python -m eightfold.frontends.paddle.split {shlex.quote(str(self.file))} parts"

    @contextmanager
    def static_mode(self) -> Iterator[None]:
        from paddle.base.framework import _dygraph_guard

        with _dygraph_guard(None), self._paddle.static.scope_guard(self._scope):
            yield

    def _load(self, weights: Path) -> Any:
        if self._is_old:
            return old_format.load(self.file, weights, self._scope)
        program, _, _ = self._paddle.static.load_inference_model(str(self._prefix), self._executor)
        if weights in self.files:
            ops = [op for op in program.global_block().ops if op.name() == "builtin.parameter"]
            values = {op.attrs()["parameter_name"]: op.result(0) for op in ops}
            require_shapes(weights, {name: x.shape for name, x in values.items() if x.persistable})
        return program

    def parameters(self) -> dict[str, Array]:
        names = [op.attrs().get("parameter_name") for op in self.program.global_block().ops]
        found = {name: self._scope.find_var(name) for name in names if name}
        return {name: np.array(held.get_tensor()) for name, held in found.items() if held}

    def lowered(self, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> ir.Model:
        try:
            return lower(self.program, inputs, outputs, self.parameters(), self._layer_at)
        except CannotLower as cause:
            raise ModelError(
                f"{self.file} has operators that Eightfold cannot convert:{cause.reasons}\n"
                "To quantize what comes before them and run the rest in Paddle, cut the model in "
                f"two:\n    {self._split_command}\nOr pass an ONNX export of the model, if "
                "paddle2onnx can make one or its publisher has one."
            ) from cause
        except ModelError as cause:
            raise ModelError(f"{self.file}: {cause}") from cause
        except Exception as cause:  # Lowerings fail in any way on a malformed operator.
            raise ModelError(
                f"{self.file} is damaged, or has an operator in a form that Eightfold does not "
                f"know ({cause!r}). {ADVICE}"
            ) from cause

    def _layer_at(self, position: int) -> str:
        path = self.paths[position].strip("/")
        return f"the layer {path!r}" if path else "the model's own `forward`"

    def run(self, feeds: Feeds) -> list[Array]:
        return self.fetch(feeds, [*self.outputs.values()])

    def fetch(self, feeds: Feeds, values: list[Any]) -> list[Array]:
        try:
            with self.static_mode():
                return list(self._executor.run(self.program, dict(feeds), values))
        except Exception as cause:  # Paddle's errors share no narrower base.
            reason = " ".join(str(cause).split())
            raise ModelError(f"Paddle cannot run {self.file} on this data: {reason}") from cause

    def _without_fetches(self) -> "SavedProgram":
        """A copy from which inner tensors can be fetched."""
        fresh = SavedProgram(self._prefix)
        block = fresh.program.global_block()
        for op in [op for op in block.ops if op.name() == "pd_op.fetch"]:
            block.remove_op(op)
        return fresh

    def differs_only_in_selection(self, feeds: Feeds) -> bool:
        """Compare all that comes before each NMS, and all that follows from Paddle's own choice."""
        fresh = self._without_fetches()
        ops = [op for op in operators_of(fresh.program) if kind_of(op) in SUPPRESSIONS]
        if not ops:
            return False
        before = {f"before {x.hash()}": x for op in ops for x in op.operands_source()[:2]}
        after = {f"after {x.hash()}": x for op in ops for x in op.results() if x.initialized()}
        compared = before | fresh.outputs
        values = fresh.fetch(feeds, [*after.values(), *compared.values()])
        feeds, expected = {**feeds, **dict(zip(after, values, strict=False))}, values[len(after) :]
        comparison = Comparison(normalized(fresh.lowered(fresh.inputs | after, compared)))
        pairs = enumerate(zip(comparison.session(feeds), expected, strict=True))
        return all(comparison.agrees(feeds, at, ours, theirs) for at, (ours, theirs) in pairs)

    def first_difference(self, feeds: Feeds) -> str | None:
        return self._without_fetches().first_differing_layer(feeds)

    def first_differing_layer(self, feeds: Feeds) -> str | None:
        """Compare only each layer's last tensor, since a lowering may fuse the earlier ones."""
        ops, ends = operators_of(self.program), dict[str, int]()
        for position, op in enumerate(ops):
            if op.num_results() and op.num_operands() and op.result(0).is_dense_tensor_type():
                ends[self.paths[position]] = position
        positions = sorted(ends.values())
        values = {f"probe {position}": ops[position].result(0) for position in positions}
        actual = Session(self.lowered(self.inputs, values))(feeds)
        expected = self.fetch(feeds, [*values.values()])
        for position, ours, theirs in zip(positions, actual, expected, strict=True):
            if not agree(ours, theirs):
                return self._layer_at(position)
        return None


def _ends(ops: list[Any], *kinds: str) -> list[tuple[str, Any]]:
    """The names and operators of a program's inputs or outputs, in the order of its signature."""
    found = sorted(
        (op for op in ops if kind_of(op) in kinds), key=lambda x: x.attrs().get("col", 0)
    )
    return [(op.attrs()["name"], op) for op in found]


def _has_weights(path: Path) -> bool:
    read_head(path, ModelError)
    try:
        ops = json.loads(path.read_bytes())["program"]["regions"][0]["blocks"][0]["ops"]
        return any(op["#"] == "p" for op in ops)
    except (ValueError, LookupError, TypeError, RecursionError) as cause:
        raise ModelError(f"{path} is not a Paddle program, or is cut off. {ADVICE}") from cause
