"""The front end for Paddle's saved inference models, in the formats of Paddle 3 and Paddle 2."""

import json
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.config.rules import Scope
from eightfold.data import Source
from eightfold.errors import ModelError, listing
from eightfold.files import read_head
from eightfold.frontends.paddle import import_paddle, old_format
from eightfold.frontends.paddle.lowering import (
    POSITION,
    SUPPRESSIONS,
    CannotLower,
    kind_of,
    lower,
    operators_of,
)
from eightfold.frontends.paddle.weights_file import require_shapes, tensor_shapes
from eightfold.frontends.rehearsal import rehearse
from eightfold.frontends.translated import ORIGINAL, Feeds, Original, TranslatedFrontend
from eightfold.graph.agreement import Comparison, agree
from eightfold.graph.editing import name_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.session import Session
from eightfold.graph.storage import GIVEN_BYTES, SOURCE_FILES

_PROGRAM, _WEIGHTS, _OLD_PROGRAM = ".json", ".pdiparams", ".pdmodel"
_SUFFIXES = (_PROGRAM, _WEIGHTS, _OLD_PROGRAM)
_ADVICE = "Copy or download its files again, or save the model again with paddle.jit.save."
_PARAMETER = re.compile(r"(.+)\.[wb]_\d+")  # A parameter's name starts with its layer's name.


def is_paddle_model(path: Path) -> bool:
    """Whether `path` is one of a saved model's files, their prefix, or their folder."""
    try:
        if path.is_dir():
            return bool(_model_prefixes_in(path)) and not any(path.glob("saved_model.pb*"))
        if path.suffix in (_WEIGHTS, _OLD_PROGRAM):
            return True
        if path.suffix == _PROGRAM:
            return path.with_suffix(_WEIGHTS).exists() or _is_program_file(path)
        return not path.exists() and _is_model_prefix(path)
    except OSError:
        return False


def _is_program_file(path: Path) -> bool:
    try:
        return b'"magic":"pir"' in read_head(path, ModelError).replace(b" ", b"")
    except ModelError:
        return False


def _path_with_suffix(prefix: Path, suffix: str) -> Path:
    return Path(f"{prefix}{suffix}")


def _is_model_prefix(path: Path) -> bool:
    is_there = any(_path_with_suffix(path, suffix).exists() for suffix in (_WEIGHTS, _OLD_PROGRAM))
    return is_there or _is_program_file(_path_with_suffix(path, _PROGRAM))


def _model_prefixes_in(folder: Path) -> list[Path]:
    stems = {file.with_suffix("") for file in folder.iterdir() if file.suffix in _SUFFIXES}
    return sorted(filter(_is_model_prefix, stems))


def _model_prefix_of(path: Path) -> Path:
    if not path.is_dir():
        return path.with_suffix("") if path.suffix in _SUFFIXES else path
    first, *others = _model_prefixes_in(path)
    if others:
        names = listing(prefix.name for prefix in (first, *others))
        raise ModelError(f"{path} holds several Paddle models: {names}. Pass one, such as {first}.")
    return first


class SavedPaddleFrontend(TranslatedFrontend):
    """Opens a saved Paddle model as ONNX, and runs the original in Paddle as the reference."""

    def open(self, model: Any, trust: bool = False) -> ir.Model:
        prefix = _model_prefix_of(Path(model).absolute())
        program, *weights = _validated_model_files(prefix)
        import_paddle()
        if end := rehearse("paddle", _try_load_and_convert, [str(prefix)], [program], weights):
            raise ModelError(
                f"Paddle {end} as it reads or runs {program}, so that is damaged. {_ADVICE}"
            )
        return _load_as_onnx(prefix)

    def to_graph(self, model: ir.Model, data: Source | None) -> FloatGraph:
        """The float graph, in which rules also match a layer's class and its `full_name()`."""
        graph, owners = super().to_graph(model, data), _layer_full_names(model)

        def named(chain: tuple[Scope, ...]) -> tuple[Scope, ...]:
            *blocks, own = chain
            return (*(_add_layer_name_and_type(block, owners) for block in blocks), own)

        graph.scopes = {name: named(chain) for name, chain in graph.scopes.items()}
        graph.layers = [named(chain) for chain in graph.layers]
        return graph


def _load_as_onnx(prefix: Path) -> ir.Model:
    saved = _SavedProgram(prefix)
    opened = saved.lowered(saved.inputs, saved.outputs)
    counts: Counter[str] = Counter()
    for node in opened.graph:
        name = saved.paths[node.meta[POSITION]] + node.op_type
        node.name = f"{name}_{counts[name]}" if counts[name] else name
        counts[name] += 1
    size = sum(file.stat().st_size for file in saved.files)
    opened.meta.update({SOURCE_FILES: saved.files, GIVEN_BYTES: size, ORIGINAL: saved})
    return opened


