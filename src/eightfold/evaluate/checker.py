"""Runs quantized files in their runtime against the user's model, until the verdict is certain."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain, islice, pairwise

from eightfold.arithmetic import Array
from eightfold.backends.base import Artifact, Backend
from eightfold.calibration.collect import Calibration
from eightfold.calibration.holdout import Rows, RowSample
from eightfold.data import Batch
from eightfold.errors import ModelError, listing
from eightfold.evaluate.fidelity import Fidelity
from eightfold.evaluate.metrics import output_bytes
from eightfold.evaluate.prediction import Predict, predictor
from eightfold.evaluate.streaming import STRETCH, Stream
from eightfold.evaluate.verdicts import SAME_FUNCTION_DB, Judgement
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.randomness import repeatable
from eightfold.graph.session import Run, Session
from eightfold.graph.states import state_links
from eightfold.graph.weights import PRODUCTS
from eightfold.placement.operators import OPERATORS
from eightfold.progress import step

_FEWEST_CALLS = 8  # Test the verdict after this many calls, and again after each doubling.
_RANKED_CALLS, _WORST_CALLS, _MANY_CALLS = 2, 16, 64
_PRECISION_DB = 0.5  # The standard error at which more held-out samples are not worth their time.
_MOST_BATCHES = 256  # Caps data that was not used to calibrate, since reading it all is slow.
_MOST_BYTES = 64 << 20  # Caps the float outputs, which stay in memory.
_NOTHING_TO_JUDGE = (
    "The file has no verdict, since the model gave no numbers to compare for these samples. If it "
    "is a detector, calibrate on samples in which it finds something."
)
_WORKAROUNDS = "Export the model without that operator, or choose the target 'onnxruntime'."


@dataclass(frozen=True)
class Measured:
    """The SQNR and the judgement from running one quantized file.

    Attributes:
        running: The SQNR after each call, so that two files can be compared on the same ones.
        values: How many values the SQNR rests on.
        noises: The energy of each call's error.
    """

    sqnr: float | None = None
    judgement: Judgement = field(default_factory=Judgement)
    samples: int = 0
    running: tuple[float, ...] = ()
    values: int = 0
    noises: tuple[float, ...] = ()

    @property
    def grade(self) -> float:
        return self.judgement.grade

    @property
    def noise(self) -> float:
        """The noise-to-signal power ratio that corresponds to `grade`."""
        return float(10 ** (-max(self.grade, -200) / 10))

    @property
    def is_poor(self) -> bool:
        return self.judgement.is_poor

    @property
    def is_ruined(self) -> bool:
        return self.judgement.verdict == "ruined"


class CannotRunError(ModelError):
    """The float model runs, and the quantized one does not."""


class Checker:
    """Runs the artifacts of one float model on the same calls, in the same order.

    Args:
        calibration: Holds the data. It is read at the first measurement, after calibrating.
        own: Loads the user's own model.

    Attributes:
        notes: What could not be checked, and why.
    """

    def __init__(self, graph: FloatGraph, calibration: Calibration, own: Callable[[], Run]) -> None:
        self.source, self._calibration, self._own = graph.model, calibration, own
        self._masks = calibration.masks(graph) if calibration.dataset is not None else None
        self.notes: list[str] = []
        self._expected: list[list[Array]] = []
        self._bytes = 0
        self._links = state_links(graph.model)
        # A later file runs on at least as many calls as an earlier one, so that they compare.
        self._fewest = dict.fromkeys((False, True), STRETCH if self._links else _FEWEST_CALLS)

    @property
    def is_streamed(self) -> bool:
        """Whether the model has a state, which each call passes to the next."""
        return bool(self._links)

    @cached_property
    def _parts(self) -> list[Rows]:
        """The held-out rows, if there are any, and then the others."""
        split, dataset = self._calibration.split, self._calibration.dataset
        if split:
            return [split.held_out, split.fitted]
        return [RowSample.of(islice(dataset, _MOST_BATCHES)).rows()] if dataset else []

    def calls(self, held_out: bool = False) -> Iterator[Batch]:
        """The model calls to measure on. Held-out calls come first, to share cached outputs."""
        parts, together = self._parts[: 1 if held_out else 2], STRETCH if self._links else 1
        return chain.from_iterable(part.calls(together) for part in parts)

    def first_calls(self, count: int, held_out: bool = False) -> list[Batch]:
        return list(islice(self.calls(held_out), count))

    def calls_to_rank_on(self, measured: Measured, held_out: bool) -> list[Batch]:
        """A few calls to rank a file's layers on."""
        # If the verdict took many calls or is about clipping, few calls hold most of the noise.
        if not (measured.noises and (held_out or len(measured.noises) > _MANY_CALLS)):
            # Rank on calibration calls, so that the held-out calls can judge the fix fairly.
            return list(islice(self._parts[-1].calls(), _RANKED_CALLS))
        order = sorted(range(len(measured.noises)), key=lambda at: -measured.noises[at])
        worst = set(order[:_WORST_CALLS])
        calls = islice(self.calls(held_out), max(worst) + 1)
        return [call for at, call in enumerate(calls) if at in worst]

    @step("Checking the file")
    def measure(self, artifact: Artifact, held_out: bool = False) -> Measured:
        """Run the artifact, and compare it with the user's own model if there is data."""
        try:
            # Run the float model first, so that both models are never in memory together.
            if not self._expected:
                self._run_float(max(len(self.first_calls(2 * _FEWEST_CALLS, True)), _FEWEST_CALLS))
            if (steady := artifact.repeatable()) is not artifact:
                artifact.session_or_simulation(lean=True)  # Random operators must load too.
            session = steady.session_or_simulation(lean=True)
            return self._compare_with_float(predictor(artifact.as_qdq(), session), held_out)
        except ModelError as error:
            self._raise_or_note_failure(error, artifact)
            return Measured()

    def measure_run(self, run: Run) -> Measured:
        """Compare a loaded model, which takes and gives floats, with the user's own model."""
        return self._compare_with_float(lambda row: row.real_rows(run(row.feeds)), held_out=False)

    def is_same_function(self, run: Run) -> bool:
        """Whether a loaded float model computes what the user's own does."""
        return (self.measure_run(run).sqnr or 0) >= SAME_FUNCTION_DB

    def float_graph_in(self, backend: Backend) -> Run:
        return backend.read(self.source).repeatable().session_or_simulation(lean=True)

    def refuse_if_misread(self, artifact: Artifact, measured: Measured) -> None:
        """Raise if the runtime is far from the float model even before quantization."""
        is_far = measured.sqnr is None or measured.sqnr < SAME_FUNCTION_DB
        if not (artifact.may_misread and is_far and self._expected):
            return
        try:
            if self.is_same_function(self.float_graph_in(artifact.backend)):
                return
        except ModelError:  # The quantized file runs, so a failing float graph is no fault.
            return
        if self.is_same_function(Session(repeatable(self.source), lean=True)):
            others = {node.op_type for node in self.source.graph.all_nodes()} - {*PRODUCTS}
            rare_first = sorted(others, key=lambda name: (name in OPERATORS, name))
            raise ModelError(
                f"{artifact.runtime()} computes this model otherwise than ONNX Runtime does, even "
                f"in float. It misreads one of the operators {listing(rare_first)}. {_WORKAROUNDS}"
            )

    def _compare_with_float(self, predict: Predict, held_out: bool) -> Measured:
        fidelity, running = Fidelity.of(self.source, self._masks), list[float]()
        enough, totals, predict = self._fewest[held_out], [0.0], Stream(predict, self._links)
        for index, row in enumerate(self.calls(held_out)):
            if index == len(self._expected) and not self._run_float(4 * max(index, 2)):
                break
            fidelity.add(self._expected[index], predict(row), None, row)
            fidelity.samples += row.size
            running.append(fidelity.sqnr)
            totals.append(sum(each.noise for each in fidelity.headline.values()))
            if len(running) == enough:
                is_precise = not held_out or fidelity.uncertainty <= _PRECISION_DB
                if is_precise and fidelity.judgement().is_sure:
                    break
                enough *= 2
        self._fewest[held_out] = enough
        # A trial has narrower ranges than the final file, so an uncertain verdict is softened.
        judgement = fidelity.judgement().lenient() if held_out else fidelity.judgement()
        if not (running and fidelity.is_representative) or fidelity.is_out_of_step:
            # A trial with nothing to say must not erase what was noted of the file that ships.
            self.notes = fidelity.length_notes() or (self.notes if held_out else [])
            if running and not (self.notes or judgement.verdict or held_out):
                self.notes = [_NOTHING_TO_JUDGE]
            return Measured(None, judgement, fidelity.samples)
        if held_out and not any(each.signal for each in fidelity.headline.values()):
            return Measured()  # Against all-zero outputs, the SQNR is meaningless.
        values = min(each.values for each in fidelity.headline.values() if each.values)
        noises = tuple(later - earlier for earlier, later in pairwise(totals))
        return Measured(fidelity.sqnr, judgement, fidelity.samples, (*running,), values, noises)

    def _run_float(self, count: int) -> bool:
        """Cache the float outputs of up to `count` calls. Returns false if the cache is full."""
        if not self._parts or self._bytes > _MOST_BYTES:
            return False
        try:
            outputs = self._run_uncached_calls(self._own(), count)
        except ModelError:  # ONNX Runtime lacks some kernels for float64 and bfloat16.
            outputs = self._run_uncached_calls(Session(repeatable(self.source), lean=True), count)
        self._expected += outputs
        self._bytes += sum(map(output_bytes, outputs))
        return True

    def _run_uncached_calls(self, run: Run, count: int) -> list[list[Array]]:
        outputs, size = [], self._bytes
        stream, done = (
            Stream(lambda row: row.real_rows(run(row.feeds)), self._links),
            self._expected,
        )
        for index, row in enumerate(islice(self.calls(), count)):
            if index < len(done):
                stream.skip(row, done[index])
                continue
            outputs.append(stream(row))
            size += output_bytes(outputs[-1])
            if size > _MOST_BYTES:
                break
        return outputs

    def _raise_or_note_failure(self, error: ModelError, artifact: Artifact) -> None:
        """Raise if quantization caused `error`. If the float model or simulator did, note it."""
        backend = artifact.backend
        if why := self._fails(lambda: backend.read(self.source).session_or_simulation(lean=True)):
            is_broken = self._fails(lambda: Session(self.source, lean=True))
            if is_broken and not self._fails(self._own):
                raise ModelError(
                    f"Your model runs, but not in the form that Eightfold simplifies it to. {error}"
                    "\nExport it with a later opset, and please report this."
                ) from error
            if is_broken:
                too = f"as the float model fails too. {error}"
                self.notes = [f"The file could not be checked, {too}"]
                return
            if not backend.translates and not artifact.is_simulated:
                raise ModelError(
                    f"The target {backend.target.name!r} cannot run this model, even in float. "
                    f"{why}\n{_WORKAROUNDS}"
                ) from error
        if not artifact.is_simulated:
            raise CannotRunError(str(error)) from error
        self.notes = [f"The file could not be checked: its own runtime is not here, and {error}"]

    def _fails(self, load: Callable[[], Run]) -> ModelError | None:
        try:
            run = load()
            for row in self.first_calls(1):
                run(row.feeds)
        except ModelError as error:
            return error
        return None
