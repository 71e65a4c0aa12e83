"""Calibration: what each observer keeps, and the time and memory that reading data takes."""

import contextlib
import io
import itertools
import logging
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import eightfold as ef
from benchmarks import measuring, models, samples
from benchmarks.page import Row
from benchmarks.tasks import TASKS
from benchmarks.tasks.base import Task, runner
from eightfold import quanters

OBSERVERS = (
    quanters.MinMax(),
    quanters.AverageMinMax(),
    quanters.MovingAverage(),
    quanters.Percentile(),
    quanters.Percentile(99.99),
    quanters.MSE(),
    quanters.Entropy(),
)


def _fidelities(task: Task, data: Path) -> Iterator[float]:
    path, test, exact = task.path(data), task.test(data)[:64], task.expected(data)[:64]
    statistics = ef.collect_statistics(path, task.calibration(data))
    for observer in OBSERVERS:
        result = ef.quantize(path, config=ef.QuantConfig(observer), statistics=statistics)
        yield measuring.sqnr(exact, task.read(runner(result.model.SerializeToString()), test))


def observers(data: Path) -> Iterator[Row]:
    """The SQNR that each gains on min-max."""
    tasks = [TASKS[name] for name in ("resnet18", "lite0", "minilm")]
    columns = {task.title: list(_fidelities(task, data)) for task in tasks}
    for at, observer in enumerate(OBSERVERS[1:], 1):
        gains = {title: f"{column[at] - column[0]:+.1f}" for title, column in columns.items()}
        yield {"Observer": f"`{observer!r}`", **gains}


def with_eightfold(model: Path, batches: list[dict], output: Path) -> None:
    config = ef.QuantConfig(activation=ef.quanters.Percentile(99.999))
    ef.quantize(model, batches, config=config).save(output)


def with_onnxruntime(model: Path, batches: list[dict], output: Path) -> None:
    """Its advised pre-processing is left out, which only favours it."""
    from onnxruntime import quantization as q

    with contextlib.redirect_stdout(io.StringIO()):
        q.quantize_static(
            model,
            output,
            samples.ort_reader(batches),
            per_channel=True,
            activation_type=q.QuantType.QUInt8,
            calibrate_method=q.CalibrationMethod.Percentile,
        )


def _percentile_jobs(data: Path, folder: Path) -> list:
    arguments = models.resnet18(), TASKS["resnet18"].calibration(data), folder / "int8.onnx"
    return [partial(tool, *arguments) for tool in (with_eightfold, with_onnxruntime)]


def _tfrecord_jobs(data: Path, folder: Path) -> list:
    from tensorflow.compiler.mlir.quantization.tensorflow import quantization_options_pb2 as options
    from tensorflow.compiler.mlir.quantization.tensorflow.python import representative_dataset

    images, path = samples.photos(data, "test", "resnet18", 500)[0], str(folder / "photos")
    saver = ef.TfRecordRepresentativeDatasetSaver({"key": path})
    saver.save({"key": ({"input": image[None]} for image in images)})
    files = {"key": options.RepresentativeDatasetFile(tfrecord_file_path=path)}

    def load(toolkit) -> None:
        read = list(toolkit.TfRecordRepresentativeDatasetLoader(files).load()["key"])
        assert len(read) == len(images) and (read[-1]["input"] == images[-1]).all()

    return [partial(load, toolkit) for toolkit in (ef, representative_dataset)]


def reading(data: Path) -> Iterator[Row]:
    logging.disable(logging.WARNING)
    for job, peer, make in (
        ("Percentile quantization of ResNet-18", "`quantize_static`", _percentile_jobs),
        ("Reading a TFRecord of 500 photos", "TensorFlow's loader", _tfrecord_jobs),
    ):
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = measuring.median_seconds(make(data, Path(folder)), 3)
        yield {"Job": job, "Peer": peer, "Time, of the peer's": f"{ours / theirs:.2f}"}


def _quantize_folder(photos: Path, observer: quanters.QuanterFactory) -> None:
    mean, std = samples.IMAGENET
    folder, config = ef.PhotoFolder(photos, mean=mean, std=std), ef.QuantConfig(observer)
    ef.quantize(models.resnet18(), folder, config=config).save(photos.with_suffix(".onnx"))


def linked_photos(data: Path, count: int, folder: Path) -> Path:
    """A folder of `count` photos, which repeat if there are fewer."""
    folder.mkdir()
    files = itertools.cycle(sorted((data / "photos").resolve().glob("*/*.jpg")))
    for number in range(count):
        (folder / f"{number}.jpg").symlink_to(next(files))
    return folder


def memory(data: Path) -> Iterator[Row]:
    """Of one observer that keeps a histogram, and one that does not."""
    with tempfile.TemporaryDirectory() as scratch:
        folders = {n: linked_photos(data, n, Path(scratch, str(n))) for n in (100, 1000)}
        for observer in (quanters.MinMax(), quanters.Percentile()):
            row = {"Observer": f"`{observer!r}`"}
            for count, folder in folders.items():
                cost = measuring.cost_of(partial(_quantize_folder, folder, observer))
                row[f"Peak MiB at {count:,} photos"] = f"{cost.mebibytes:.0f}"
            yield row
