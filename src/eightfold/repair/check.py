"""The check: runs an artifact in its runtime, and compares that with its plan and its source."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice

import numpy as np
import onnx_ir as ir

from eightfold.analysis.class_scores import Share
from eightfold.analysis.metrics import Fidelity, is_numeric
from eightfold.analysis.prediction import predictor
from eightfold.arithmetic import Array
from eightfold.backends.base import LAYER_OPERATORS, Artifact, Backend
from eightfold.calibration.masks import Masks, Padding
from eightfold.data import Batch, Dataset
from eightfold.errors import MissingExtraError, ModelError, listing
from eightfold.graph.editing import name_of
from eightfold.graph.input_uses import dims_of
from eightfold.graph.randomness import repeatable
from eightfold.graph.session import Run, Session
from eightfold.graph.storage import weight_bytes
from eightfold.graph.weights import PRODUCTS, Weights
from eightfold.placement.operators import OPERATORS, Role

POOR_DB = 17.0
"""Speech and OCR models lost their tasks at 7 to 12 dB. Those above this kept them."""
POOR_FLIPS = 0.005
"""Of yes-or-no decisions. A voice detector that changed 0.7% here changed 2.5% on unseen speech."""
SAME_FUNCTION_DB = 30.0
"""Two float models that are further apart than this do not compute the same."""

_FEWEST_DECISIONS = 400  # So that three flips are needed to pass `POOR_FLIPS`.
_MOST_ROWS = 8
_MOST_BATCHES = 32  # The rows come from these, since reading all the data again can be slow.
# The rows' float outputs stay in memory, and each row is run several times.
_MOST_BYTES = 32 << 20
# A small model with one number for each call, such as a voice detector, is run on more of them.
_MOST_FRAMES, _SMALL_MODEL = 1024, 8 << 20
_OTHER_WAYS = "Export the model without that operator, or choose the target 'onnxruntime'."
_UNFUSED = "the runtime did not fuse it with its Q/DQ"
_MOVERS = {name for name, operator in OPERATORS.items() if operator.role is Role.PASSES}


@dataclass(frozen=True)
class Check:
    """What running a result showed.

    Attributes:
        sqnr: In dB against the user's own model, on some of the calibration samples. `None`
            without data, at fast effort, or if the outputs cannot be compared.
        samples: How many samples the file was run on.
        repairs: A sentence for each change that repair made. The result's config holds them.
        warnings: What the user should know before shipping the file.
    """

    sqnr: float | None = None
    samples: int = 0
    repairs: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Measured:
    """An artifact's SQNR, and the share of its yes-or-no decisions that differ from float's."""

    sqnr: float | None = None
    flips: float = 0

    @property
    def decibels(self) -> float:
        """Both on one scale, where each is poor at `POOR_DB`. Flips grow as the noise's root."""
        by_flips = POOR_DB + 20 * math.log10(POOR_FLIPS / self.flips) if self.flips else math.inf
        return min(math.inf if self.sqnr is None else self.sqnr, by_flips)

    def __str__(self) -> str:
        flips = f", and changes {self.flips:.1%} of the decisions" if self.flips else ""
        return "runs" if self.sqnr is None else f"keeps {self.sqnr:.1f} dB SQNR{flips}"


class CannotRunError(ModelError):
    """The float model runs, and the quantized one does not."""


