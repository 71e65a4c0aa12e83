"""The base of front ends that translate a file to ONNX and check it against its framework."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from math import prod
from pathlib import Path

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.data import Dataset, InputSpec, Source
from eightfold.errors import EightfoldWarning, ModelError
from eightfold.frontends.base import UsersModel
from eightfold.frontends.onnx import OnnxFrontend
from eightfold.graph.agreement import Comparison, tolerance_of
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.inputs import inputs_of
from eightfold.graph.qdq.reader import quantized_node
from eightfold.graph.randomness import random_nodes
from eightfold.graph.session import Run

ORIGINAL = "original"  # A key of `model.meta`: the `Original` that the model was translated from.

Feeds = Mapping[str, Array]

_BATCHES, _ROWS = 3, 4  # How much of the user's data the translation is checked on.
# Synthetic inputs, in the order tried: a batch size, the length of any other dynamic axis,
# and the range of the values. Odd and even lengths pad and pool differently. The later ones are for
# models that need large images, short texts, long sounds, or values of one sign.
_SYNTHETIC_INPUTS = (
    *((2, 64, -3, 3), (1, 67, 0, 16), (1, 224, -3, 3), (1, 227, 0, 1)),
    *((1, 16, 0, 1), (1, 3, 0, 1), (1, 16000, -1, 1)),
)
_ENOUGH_CALLS = 2
_MOST_FREE_VALUES = 1 << 19  # Caps the product of an input's dynamic sizes, as for 3-D scans.


class Original(ABC):
    """A model's file, loaded by its own framework.

    Attributes:
        file: The file that holds its graph.
        notes: What the user must know of the translation.
        remedy: What the user can do about a step that cannot be translated.
    """

    framework: str
    file: Path
    notes: Sequence[str] = ()
    remedy = (
        "Write that step with other operations or move it out of the model, and save the model "
        "again."
    )

    @abstractmethod
    def run(self, feeds: Feeds) -> list[Array]:
        """Run the original model; outputs are in ONNX order. Raises ModelError on failure."""

    @abstractmethod
    def first_difference(self, feeds: Feeds) -> str | None:
        """Name the first operation or layer whose ONNX result differs from the original's."""

    def differs_only_in_selection(self, feeds: Feeds) -> bool:
        """Whether all agrees but a choice among boxes, which a tie or a rounding error can tip."""
        return False


class TranslatedFrontend(OnnxFrontend):
    """A front end whose `open` returns an ONNX translation, with `meta[ORIGINAL]` set."""

    def to_onnx(self, model: ir.Model, data: Source | None) -> ir.Model:
        _check_translation(model, model, data)
        return model

    def to_graph(self, model: ir.Model, data: Source | None) -> FloatGraph:
        graph = super().to_graph(model, data)
        del graph.model.meta[ORIGINAL]  # Results keep the graph, and must stay picklable.
        _check_translation(graph.model, model, data)
        return graph

    def run(self, model: ir.Model, data: Source | None) -> Run:
        """Run the original; or its graph if it has random ops, which only a graph can fix."""
        original: Original = model.meta[ORIGINAL]
        return super().run(model, data) if random_nodes(model) else original.run

    def users_model(self, model: ir.Model, data: Source | None, graph: ir.Model) -> UsersModel:
        original: Original = model.meta[ORIGINAL]
        reference = None if random_nodes(model) else original.run
        return UsersModel(lambda: reference, lambda data: data, original.notes)


def _check_translation(model: ir.Model, opened: ir.Model, data: Source | None) -> None:
    """Raise unless `model` matches the original of `opened`, on data and on synthetic inputs."""
    if quantized_node(model):  # A quantized file is measured as it is, or refused later.
        return
    original: Original = opened.meta[ORIGINAL]
    # Normalization turns float16 into float32, so take the tolerance from the opened model.
    check, specs = _TranslationCheck(model, original, tolerance_of(opened)), inputs_of(model)
    if data:
        for batch in islice(Dataset(data, specs), _BATCHES):
            rows = batch.feeds if batch.axes.fixed_size else batch.rows(0, _ROWS).feeds
            check.compare(rows, check.ours(rows), original.run(rows), "your data")
    compared = 0
    for feeds in made_up_calls(specs):
        try:
            # ONNX Runtime goes first: it refuses the sizes that would crash Paddle.
            actual, expected = check.ours(feeds), original.run(feeds)
        except ModelError:
            continue
        if not any(y.dtype.kind == "f" and np.isnan(y).any() for y in (*actual, *expected)):
            check.compare(feeds, actual, expected, "made-up inputs")
            compared += 1
        if compared == _ENOUGH_CALLS:
            break
    if not compared and not data:
        check.explain_no_comparison(specs)


