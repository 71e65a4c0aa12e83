"""Files for TensorFlow's runtimes: `.tflite` files beside the peers', and SavedModels.

The peers start from a float SavedModel that Eightfold's own lowering writes.
"""

import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import Quantizer, recipe
from onnx.tools.update_model_dims import update_inputs_outputs_dims

import eightfold as ef
from benchmarks import models, samples
from benchmarks.measuring import sqnr, sqnr_with_margin
from benchmarks.page import Row
from benchmarks.tasks import TASKS
from eightfold.backends.litert.lowering import lower
from eightfold.compat import tf_quantization as quant
from eightfold.compat.tf_quantization.writer.graph import SavedGraph
from eightfold.graph.simplify import normalized
from eightfold.graph.storage import read_onnx

KEY = "serving_default"
TOKENS = 64
OPERATORS = {
    8: tf.lite.OpsSet.TFLITE_BUILTINS_INT8,
    16: tf.lite.OpsSet.EXPERIMENTAL_TFLITE_BUILTINS_ACTIVATIONS_INT16_WEIGHTS_INT8,
}
ROUNDS = 60


def float_saved_model(source: Path, folder: Path) -> Path:
    """Write a float ONNX file as a SavedModel, whose images are channels-last."""
    graph = SavedGraph()
    graph.add(KEY, lower(normalized(read_onnx(source)), channels_last=True))
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "saved_model.pb").write_bytes(graph.serialized())
    return folder


def converted(
    folder: Path, quantize: bool = False, calibration: list | None = None, bits: int = 8
) -> bytes:
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder))
    if quantize:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if calibration:
        converter.representative_dataset = lambda: iter(calibration)
        converter.target_spec.supported_ops = [OPERATORS[bits]]
    return converter.convert()


def by_ai_edge(float_file: bytes, calibration: list | None) -> bytes:
    chosen = recipe.static_wi8_ai8() if calibration else recipe.dynamic_wi8_afp32()
    quantizer = Quantizer(float_file, chosen)
    ranges = quantizer.calibrate({KEY: calibration}) if calibration else None
    return bytes(quantizer.quantize(ranges, enable_progress_report=False).quantized_model)


def runner(content: bytes):
    """It takes and gives floats, whatever the file's ends."""
    run = Interpreter(model_content=content, num_threads=1).get_signature_runner()
    inputs, (output,) = run.get_input_details(), run.get_output_details().values()

    def encode(feeds: dict) -> dict:
        steps = {name: inputs[name]["quantization"] for name in feeds}
        return {
            name: np.rint(x / scale + zero).clip(-128, 127).astype("i1") if scale else x
            for name, x in feeds.items()
            for scale, zero in [steps[name]]
        }

    def decode(results: dict) -> np.ndarray:
        (y,), (scale, zero) = results.values(), output["quantization"]
        return (y.astype("f") - zero) * scale if scale else y

    return encode, lambda feeds: run(**feeds), decode


def latencies(jobs: list[Callable[[], object]]) -> list[float]:
    """The CPU time of each as a share of the first's, by the median of interleaved rounds."""

    def cpu_seconds(job: Callable[[], object]) -> float:
        start = time.process_time()
        job()
        return time.process_time() - start

    times = np.array([[cpu_seconds(job) for job in jobs] for _ in range(ROUNDS)])
    return [statistics.median(each) for each in (times / times[:, :1]).T]


def photos(data: Path, split: str, name: str, count: int) -> list[dict]:
    images = samples.photos(data, split, name, count)[0].transpose(0, 2, 3, 1)
    return [{"input": np.ascontiguousarray(image[None])} for image in images]


def prepared(name: str, data: Path, work: Path):
    """The ONNX file, the feeds for calibration and for the test, and how to read an output."""
    if name != "minilm":
        parts = photos(data, "calibration", name, 32), photos(data, "test", name, 125)
        return TASKS[name].path(data), *parts, lambda y, feeds: y
    model = onnx.load(models.minilm())
    names, (output,) = [x.name for x in model.graph.input], model.graph.output
    fixed = {each: [1, TOKENS] for each in names}, {output.name: [1, TOKENS, 384]}
    onnx.save(update_inputs_outputs_dims(model, *fixed), source := work / "minilm.onnx")
    padding = {"size": 1, "padding": "max_length", "max_length": TOKENS}
    parts = (samples.sentences(data, *part) for part in (("calibration", 32), ("test", 125)))
    calibration, test = (samples.tokenized(models.MINILM, x, names, **padding) for x in parts)
    return source, calibration, test, lambda y, feeds: y[feeds["attention_mask"] > 0].mean(0)


def _litert(name: str, data: Path, work: Path) -> Iterator[Row]:
    source, calibration, test, read = prepared(name, data, work)
    folder = float_saved_model(source, work / "float")
    float_file, static = converted(folder), calibration if name != "minilm" else None

    def ours(**settings) -> bytes:
        config = ef.QuantConfig(target="litert", **settings)
        return ef.quantize(float_file, calibration, config=config).artifact.content

    files = {
        "Float": float_file,
        "TFLiteConverter": converted(folder, True, static),
        "ai-edge-quantizer": by_ai_edge(float_file, static),
        "Eightfold": ours(),
    }
    if name == "lite0":  # The 16-bit kernels take seconds for a larger network.
        files["TFLiteConverter, 16x8"] = converted(folder, True, static, bits=16)
        files["Eightfold, 16x8"] = ours(activation=ef.quanters.Auto(bits=16))
    runners = {tool: runner(content) for tool, content in files.items()}
    outputs = {
        tool: [read(decode(run(encode(feeds))), feeds) for feeds in test]
        for tool, (encode, run, decode) in runners.items()
    }
    times = latencies([partial(run, encode(test[0])) for encode, run, _ in runners.values()])
    for (tool, content), latency in list(zip(files.items(), times, strict=True))[1:]:
        yield {
            "Model": TASKS[name].title,
            "File": tool,
            "SQNR": sqnr_with_margin(outputs["Float"], outputs[tool]),
            "Latency": f"{latency:.2f}",
            "Size": f"{len(content) / len(float_file):.2f}",
        }


def litert(data: Path) -> Iterator[Row]:
    for name in ("resnet18", "lite0", "minilm"):
        with tempfile.TemporaryDirectory() as work:
            yield from _litert(name, data, Path(work))


def _size_without_onnx(folder: Path) -> int:
    files = (file for file in folder.rglob("*") if file.is_file() and file.suffix != ".onnx")
    return sum(file.stat().st_size for file in files)


def saved_model(data: Path) -> Iterator[Row]:
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    options = quant.QuantizationOptions(enable_per_channel_quantization=True)
    for name in ("resnet18", "lite0"):
        with tempfile.TemporaryDirectory() as work:
            source, calibration, test, _ = prepared(name, data, Path(work))
            folders = float_saved_model(source, Path(work, "float")), Path(work, "int8")
            quant.quantize_saved_model(*folders, options, calibration)
            loaded = [tf.saved_model.load(str(folder)) for folder in folders]
            before, after = map(_size_without_onnx, folders)
        runs = [model.signatures[KEY] for model in loaded]
        images = [tf.constant(feeds["input"]) for feeds in test]
        exact, ours = (np.array([tf.nest.flatten(run(x))[0] for x in images]) for run in runs)
        yield {
            "Model": TASKS[name].title,
            "SQNR": f"{sqnr(exact, ours):.1f}",
            "Latency": f"{latencies([partial(run, images[0]) for run in runs])[1]:.2f}",
            "Size": f"{after / before:.2f}",
        }
