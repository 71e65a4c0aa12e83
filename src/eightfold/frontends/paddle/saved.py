"""The front end for Paddle's saved inference models, as `paddle.jit.save` writes them."""

import json
import re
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
from eightfold.frontends.onnx import OnnxFrontend
from eightfold.frontends.paddle import import_paddle
from eightfold.frontends.paddle.lowering import POSITION, lower, operators_of
from eightfold.graph.editing import name_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.session import Run
from eightfold.graph.storage import GIVEN_BYTES, SOURCE_FILES

_PROGRAM, _WEIGHTS, _OLD_PROGRAM = ".json", ".pdiparams", ".pdmodel"
_SUFFIXES = (_PROGRAM, _WEIGHTS, _OLD_PROGRAM)
_SAVED = "paddle model"  # A key of `model.meta`.
_HEADER_BYTES = 20  # Before each tensor. It ends with the length of the description that follows.
_AGAIN = "Save the model again with paddle.jit.save."
_PARAMETER = re.compile(r"(.+)\.[wb]_\d+")  # It starts with its layer's `full_name()`.


def is_paddle_model(path: Path) -> bool:
    """Whether `path` is one of a saved model's files, their prefix, or their folder."""
    try:
        if path.is_dir():
            return bool(_prefixes(path)) and not any(path.glob("saved_model.pb*"))
        if path.suffix in (_WEIGHTS, _OLD_PROGRAM):
            return True
        if path.suffix == _PROGRAM:
            return path.with_suffix(_WEIGHTS).exists() or _is_program(path)
        return not path.exists() and _is_prefix(path)
    except OSError:
        return False


def _is_program(path: Path) -> bool:
    try:
        return b'"magic":"pir"' in read_head(path, ModelError).replace(b" ", b"")
    except ModelError:
        return False


def _file(prefix: Path, suffix: str) -> Path:
    return Path(f"{prefix}{suffix}")


def _is_prefix(path: Path) -> bool:
    is_there = any(_file(path, suffix).exists() for suffix in (_WEIGHTS, _OLD_PROGRAM))
    return is_there or _is_program(_file(path, _PROGRAM))


def _prefixes(folder: Path) -> list[Path]:
    stems = {file.with_suffix("") for file in folder.iterdir() if file.suffix in _SUFFIXES}
    return sorted(filter(_is_prefix, stems))


def _prefix_of(path: Path) -> Path:
    if not path.is_dir():
        return path.with_suffix("") if path.suffix in _SUFFIXES else path
    first, *others = _prefixes(path)
    if others:
        names = listing(prefix.name for prefix in (first, *others))
        raise ModelError(f"{path} holds several Paddle models: {names}. Pass one, such as {first}.")
    return first


class SavedPaddleFrontend(OnnxFrontend):
    """Once lowered, the model is ONNX in all but how it runs."""

    def open(self, model: Any, trust: bool = False) -> ir.Model:
        saved = _Saved(_prefix_of(Path(model).absolute()))
        paths = [op.attrs().get("struct_name", "/") for op in operators_of(saved.program)]

        def where(position: int) -> str:
            path = paths[position].strip("/")
            return f"the layer {path!r}" if path else "the model's own `forward`"

        opened = lower(saved.program, saved.inputs, saved.outputs, saved.parameters(), where)
        counts: Counter[str] = Counter()
        for node in opened.graph:
            name = paths[node.meta[POSITION]] + node.op_type
            node.name = f"{name}_{counts[name]}" if counts[name] else name
            counts[name] += 1
        size = sum(file.stat().st_size for file in saved.files)
        opened.meta.update({SOURCE_FILES: saved.files, GIVEN_BYTES: size, _SAVED: saved})
        return opened

    def to_graph(self, model: ir.Model, data: Source | None) -> FloatGraph:
        """A layer also answers to its class, and if it has weights, to its `full_name()`."""
        graph, owners = super().to_graph(model, data), _owners(model)

        def named(chain: tuple[Scope, ...]) -> tuple[Scope, ...]:
            *blocks, own = chain
            return (*(_as_layer(block, owners) for block in blocks), own)

        graph.scopes = {name: named(chain) for name, chain in graph.scopes.items()}
        graph.layers = [named(chain) for chain in graph.layers]
        return graph

    def run(self, model: ir.Model, data: Source | None) -> Run:
        saved: _Saved = model.meta[_SAVED]
        return saved.run