class Checker:
    """Runs the artifacts of one float model, each on the same few rows.

    Args:
        own: Loads the user's own model.
        measures: Whether artifacts are compared with that, or only run.
        masks: What marks the padding in the data.

    Attributes:
        notes: What could not be checked, and why.
    """

    def __init__(
        self,
        source: ir.Model,
        dataset: Dataset | None = None,
        own: Callable[[], Run] | None = None,
        masks: Masks | None = None,
        measures: bool = True,
    ) -> None:
        self.source, self._dataset, self._own, self._masks = source, dataset, own, masks
        self._measures = measures and own is not None
        self.notes: list[str] = []
        self._measured = 0

    @cached_property
    def rows(self) -> list[Batch]:
        """Spread evenly over the data, in an order that keeps any first few spread too."""
        if self._measures and _decides_frames(self.source):
            return self._spread(_MOST_FRAMES, 2 * _MOST_FRAMES)
        return self._spread(_MOST_ROWS, _MOST_BATCHES)[: None if self._measures else 1]

    def _spread(self, most: int, batches: int) -> list[Batch]:
        if (dataset := self._dataset) is None:
            return []
        rows: list[Batch] = []
        stride, size = 1, 0
        every = (row for batch in islice(dataset, batches) for row in dataset.rows_of(batch))
        for number, row in enumerate(every):
            if number % stride == 0:
                rows.append(row)
                size += sum(array.nbytes for array in row.feeds.values())
            if len(rows) > 1 and (len(rows) > most or size > _MOST_BYTES):
                rows, stride, size = rows[::2], 2 * stride, size // 2
        return rows[::4] + rows[2::4] + rows[1::2]

    @cached_property
    def expected(self) -> list[list[Array]]:
        """The outputs of the user's own model for the first rows, as many as are worth keeping."""
        if not (self._own and self._measures and self.rows):
            return []
        try:
            return self._outputs_of(self._own())
        except ModelError:  # ONNX Runtime lacks some kernels for float64 and bfloat16.
            return self._outputs_of(Session(repeatable(self.source), lean=True))

    @property
    def samples(self) -> int:
        """How many samples `measure` runs."""
        return sum(row.size for row in self.rows[: self._measured or 1])

    def measure(self, artifact: Artifact) -> Measured:
        """Run the artifact, and compare its outputs with the user's own model's if there is one."""
        fidelity, flips = Fidelity.of(self.source), Share()
        try:
            expected, self._measured = self.expected, len(self.expected)
            if (steady := artifact.repeatable()) is not artifact:
                artifact.session_or_simulation(lean=True)  # The copy lacks the random operators.
            session = steady.session_or_simulation(lean=True)
            predict = predictor(artifact.as_qdq(), session)
            for index, row in enumerate(self.rows[: len(expected) or 1]):
                actual = self._unpadded(predict(row), row)
                if expected:
                    fidelity.add(expected[index], actual, None)
                    for a, b in ((expected[index][at], actual[at]) for at in self._decisions):
                        if a.shape == b.shape:
                            flips.add((a > 0.5) != (b > 0.5))
        except ModelError as error:
            self._explain(error, artifact)
            return Measured()
        if not (expected and fidelity.is_representative):
            self.notes = fidelity.length_notes()
            return Measured()
        return Measured(fidelity.sqnr, flips.value or 0)

    @cached_property
    def _decisions(self) -> list[int]:
        """The outputs that are probabilities of a yes: within 0..1, and mostly near an end."""
        found = []
        for at, outputs in enumerate(zip(*self.expected, strict=True)):
            if all(is_numeric(x) and x.dtype.kind == "f" for x in outputs):
                values = np.concatenate([x.ravel() for x in outputs])
                distances = np.abs(values - 0.5)
                if len(values) >= _FEWEST_DECISIONS and distances.max() <= 0.5:
                    found += [at] if np.median(distances) > 0.4 else []
        return found

    def float_graph_sqnr(self, backend: Backend) -> float:
        """How near the float graph is to the user's own model, in the backend's runtime."""
        return self.sqnr_of(backend.read(self.source).repeatable().session_or_simulation(lean=True))

    def refuse_if_misread(self, artifact: Artifact, measured: Measured) -> None:
        """Raise if the runtime is far from the float model even before quantization."""
        is_far = measured.sqnr is None or measured.sqnr < SAME_FUNCTION_DB
        if not (artifact.may_misread and is_far and self._measured):
            return
        try:
            is_same = self.float_graph_sqnr(artifact.backend) >= SAME_FUNCTION_DB
        except ModelError:  # The quantized file runs, which is what counts.
            return
        if is_same:
            return
        if self.sqnr_of(Session(repeatable(self.source), lean=True)) >= SAME_FUNCTION_DB:
            others = {node.op_type for node in self.source.graph.all_nodes()} - {*PRODUCTS}
            rare_first = sorted(others, key=lambda name: (name in OPERATORS, name))
            raise ModelError(
                f"{artifact.runtime()} computes this model otherwise than ONNX Runtime does, even "
                f"in float. It misreads one of the operators {listing(rare_first)}. {_OTHER_WAYS}"
            )

    def sqnr_of(self, run: Run) -> float:
        """How near a loaded model is to the user's own."""
        fidelity = Fidelity.of(self.source)
        for pair in zip(self.expected, self._outputs_of(run), strict=False):
            fidelity.add(*pair, None)
        return fidelity.sqnr

    def _outputs_of(self, run: Run) -> list[list[Array]]:
        outputs, size = [], 0
        for row in self.rows:
            outputs.append(self._unpadded(row.real_rows(run(row.feeds)), row))
            size += sum(x.nbytes for x in outputs[-1] if is_numeric(x))
            if size > _MOST_BYTES:
                break
        return outputs

    def _unpadded(self, outputs: list[Array], row: Batch) -> list[Array]:
        """Nobody reads what a model gives for padding, and no range was calibrated for it."""
        return Padding(self._masks, row.real_feeds).outputs(outputs) if self._masks else outputs

    def _explain(self, error: ModelError, artifact: Artifact) -> None:
        """Raise if the file is at fault: not if the float model fails too, or a stand-in does."""
        backend = artifact.backend
        if why := self._fails(lambda: backend.read(self.source).session_or_simulation(lean=True)):
            is_broken = self._fails(lambda: Session(self.source, lean=True))
            if is_broken and self._own and not self._fails(self._own):
                raise ModelError(
                    f"Your model runs, but not in the form that Eightfold simplifies it to. {error}"
                    "\nExport it with a later opset, and please report this."
                ) from error
            if is_broken:
                too = f"as the float model fails too. {error}"
                self.notes = [f"The file could not be checked, {too}"]
                return
            # In any format but ONNX, the runtime's float model is our own work too.
            if backend.suffix == ".onnx" and not artifact.is_simulated:
                raise ModelError(
                    f"The target {backend.target.name!r} cannot run this model, even in float. "
                    f"{why}\n{_OTHER_WAYS}"
                ) from error
        if not artifact.is_simulated:
            raise CannotRunError(str(error)) from error
        self.notes = [f"The file could not be checked: its own runtime is not here, and {error}"]

    def _fails(self, load: Callable[[], Run]) -> ModelError | None:
        try:
            run = load()
            for row in self.rows[:1]:
                run(row.feeds)
        except ModelError as error:
            return error
        return None


