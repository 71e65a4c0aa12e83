"""The ways to quantize a task's model. Each takes the task, the data folder, feeds and a path."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import onnx
import peers_recipes
from onnxruntime.quantization import QuantType, quantize_dynamic
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer
from real_task import Task

import eightfold as ef
import eightfold.pipeline  # So that no recipe's time includes the import.

BLOCK = 32


@contextmanager
def _per_channel(source: Path) -> Iterator[Path]:
    """Paddle's opsets are too old for a scale per channel."""
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(peers_recipes.with_per_channel_opset(source), Path(folder, "source.onnx"))
        yield Path(folder, "source.onnx")


def _dynamic(task: Task, to: Path, **options) -> None:
    with peers_recipes.pre_processed(task.path()) as source:
        everywhere = {"EnableSubgraph": True}
        quantize_dynamic(source, to, per_channel=True, extra_options=everywhere, **options)


def dynamic(task: Task, data: Path, feeds: list[dict], to: Path) -> None:
    """Convolutions stay float, since ConvInteger is slower than they are."""
    _dynamic(task, to, op_types_to_quantize=["MatMul", "Gemm", "Gather", "LSTM"])


def dynamic_conv(task: Task, data: Path, feeds: list[dict], to: Path) -> None:
    """The small file of a convolutional model. ConvInteger is fastest with unsigned weights."""
    _dynamic(task, to, weight_type=QuantType.QUInt8)


def static(task: Task, data: Path, feeds: list[dict], to: Path) -> None:
    with _per_channel(task.path()) as source:
        peers_recipes.ort_best(source, feeds, to, False)


def nbits(task: Task, data: Path, feeds: list[dict], to: Path) -> None:
    """Level 4 multiplies in integers, as ONNX Runtime does for blocks in Q/DQ form."""
    with peers_recipes.pre_processed(task.path()) as source:
        tool = MatMulNBitsQuantizer(
            str(source), block_size=BLOCK, is_symmetric=False, accuracy_level=4
        )
        tool.process()
        tool.model.save_model_to_file(str(to))


def default(task: Task, data: Path, feeds: list[dict], to: Path) -> None:
    ef.quantize(task.path(), feeds).save(to)


def unrepaired(task: Task, data: Path, feeds: list[dict], to: Path) -> None:
    ef.quantize(task.path(), feeds, config=ef.QuantConfig(repair=False)).save(to)


def tune(task: Task, data: Path, feeds: list[dict], to: Path) -> None:
    def evaluate(predict) -> float:
        return -task.score(task.trial(predict, data, "tune"))

    result = ef.tune(task.path(), feeds, max_drop=task.budget, evaluate=evaluate)
    print(f"{result}, after {len(result.trials)} trials")
    result.save(to)


def _in_blocks():
    return ef.QuantConfig(activation=None, weight=ef.quanters.Auto(bits=4, block_size=BLOCK))


def blocks(task: Task, data: Path, feeds: list[dict], to: Path) -> None:
    ef.quantize(task.path(), config=_in_blocks()).save(to)


def blocks_high(task: Task, data: Path, feeds: list[dict], to: Path) -> None:
    ef.quantize(task.path(), feeds, config=_in_blocks(), effort="high").save(to)


PEERS = {"dynamic": dynamic, "dynamic-conv": dynamic_conv, "static": static, "nbits": nbits}
OURS = {
    "unrepaired": unrepaired,
    "default": default,
    "tune": tune,
    "blocks": blocks,
    "blocks-high": blocks_high,
}
RECIPES = PEERS | OURS
