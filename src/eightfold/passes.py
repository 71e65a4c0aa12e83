"""`Draft` and `Pass`, and the record of the passes' rewrites, which travels in the file."""

import base64
import json
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.calibration.collect import Calibration
from eightfold.config.settings import Settings
from eightfold.errors import ModelError, check_version
from eightfold.graph.editing import Editor, name_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.placement.target import Target
from eightfold.plan import Plan
from eightfold.statistics import Statistics

FORMAT_VERSION = 2
METADATA_KEY = "eightfold.rewrites"

Step = tuple[str, dict[str, Any]]
"""A rewrite's name and its arguments. Arrays are stored as float16."""


@dataclass(frozen=True)
class Draft:
    """The untouched `source`, and the `graph` that `plan` and `statistics` describe."""

    source: FloatGraph
    graph: FloatGraph
    plan: Plan
    config: Settings
    target: Target
    statistics: Statistics = field(default_factory=partial(Statistics, ""))


Pass = Callable[[Draft, Calibration], Draft]
"""It may edit the draft's graph in place. It keeps the nodes' names, and the model's function up to
quantization error. It returns a draft whose plan and statistics fit the graph again."""


def run_passes(passes: Iterable[Pass], draft: Draft, calibration: Calibration) -> Draft:
    """Run the passes in order, on a copy of the draft's graph."""
    draft = replace(draft, graph=draft.graph.copy())
    for each in passes:
        draft = each(draft, calibration)
    return draft


class Rewriter(Editor):
    """An editor that notes each rewrite. `finish` adds the notes to the model's metadata."""

    def __init__(self, graph: FloatGraph) -> None:
        super().__init__(graph.graph)
        self.nodes = {name_of(node): node for node in graph.graph}
        self._model, self._gains = graph.model, graph.gains
        self._steps: list[Step] = []

    def node(self, *arguments: Any, **attributes: Any) -> ir.Node:
        node = super().node(*arguments, **attributes)
        self.nodes[name_of(node)] = node
        return node

    def note(self, rewrite: str, **arguments: Any) -> None:
        self._steps.append((rewrite, arguments))

    def note_gain(self, kind: str, items: Iterable[ir.Node | ir.Value], gain: Array) -> None:
        """Add to the graph's `gains`, which training starts from."""
        for name in map(name_of, items):
            self._gains[kind, name] = self._gains.get((kind, name), 1) * gain

    def finish(self) -> None:
        if self._steps:
            document = {"version": FORMAT_VERSION, "steps": steps_of(self._model) + self._steps}
            text = json.dumps(document, separators=(",", ":"), default=_packed)
            self._model.metadata_props[METADATA_KEY] = text
            super().finish()


def steps_of(model: ir.Model) -> list[Step]:
    if METADATA_KEY not in model.metadata_props:
        return []
    document = json.loads(model.metadata_props[METADATA_KEY], object_hook=_unpacked)
    check_version(document["version"], FORMAT_VERSION, "The record of rewrites", ModelError)
    return [(rewrite, arguments) for rewrite, arguments in document["steps"]]


def recordable(array: Array) -> Array:
    """The nearest values that the record holds exactly."""
    largest = float(np.finfo(np.float16).max)
    return np.clip(array, -largest, largest).astype(np.float16).astype(np.float32)


def derive(value: ir.Value, change: Callable[[Array], Array]) -> None:
    """Change a constant for all its readers. It is computed when read, so no copy is kept."""
    old = value.const_value
    assert old is not None
    value.const_value = ir.LazyTensor(
        lambda: ir.tensor(change(old.numpy())),
        old.dtype,
        ir.Shape(old.shape.numpy()),
        name=value.name,
    )


def _packed(array: Array) -> dict[str, str]:
    return {"float16": base64.b64encode(array.astype("<f2").tobytes()).decode()}


def _unpacked(entry: dict[str, Any]) -> Any:
    if "float16" not in entry:
        return entry
    return np.frombuffer(base64.b64decode(entry["float16"]), "<f2").astype(np.float32)
