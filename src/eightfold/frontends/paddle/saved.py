"""The front end for Paddle's saved inference models, in the formats of Paddle 3 and Paddle 2."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from eightfold.config.rules import Scope
from eightfold.data import Source
from eightfold.errors import ModelError, listing
from eightfold.files import read_head
from eightfold.frontends.paddle import import_paddle
from eightfold.frontends.paddle.lowering import (
    POSITION,
)
from eightfold.frontends.paddle.saved_program import (
    ADVICE,
    OLD_PROGRAM,
    PROGRAM,
    WEIGHTS,
    SavedProgram,
    validated_files,
    with_suffix,
)
from eightfold.frontends.rehearsal import rehearse
from eightfold.frontends.translated import ORIGINAL, TranslatedFrontend
from eightfold.graph.editing import name_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.storage import GIVEN_BYTES, SOURCE_FILES

_SUFFIXES = (PROGRAM, WEIGHTS, OLD_PROGRAM)
_PARAMETER = re.compile(r"(.+)\.[wb]_\d+")  # A parameter's name starts with its layer's name.


def is_paddle_model(path: Path) -> bool:
    """Whether `path` is one of a saved model's files, their prefix, or their folder."""
    try:
        if path.is_dir():
            return bool(_model_prefixes_in(path)) and not any(path.glob("saved_model.pb*"))
        if path.suffix in (WEIGHTS, OLD_PROGRAM):
            return True
        if path.suffix == PROGRAM:
            return path.with_suffix(WEIGHTS).exists() or _is_program_file(path)
        return not path.exists() and _is_model_prefix(path)
    except OSError:
        return False


def _is_program_file(path: Path) -> bool:
    try:
        return b'"magic":"pir"' in read_head(path, ModelError).replace(b" ", b"")
    except ModelError:
        return False


def _is_model_prefix(path: Path) -> bool:
    is_there = any(with_suffix(path, suffix).exists() for suffix in (WEIGHTS, OLD_PROGRAM))
    return is_there or _is_program_file(with_suffix(path, PROGRAM))


def _model_prefixes_in(folder: Path) -> list[Path]:
    stems = {file.with_suffix("") for file in folder.iterdir() if file.suffix in _SUFFIXES}
    return sorted(filter(_is_model_prefix, stems))


def model_prefix_of(path: Path) -> Path:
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
        prefix = model_prefix_of(Path(model).absolute())
        program, *weights = validated_files(prefix)
        import_paddle()
        if end := rehearse("paddle", _try_load_and_convert, [str(prefix)], [program], weights):
            raise ModelError(
                f"Paddle {end} as it reads or runs {program}, so that is damaged. {ADVICE}"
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
    saved = SavedProgram(prefix)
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