def _try_load_and_convert(prefix: str) -> None:
    """Load, convert and run a model, so that `rehearse` can detect a crash or a hang."""
    SavedPaddleFrontend().to_onnx(_load_as_onnx(Path(prefix)), None)


def _layer_full_names(model: ir.Model) -> dict[str, str]:
    """Map each layer's path to its Paddle `full_name()`, as read from its weights' names."""
    found: dict[str, set[str]] = {}
    for name, value in model.graph.initializers.items():
        if match := _PARAMETER.fullmatch(name):
            for node in value.consumers():
                found.setdefault(name_of(node).rpartition("/")[0], set()).add(match[1])
    return {path: names.pop() for path, names in found.items() if len(names) == 1}


def _add_layer_name_and_type(block: Scope, owners: Mapping[str, str]) -> Scope:
    names = (*block.names, owners[block.path]) if block.path in owners else block.names
    return replace(block, names=names, types=(re.sub(r"_\d+$", "", block.path.split("/")[-1]),))


def _validated_model_files(prefix: Path) -> list[Path]:
    """The paths of the program and any weights file, validated since Paddle does not do so."""
    program, weights = _path_with_suffix(prefix, _PROGRAM), _path_with_suffix(prefix, _WEIGHTS)
    if not program.exists() and (old := _path_with_suffix(prefix, _OLD_PROGRAM)).exists():
        read_head(program := old, ModelError)
    if not (weights.exists() if program.suffix == _OLD_PROGRAM else _has_weights(program)):
        return [program]
    tensor_shapes(weights)
    return [program, weights]


class _SavedProgram(Original):
    """A Paddle program and its weights, in a private scope. `paths` has each operator's layer."""

    framework = "Paddle"

    def __init__(self, prefix: Path) -> None:
        self._prefix, self.files = prefix, _validated_model_files(prefix)
        self.file, weights = self.files[0], _path_with_suffix(prefix, _WEIGHTS)
        self._is_old = self.file.suffix == _OLD_PROGRAM
        self.remedy = _remedy(self.file)
        self._paddle = paddle = import_paddle()
        self._scope = paddle.static.Scope()
        try:
            with self._static_mode_scope():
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
                f"Paddle, or {weights.name} is cut off or belongs to another model. {_ADVICE}"
            ) from cause
        if not self.outputs:
            raise ModelError(f"{self.file} has no outputs, so it is no inference model. {_ADVICE}")

    @contextmanager
    def _static_mode_scope(self) -> Iterator[None]:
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
                f"{self.remedy}"
            ) from None
        except ModelError as cause:
            raise ModelError(f"{self.file}: {cause}") from cause
        except Exception as cause:  # Lowerings fail in any way on a malformed operator.
            raise ModelError(
                f"{self.file} is damaged, or has an operator in a form that Eightfold does not "
                f"know ({cause!r}). {_ADVICE}"
            ) from cause

    def _layer_at(self, position: int) -> str:
        path = self.paths[position].strip("/")
        return f"the layer {path!r}" if path else "the model's own `forward`"

    def run(self, feeds: Feeds) -> list[Array]:
        return self.fetch(feeds, [*self.outputs.values()])

    def fetch(self, feeds: Feeds, values: list[Any]) -> list[Array]:
        try:
            with self._static_mode_scope():
                return list(self._executor.run(self.program, dict(feeds), values))
        except Exception as cause:  # Paddle's errors share no narrower base.
            reason = " ".join(str(cause).split())
            raise ModelError(f"Paddle cannot run {self.file} on this data: {reason}") from cause

    def _without_fetches(self) -> "_SavedProgram":
        """A copy from which inner tensors can be fetched."""
        fresh = _SavedProgram(self._prefix)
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
        comparison = Comparison(fresh.lowered(fresh.inputs | after, compared))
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


def _remedy(file: Path) -> str:
    """What someone can do who has the files of a model, and not its code."""
    arguments = ["--model_dir", str(file.parent), "--model_filename", file.name]
    arguments += ["--params_filename", file.with_suffix(_WEIGHTS).name, "--save_file", "model.onnx"]
    return (
        "Convert the model with Paddle's own exporter, which knows other operators, and pass the "
        f"ONNX file:\n    pip install paddle2onnx\n    paddle2onnx {shlex.join(arguments)}\n"
        "Or save the part before that step as a model of its own, as the manual's page on Paddle "
        "shows under 'Missing operators'."
    )


def _has_weights(path: Path) -> bool:
    read_head(path, ModelError)
    try:
        ops = json.loads(path.read_bytes())["program"]["regions"][0]["blocks"][0]["ops"]
        return any(op["#"] == "p" for op in ops)
    except (ValueError, LookupError, TypeError, RecursionError) as cause:
        raise ModelError(f"{path} is not a Paddle program, or is cut off. {_ADVICE}") from cause
