"""What a job costs, and what a file runs and gives, found without Eightfold's help."""

import multiprocessing
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx
import onnxruntime as ort
from numpy.typing import ArrayLike

PRODUCTS = set(
    "Attention Conv ConvTranspose FusedConv FusedGemm FusedMatMul GRU Gemm LSTM MatMul "
    "NhwcFusedConv RNN".split()
)


class Cost(NamedTuple):
    seconds: float
    mebibytes: float


class Score(float):
    """A sum of `parts` over a sum of `wholes`, which keeps both for each independent sample."""

    parts: np.ndarray
    wholes: np.ndarray

    @classmethod
    def mean(cls, parts: ArrayLike, wholes: ArrayLike = 1) -> "Score":
        parts, wholes = np.broadcast_arrays(np.asarray(parts, float), np.asarray(wholes, float))
        score = cls(parts.sum() / wholes.sum())
        score.parts, score.wholes = parts.copy(), wholes.copy()
        return score

    @classmethod
    def percent(cls, parts: ArrayLike, wholes: ArrayLike = 1) -> "Score":
        return cls.mean(100 * np.asarray(parts, float), wholes)

    def margin(self, exact: "Score | None" = None) -> float:
        """Half the 95% interval of the score, or of its change from `exact` on the same samples."""
        parts = self.parts if exact is None else self.parts - exact.parts
        residuals = parts - self.wholes * parts.sum() / self.wholes.sum()
        return float(1.96 * residuals.std(ddof=1) / np.sqrt(len(parts)) / self.wholes.mean())

    def shown(self, exact: "Score | None" = None) -> str:
        """With its margin, and no more digits than that leaves a meaning to."""
        margin = self.margin(exact)
        if not margin:
            return f"{round(self, 4):.4g}"
        places = max(0, -int(np.floor(np.log10(margin)))) + (margin >= 1)
        return f"{self:.{places}f}±{margin:.{places}f}"


def seconds(job: Callable[[], object]) -> float:
    start = time.perf_counter()
    job()
    return time.perf_counter() - start


def median_seconds(jobs: list[Callable[[], object]], rounds: int) -> list[float]:
    """For jobs of seconds each, which take turns."""
    times = [[seconds(job) for job in jobs] for _ in range(rounds)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def in_fresh_process(job: Callable, *arguments):
    """A child of the fork server inherits neither our threads nor our peak memory."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as process:
        return process.submit(job, *arguments).result()


def cost_of(job: Callable[[], object], set_up: Callable[[], object] = object) -> Cost:
    """The time of `job` in a fresh process, and that process's peak memory."""
    return in_fresh_process(_cost, job, set_up)


def _cost(job: Callable[[], object], set_up: Callable[[], object]) -> Cost:
    set_up()
    return Cost(seconds(job), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024)


def session(model: Path | bytes, exact: bool = False) -> ort.InferenceSession:
    """On one thread. `exact` stops x86 without VNNI from saturating, as no other CPU does."""
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    options.add_session_config_entry("session.x64quantprecision", str(int(exact)))
    return ort.InferenceSession(model, options, ["CPUExecutionProvider"])


def sqnr(expected, actual) -> float:
    """In dB, over all the arrays of two lists, or all the rows of two arrays."""
    pairs = list(zip(expected, actual, strict=True))
    signal = sum(np.square(a).sum(dtype=float) for a, _ in pairs)
    return float(10 * np.log10(signal / sum(np.square(a - b).sum(dtype=float) for a, b in pairs)))


def sqnr_with_margin(expected, actual) -> str:
    """The SQNR, with half its 95% interval. Each array, or row, is an independent sample."""
    pairs = zip(expected, actual, strict=True)
    powers = [(np.square(a - b).sum(dtype=float), np.square(a).sum(dtype=float)) for a, b in pairs]
    noise = Score.mean(*zip(*powers, strict=True))
    return f"{-10 * np.log10(noise):.1f}±{10 / np.log(10) * noise.margin() / noise:.1f}"


def size_of(path: Path) -> int:
    """Each file has a folder of its own, so whatever lies beside it is its external data."""
    return sum(file.stat().st_size for file in path.parent.iterdir())


def float_layers(path: Path) -> int:
    """The layers with weights that ONNX Runtime runs in float, once it has fused what it can."""
    with tempfile.TemporaryDirectory() as folder:
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 3
        options.optimized_model_filepath = str(Path(folder, "optimized.onnx"))
        options.add_session_config_entry("session.disable_prepacking", "1")
        ort.InferenceSession(path, options, ["CPUExecutionProvider"])
        model = onnx.load(options.optimized_model_filepath, load_external_data=False)
    return _count(model.graph, set())


def _count(graph: onnx.GraphProto, outer: set[str]) -> int:
    constants, count = outer | {"", *(tensor.name for tensor in graph.initializer)}, 0
    for node in graph.node:
        inner = [each.g for each in node.attribute if each.HasField("g")]
        count += sum(_count(each, constants) for each in inner)
        if not inner and constants.issuperset(node.input):
            constants.update(node.output)  # Weights may come through a DQ, a Cast or a Transpose.
        elif node.op_type in PRODUCTS:
            count += not constants.isdisjoint(node.input[:2])
        elif node.op_type == "MatMulNBits":
            count += not any(x.name == "accuracy_level" and x.i == 4 for x in node.attribute)
    return count
