"""Finds the layers that INT8 hurts, and keeps them in float, through TFLite's interface.

    python examples/tflite_debugger.py                  # the demo's network and images
    python examples/tflite_debugger.py --output FOLDER --most 200

It runs on TensorFlow's own debugger too: set `lite = tf.lite.experimental` in place of the import.
"""

import argparse
import csv
import os
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "tensorflow")

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

from eightfold.compat import tf_lite as lite
from eightfold.demo import assets

# Rounding alone leaves an error of 1 / sqrt(12), or 0.29, of a step.
SUSPECT_ERROR = 0.7


def main(arguments=None) -> dict[str, float]:
    settings = parse(arguments)
    settings.output.mkdir(parents=True, exist_ok=True)
    (train, _), test = assets.fashion_mnist()
    test = [part[: settings.most] for part in test]

    def samples():
        for image in train[: min(settings.most, 100)]:
            yield [image[None]]

    converter = tf.lite.TFLiteConverter.from_keras_model(assets.network())
    float_model = converter.convert()
    accuracy = {"Float": score(float_model, *test)}
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = samples

    # 1. Quantize the whole model, and measure each layer's own error.
    debugger = lite.QuantizationDebugger(converter=converter, debug_dataset=samples)
    accuracy["All in INT8"] = score(debugger.get_nondebug_quantized_model(), *test)
    debugger.run()
    with (settings.output / "layers.csv").open("w", newline="") as file:
        debugger.layer_statistics_dump(file)

    # 2. An error means most when it is counted in steps of the layer's output.
    with (settings.output / "layers.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    print(f"{'Operator':<18} {'Range':>8} {'RMSE/scale':>10}  Tensor")
    for row in rows:
        scale = float(row["scale"])
        row["error"] = float(row["mean_squared_error"]) ** 0.5 / scale
        name = row["tensor_name"].partition(";")[0]
        print(f"{row['op_name']:<18} {255 * scale:>8.2f} {row['error']:>10.2f}  {name}")

    # 3. Add metrics of your own: on a layer's error, on its two tensors, and on the outputs.
    options = lite.QuantizationDebugOptions(
        layer_debug_metrics={"mean_abs_error": lambda error: np.abs(error).mean()},
        layer_direct_compare_metrics={"correlation": correlation},
        model_debug_metrics={"same_class": lambda a, b: a[0].argmax() == b[0].argmax()},
    )
    # A debug model is a file, so it can be measured later, with no converter.
    measured = lite.QuantizationDebugger(
        quant_debug_model_content=debugger.get_debug_quantized_model(),
        float_model_content=float_model,
        debug_dataset=samples,
        debug_options=options,
    )
    measured.run()
    lowest = min(layer["correlation"] for layer in measured.layer_statistics.values())
    print(f"The lowest correlation of any layer with its float result is {lowest:.5f}.")
    print(
        f"The two models choose the same class for {measured.model_statistics['same_class']:.0%}."
    )

    # 4. Keep the suspects in float, or else the worst layer. Then try a whole kind of operator.
    suspects = [row for row in rows if row["error"] > SUSPECT_ERROR]
    suspects = suspects or [max(rows, key=lambda row: row["error"])]
    choices = {
        "Suspects in float": {"denylisted_nodes": [row["tensor_name"] for row in suspects]},
        "MEAN in float": {"denylisted_ops": ["MEAN"]},
    }
    for label, denylist in choices.items():
        debugger.options = lite.QuantizationDebugOptions(**denylist)
        model = debugger.get_nondebug_quantized_model()
        (settings.output / f"{label.lower().replace(' ', '_')}.tflite").write_bytes(model)
        accuracy[label] = score(model, *test)

    for label, value in accuracy.items():
        print(f"{label:<18} {value:.2%}")
    return accuracy


def correlation(floats, codes, scale, zero_point) -> float:
    dequantized = (codes.astype(np.float32) - zero_point) * scale
    return np.corrcoef(floats.ravel(), dequantized.ravel())[0, 1]


def score(model: bytes, images, labels) -> float:
    run = Interpreter(model_content=model).get_signature_runner()
    (name,) = run.get_input_details()
    (logits,) = run(**{name: images}).values()
    return float(np.mean(logits.argmax(axis=1) == labels))


def parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--output", type=Path, default="debugger_assets", help="a folder to fill")
    parser.add_argument("--most", type=int, default=10_000, help="use no more images than this")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    main()
