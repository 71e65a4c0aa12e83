"""Each tool, set up as well as we know how. A recipe takes a task, the data folder and a path."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import onnx
from onnxruntime import quantization as q

import eightfold as ef
import eightfold.api  # So that no recipe's time includes the import.
from benchmarks import samples
from benchmarks.tasks.base import Task


def with_per_channel_opset(source: Path) -> onnx.ModelProto:
    model = onnx.load(source)
    opset = next(entry.version for entry in model.opset_import if not entry.domain)
    return model if opset >= 13 else onnx.version_converter.convert_version(model, 13)


@contextmanager
def pre_processed(source: Path | onnx.ModelProto) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        if isinstance(source, onnx.ModelProto):
            onnx.save(source, source := Path(folder, "source.onnx"))
        q.quant_pre_process(source, Path(folder, "prepared.onnx"), skip_symbolic_shape=True)
        yield Path(folder, "prepared.onnx")


def dynamic(task: Task, data: Path, to: Path, **options) -> None:
    with pre_processed(task.path(data)) as source:
        everywhere = {"EnableSubgraph": True}
        q.quantize_dynamic(source, to, per_channel=True, extra_options=everywhere, **options)


def static(task: Task, data: Path, to: Path) -> None:
    with pre_processed(with_per_channel_opset(task.path(data))) as source:
        reader = samples.ort_reader(task.calibration(data))
        q.quantize_static(source, to, reader, per_channel=True, activation_type=q.QuantType.QUInt8)


def nncf(task: Task, data: Path, to: Path) -> None:
    import nncf

    feeds = task.calibration(data)
    quantized = nncf.quantize(
        with_per_channel_opset(task.path(data)),
        nncf.Dataset(feeds),
        subset_size=len(feeds),
        preset=nncf.QuantizationPreset.MIXED,
        model_type=nncf.ModelType.TRANSFORMER if "attention_mask" in feeds[0] else None,
    )
    onnx.save(quantized, to)


def ours(task: Task, data: Path, to: Path, **settings) -> None:
    config = ef.QuantConfig(**settings)
    ef.quantize(task.path(data), task.calibration(data), config=config).save(to)


PEERS = {
    # Convolutions stay float, since ConvInteger is slower than they are.
    "ORT dynamic": partial(dynamic, op_types_to_quantize=["MatMul", "Gemm", "Gather", "LSTM"]),
    # ConvInteger is fastest with unsigned weights.
    "ORT dynamic, Conv too": partial(dynamic, weight_type=q.QuantType.QUInt8),
    "ORT static": static,
}
RECIPES = PEERS | {
    "Eightfold": ours,
    "Eightfold, fast": partial(ours, effort="fast"),
    "Eightfold, high": partial(ours, effort="high"),
    "Eightfold, high, 4 bits": partial(ours, effort="high", weight=ef.quanters.Auto(bits=4)),
}
