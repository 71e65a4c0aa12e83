"""The target `litert` beside TFLiteConverter and ai-edge-quantizer, all run in LiteRT.

    python benchmarks/tflite_peers.py --data FOLDER

The peers start from a float SavedModel and its .tflite file. Prints a Markdown table.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import models
import numpy as np
import onnx
import onnxruntime as ort
import samples
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from ai_edge_quantizer import Quantizer, recipe
from onnx.tools.update_model_dims import update_inputs_outputs_dims
from saved_model import KEY, cpu_seconds, float_saved_model, photos

import eightfold as ef
from eightfold.arithmetic import decibels
from eightfold.backends import artifact_of
from eightfold.frontends import open_model
from eightfold.graph.storage import to_proto

TOKENS = 64


def converted(folder: Path, quantize: bool = False, calibration: list | None = None) -> bytes:
    converter = tf.lite.TFLiteConverter.from_saved_model(str(folder))
    if quantize:
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    if calibration:
        converter.representative_dataset = lambda: iter(calibration)
        converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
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


def sqnr(wanted, given) -> float:
    return decibels(np.square(wanted).sum(), np.square(np.subtract(given, wanted)).sum())


def prepared(name: str, data: Path, work: Path):
    """The ONNX file, the feeds for calibration and for the test, and how to read an output."""
    if name != "minilm":
        source = (
            models.resnet18() if name == "resnet18" else data / "models/efficientnet_lite0.onnx"
        )
        key = ort.InferenceSession(source).get_inputs()[0].name
        parts = (photos(data, *part) for part in (("calibration", name, 32), ("test", name, 64)))
        return source, *([{key: x[None]} for x in part] for part in parts), lambda y, feeds: y
    model = onnx.load(models.minilm())
    names, (output,) = [x.name for x in model.graph.input], model.graph.output
    fixed = {each: [1, TOKENS] for each in names}, {output.name: [1, TOKENS, 384]}
    onnx.save(update_inputs_outputs_dims(model, *fixed), source := work / "minilm.onnx")
    padding = {"size": 1, "padding": "max_length", "max_length": TOKENS}
    parts = (samples.sentences(data, *part) for part in (("calibration", 32), ("test", 64)))
    calibration, test = (samples.tokenized(models.MINILM, x, names, **padding) for x in parts)
    return source, calibration, test, lambda y, feeds: y[feeds["attention_mask"] > 0].mean(0)


def measure(name: str, data: Path, work: Path, rounds: int) -> None:
    source, calibration, test, read = prepared(name, data, work)
    folder = float_saved_model(source, work / "float")
    float_file, static = converted(folder), calibration if name != "minilm" else None
    first = [{k: np.moveaxis(x, -1, 1) for k, x in feeds.items()} for feeds in calibration]
    config = ef.QuantConfig(target="litert", channels_last=True)
    ours = {
        "Eightfold, from ONNX": ef.quantize(source, first, config=config),
        "Eightfold, from `.tflite`": ef.quantize(float_file, calibration, target="litert"),
    }
    files = {
        "Float": float_file,
        "TFLiteConverter": converted(folder, True, static),
        "ai-edge-quantizer": by_ai_edge(float_file, static),
        **{tool: result.artifact.content for tool, result in ours.items()},
    }
    runners = {tool: runner(content) for tool, content in files.items()}
    outputs = {
        tool: [read(decode(run(encode(feeds))), feeds) for feeds in test]
        for tool, (encode, run, decode) in runners.items()
    }
    timed = {tool: (run, encode(test[0])) for tool, (encode, run, _) in runners.items()}
    times = [{tool: cpu_seconds(*each) for tool, each in timed.items()} for _ in range(rounds)]
    lifted = ort.InferenceSession(to_proto(open_model(float_file)[1]).SerializeToString())
    outputs_as_read = [read(lifted.run(None, feeds)[0], feeds) for feeds in test]
    for tool, content in files.items():
        fidelity = sqnr(outputs["Float"], outputs_as_read if tool == "Float" else outputs[tool])
        latency = statistics.median(each[tool] / each["TFLiteConverter"] for each in times)
        left = len(artifact_of(open_model(content)[1]).undelegated())
        size = len(content) / len(files["TFLiteConverter"])
        print(f"| {name} | {tool} | {fidelity:.1f} dB | {latency:.2f} | {size:.3f} | {left} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=["resnet18", "lite0", "minilm"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=150)
    arguments = parser.parse_args()
    print("| Model | File | SQNR | Latency | Size | Outside XNNPACK |\n|---|---|--:|--:|--:|--:|")
    for network in arguments.models:
        with tempfile.TemporaryDirectory() as work:
            measure(network, arguments.data, Path(work), arguments.rounds)