def _decides_frames(model: ir.Model) -> bool:
    """Whether it is cheap to run, and may give one probability for each sample."""
    shapes = (dims_of(value) or () for value in model.graph.outputs)
    is_single = any(dims[1:] == (1,) for dims in shapes)
    has_sigmoid = any(node.op_type == "Sigmoid" for node in model.graph.all_nodes())
    return is_single and has_sigmoid and weight_bytes(model) < _SMALL_MODEL


def reconciled(artifact: Artifact) -> tuple[Artifact, list[str]]:
    """The artifact with a plan that says what its runtime really does, and a warning of changes."""
    plan = artifact.plan
    assert plan is not None
    try:
        kernels = artifact.kernels()
    except (MissingExtraError, ModelError):  # `Checker.measure` has dealt with both.
        return artifact, []
    in_float = {*kernels.float_layers, *kernels.dequantized}
    unfused = {x.name: x for x in plan.layers if x.status == "integer" and x.name in in_float}
    if not unfused:
        return artifact, []
    layers = (
        replace(x, status="partial", reason=_UNFUSED) if x.name in unfused else x
        for x in plan.layers
    )
    artifact = artifact.with_plan(replace(plan, layers=tuple(layers)))
    # Moving floats costs about what moving codes does.
    costly = [name for name, x in unfused.items() if x.op_type not in _MOVERS]
    warning = (
        f"{artifact.runtime()} runs {listing(costly)} in float, though planned in integers: it "
        "has no integer kernel for the layer as its own optimizations leave it. The file may be "
        "no faster than float. Export the model with a dynamic batch axis if it has none, or "
        "keep those layers in float with a rule."
    )
    return artifact, [warning] if costly else []


def size_warnings(artifact: Artifact, source: ir.Model) -> list[str]:
    """A warning if the file is no smaller than its source."""
    if weight_bytes(source) > 2 * weight_bytes(artifact.as_qdq()) + (1 << 20):
        return []  # No graph is that large, and an exact size costs a copy of the weights.
    size, before = artifact.size(), artifact.backend.read(source).size()
    if size < before:
        return []
    assert artifact.plan is not None
    tables = {node.name for node in source.graph if Weights.of(node)}
    floats = (x for x in artifact.plan.layers if x.status == "float")
    heavy = [x.name for x in floats if x.op_type in LAYER_OPERATORS or x.name in tables]
    if artifact.plan.is_trained and not heavy:
        return []  # Its source is our own export of a toy model, which the user never had.
    cause = (
        f"the weights of {listing(heavy)} stay float (`inspect` says why)"
        if heavy
        else "its scales and Q/DQ nodes outweigh what so few weights save"
    )
    return [
        f"The file is no smaller than its source ({size:,} bytes against {before:,}), since "
        f"{cause}. Ship the float model, unless `verify` shows that this one is faster."
    ]


def guilty_node(graph: ir.Graph, error: CannotRunError) -> ir.Node | None:
    """The node that a runtime's error quotes. Fusion adds to a node's name, but keeps its start."""
    quoted = [word for _, word in re.findall(r"""(['"(])(.+?)['")]""", str(error))]
    named = (
        node
        for node in graph
        if any(re.match(rf"{re.escape(name_of(node))}($|[/_])", word) for word in quoted)
    )
    return max(named, key=lambda node: len(name_of(node)), default=None)


def refusal(error: CannotRunError, guilty: ir.Node | None) -> ModelError:
    where = f" at the node {guilty.name!r}" if guilty else ""
    return ModelError(
        f"The quantized model fails{where}, though the float model runs. {error}\n"
        "Keep the layers around that node in float, with a rule or with --exclude."
    )


def check_only(artifact: Artifact, checker: Checker) -> tuple[Artifact, Check]:
    """The check with no search for a cause or a remedy, where training or tuning has chosen."""
    try:
        sqnr = checker.measure(artifact).sqnr
    except CannotRunError as error:
        raise refusal(error, guilty_node(checker.source.graph, error)) from error
    artifact, found = reconciled(artifact)
    found += [*size_warnings(artifact, checker.source), *checker.notes]
    return artifact, Check(sqnr, checker.samples, warnings=tuple(found))
