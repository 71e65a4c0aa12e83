"""The demo's steps on one small network: quantize, fine-tune, export and measure."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import eightfold as ef
from eightfold.arithmetic import Array
from eightfold.demo import assets
from eightfold.errors import OutputError
from eightfold.evaluate.timing import interleaved_medians
from eightfold.files import check_writable
from eightfold.frontends import open_onnx
from eightfold.graph.inputs import inputs_of
from eightfold.graph.session import Session
from eightfold.progress import track

FILES = ("float.onnx", "int8.onnx", "report.html")

_CALIBRATION_IMAGES = 256
_BATCH_SIZE = 50
_LEARNING_RATE = 2e-5


@dataclass(frozen=True)
class Measured:
    name: str
    accuracy: float
    top1_agreement: float
    bytes: int
    latency_ms: float
    integer_kernels: int
    layers: int
    verdict: str | None = None


@dataclass(frozen=True)
class DemoResult:
    """`models` holds the float, the post-training and the fine-tuned model, in that order."""

    models: list[Measured]
    files: list[Path]
    test_images: int
    runtime: str


def run(folder: Path, share: float = 1) -> DemoResult:
    """Write `FILES` into `folder`, using a `share` of the shipped images."""
    model = assets.network()
    float_path, int8_path, report_path = paths = _prepare_output_paths(folder)
    train, test = (_take_first_share(part, share) for part in assets.fashion_mnist())
    calibration = train[0][:_CALIBRATION_IMAGES]

    ef.export_float(model, float_path)
    post_training = ef.quantize(model, calibration)

    qat = ef.prepare_qat(model, calibration)
    _fine_tune(qat, *train)
    fine_tuned = ef.convert(qat)
    fine_tuned.save(int8_path)

    # Compare with the QAT model's float weights, so the report shows rounding, not training.
    debugger = ef.QuantizationDebugger(qat, calibration, quantized_model=fine_tuned)
    debugger.run()
    debugger.save_report(report_path)

    results = {"post-training": post_training, "fine-tuned": fine_tuned}
    return _compare_with_float(float_path, results, test, paths)


def _prepare_output_paths(folder: Path) -> list[Path]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as cause:
        raise OutputError(f"Cannot make the folder {folder}: {cause.strerror}.") from cause
    paths = [folder / name for name in FILES]
    for path in paths:
        check_writable(path)
    return paths


def _take_first_share(part: assets.Labelled, share: float) -> assets.Labelled:
    images, labels = part
    count = round(share * len(images))
    return images[:count], labels[:count]


def _fine_tune(qat: Any, images: Array, labels: Array) -> None:
    """Train for one epoch. BatchNormalization's statistics, from far more images, stay frozen."""
    ef.qat.freeze(qat, ranges=False)
    adam: Any = {"module": "keras.optimizers", "class_name": "Adam"}
    loss: Any = {"module": "keras.losses", "class_name": "SparseCategoricalCrossentropy"}
    adam["config"], loss["config"] = {"learning_rate": _LEARNING_RATE}, {"from_logits": True}
    qat.compile_from_config({"optimizer": adam, "loss": loss, "jit_compile": "auto"})
    for start in track(range(0, len(images), _BATCH_SIZE), "Fine-tuning"):
        batch = slice(start, start + _BATCH_SIZE)
        qat.train_on_batch(images[batch], labels[batch])


def _compare_with_float(
    float_path: Path, results: dict[str, Any], test: assets.Labelled, files: list[Path]
) -> DemoResult:
    checks = [ef.verify(float_path, result, test) for result in results.values()]
    float_ms, *int8_ms = _latencies([float_path, *(r.model for r in results.values())], test[0][:1])
    first = checks[0]
    layers = first.integer_kernels + first.float_kernels
    assert first.float_accuracy is not None  # The demo's data has labels.
    models = [Measured("float", first.float_accuracy, 1.0, first.float_bytes, float_ms, 0, layers)]
    for name, check, latency_ms in zip(results, checks, int8_ms, strict=True):
        assert check.quantized_accuracy is not None and check.top1_agreement is not None
        accuracy, agreement = check.quantized_accuracy, check.top1_agreement
        size, integer = check.quantized_bytes, check.integer_kernels
        models.append(
            Measured(name, accuracy, agreement, size, latency_ms, integer, layers, check.verdict)
        )
    return DemoResult(models, files, first.samples, first.runtime)


def _latencies(models: list[Any], image: Array) -> list[float]:
    """Each model's median latency in ms, measured in turns so that the times are comparable."""
    opened = [open_onnx(model) for model in models]
    feeds = {inputs_of(opened[0])[0].name: image}
    return interleaved_medians([partial(Session(m, threads=1), feeds) for m in opened])