def made_up_calls(specs: Sequence[InputSpec]) -> Iterator[Feeds]:
    """Yield seeded synthetic feeds of various sizes. A model may reject some of them."""
    random = np.random.default_rng(0)
    for rows, length, low, high in _SYNTHETIC_INPUTS:
        feeds = {}
        for spec in specs:
            declared = (None, None) if spec.shape is None else spec.shape
            free = {axis: length if axis else rows for axis, n in enumerate(declared) if n is None}
            if prod(free.values()) <= _MOST_FREE_VALUES:
                shape = [free.get(axis, n or 0) for axis, n in enumerate(declared)]
                feeds[spec.name] = _cast_random_values(random.uniform(low, high, shape), spec.dtype)
        if len(feeds) == len(specs):
            yield feeds


def _cast_random_values(drawn: Array, dtype: np.dtype[np.generic]) -> Array:
    """Cast random values to `dtype`. Integers may be ids, so they are made non-negative."""
    if dtype.kind in "biuO":
        drawn = np.abs(np.round(drawn)).astype(int)
    return np.asarray(np.asarray(drawn).astype(str) if dtype.kind == "O" else drawn, dtype)


class _TranslationCheck:
    def __init__(self, model: ir.Model, original: Original, tolerance: float) -> None:
        self._original = original
        self._noisy = _dependent_output_indices(random_nodes(model), model)
        try:
            self._comparison = Comparison(model, tolerance)
        except ModelError as cause:
            raise self._translation_error(cause) from cause

    def ours(self, feeds: Feeds) -> list[Array]:
        try:
            return self._comparison.session(feeds)
        except ModelError as cause:
            raise self._translation_error(cause) from cause

    def compare(self, feeds: Feeds, actual: list[Array], expected: list[Array], what: str) -> None:
        for at, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            if at in self._noisy or self._comparison.agrees(feeds, at, ours, theirs):
                continue
            where = None
            with suppress(Exception):  # A failure to locate the mismatch must not hide it.
                if self._original.differs_only_in_selection(feeds):
                    return
                where = self._original.first_difference(feeds)
            raise ModelError(
                f"On {what} of shape { {name: x.shape for name, x in feeds.items()} }, the ONNX "
                f"form of {self._original.file} differs from {self._original.framework} in the "
                f"output {self._comparison.session.outputs[at]!r}"
                f"{f', from {where} on' if where else ''}. {self._original.remedy}"
            )

    def explain_no_comparison(self, specs: Sequence[InputSpec]) -> None:
        """Raise if only the translation fails on fully known shapes; else warn of no check."""
        if all(spec.shape is not None and None not in spec.shape[1:] for spec in specs):
            for feeds in made_up_calls(specs):
                try:
                    expected = self._original.run(feeds)
                except ModelError:
                    continue
                self.compare(feeds, self.ours(feeds), expected, "made-up inputs")
                return
        warnings.warn(
            f"{self._original.file} refuses made-up inputs, so its ONNX form has not been compared "
            f"with {self._original.framework}. Pass `data`, or use `verify`.",
            EightfoldWarning,
            stacklevel=2,
        )

    def _translation_error(self, cause: ModelError) -> ModelError:
        return ModelError(
            f"The ONNX form of {self._original.file} fails. {str(cause).strip()}\nCheck that the "
            f"file is whole and that any data suits it. {self._original.remedy}"
        )


def _dependent_output_indices(nodes: list[ir.Node], model: ir.Model) -> set[int]:
    """The indices of the model outputs that depend on these nodes."""
    if not nodes:
        return set()
    if any(node.graph is not model.graph for node in nodes):
        return set(range(len(model.graph.outputs)))
    reached = set(nodes)
    for node in model.graph:
        # A branch or a loop may read any earlier value.
        has_body = any(x.type == ir.AttributeType.GRAPH for x in node.attributes.values())
        if has_body or reached.intersection(node.predecessors()):
            reached.add(node)
    return {at for at, y in enumerate(model.graph.outputs) if y.producer() in reached}