def _owners(model: ir.Model) -> dict[str, str]:
    """For each layer's path, the name that Paddle gave it, if its weights agree on one."""
    found: dict[str, set[str]] = {}
    for name, value in model.graph.initializers.items():
        if match := _PARAMETER.fullmatch(name):
            for node in value.consumers():
                found.setdefault(name_of(node).rpartition("/")[0], set()).add(match[1])
    return {path: names.pop() for path, names in found.items() if len(names) == 1}


def _as_layer(block: Scope, owners: Mapping[str, str]) -> Scope:
    names = (*block.names, owners[block.path]) if block.path in owners else block.names
    return replace(block, names=names, types=(re.sub(r"_\d+$", "", block.path.split("/")[-1]),))


class _Saved:
    """A program and its weights, in a scope of their own."""

    def __init__(self, prefix: Path) -> None:
        program, weights = _file(prefix, _PROGRAM), _file(prefix, _WEIGHTS)
        if not program.exists() and (old := _file(prefix, _OLD_PROGRAM)).exists():
            raise ModelError(
                f"{old} has the format of Paddle 2. Build the layer in Paddle 3 and save it with "
                "paddle.jit.save, which writes JSON, or export this file with paddle2onnx."
            )
        self.files = [program, weights] if _has_weights(program) else [program]
        for file in self.files:
            read_head(file, ModelError)
        self._paddle = paddle = import_paddle()
        self._scope = paddle.static.Scope()
        try:
            with self._static():
                self._executor = paddle.static.Executor(paddle.CPUPlace())
                loaded = paddle.static.load_inference_model(str(prefix), self._executor)
            if weights in self.files:
                self._check_weights(loaded[0], weights)
        except Exception as cause:  # Paddle's errors share no narrower base.
            raise ModelError(
                f"Paddle cannot load {prefix}: {weights.name} is cut off or belongs to another "
                f"model, or a newer Paddle wrote {program.name}. {_AGAIN}"
            ) from cause
        self.program, _, fetched = loaded
        ops = operators_of(self.program)
        feeds = [op for op in ops if op.name() in ("pd_op.data", "pd_op.feed")]
        self.inputs = {op.attrs()["name"]: op.result(0) for op in feeds}
        names = [op.attrs()["name"] for op in ops if op.name() == "pd_op.fetch"]
        self.outputs = dict(zip(names, fetched, strict=True))
        if not self.outputs:
            raise ModelError(f"{program} has no outputs, so it is no inference model. {_AGAIN}")

    @contextmanager
    def _static(self) -> Iterator[None]:
        from paddle.base.framework import _dygraph_guard

        with _dygraph_guard(None), self._paddle.static.scope_guard(self._scope):
            yield

    def _check_weights(self, program: Any, file: Path) -> None:
        """Paddle takes any shapes, and does not notice that the last tensor is cut off."""
        ops = [op for op in program.global_block().ops if op.name() == "builtin.parameter"]
        wanted = {op.attrs()["parameter_name"]: op.result(0) for op in ops}
        end = 0
        with file.open("rb") as content:
            for name in sorted(name for name, value in wanted.items() if value.persistable):
                array = np.asarray(self._scope.find_var(name).get_tensor())
                if list(array.shape) != list(wanted[name].shape):
                    raise ValueError(f"{name} has the shape {array.shape}")
                content.seek(end + _HEADER_BYTES - 4)
                end += _HEADER_BYTES + int.from_bytes(content.read(4), "little") + array.nbytes
        if end != file.stat().st_size:
            raise ValueError(f"The weights take {end} bytes")

    def parameters(self) -> dict[str, Array]:
        names = [op.attrs().get("parameter_name") for op in self.program.global_block().ops]
        found = {name: self._scope.find_var(name) for name in names if name}
        return {name: np.array(held.get_tensor()) for name, held in found.items() if held}

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        with self._static():
            return list(self._executor.run(self.program, dict(feeds), [*self.outputs.values()]))


def _has_weights(path: Path) -> bool:
    """Also checks the file, which Paddle would read without doing so."""
    read_head(path, ModelError)
    try:
        ops = json.loads(path.read_bytes())["program"]["regions"][0]["blocks"][0]["ops"]
        return any(op["#"] == "p" for op in ops)
    except (ValueError, LookupError, TypeError, RecursionError) as cause:
        raise ModelError(f"{path} is not a Paddle program, or is cut off. {_AGAIN}") from cause
