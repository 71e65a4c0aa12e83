"""Quantization-aware training of a whole network, through NVIDIA's interface.

Train in float, quantize, fine-tune, and export both models to ONNX:

    python examples/nvidia_tutorial.py                  # downloads CIFAR-10
    python examples/nvidia_tutorial.py --data FOLDER    # train/<class>/ and test/<class>/
    python examples/nvidia_tutorial.py --data demo --epochs 1 --fine-tune 1
"""

import argparse
import os
from importlib.util import find_spec
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "tensorflow" if find_spec("tensorflow") else "jax")

import image_sets
import keras
import tiny_resnet

import eightfold
from eightfold.compat.tensorflow_quantization import quantize_model, utils


def main(arguments=None) -> dict[str, float]:
    options = parse(arguments)
    train, test = [(x[: options.most], y[: options.most]) for x, y in image_sets.load(options.data)]
    assets = utils.CreateAssetsFolders(options.output)
    assets.add_folder("example")
    paths, accuracy = assets.example, {}

    # 1. Train the float model, save it, and convert it.
    if options.resume and Path(paths.fp32_saved_model).exists():
        model = compiled(keras.models.load_model(paths.fp32_saved_model))
    else:
        keras.utils.set_random_seed(0)
        model = fit(compiled(tiny_resnet.model()), train, options.epochs)
        keras.models.save_model(model, paths.fp32_saved_model)
    accuracy["Float"] = score(model, test)
    utils.convert_saved_model_to_onnx(paths.fp32_saved_model, paths.fp32_onnx_model)

    # 2. Quantize a copy. Until it is trained, it rounds each batch within that batch's own range.
    quantized = compiled(quantize_model(model))
    accuracy["Straight after quantize_model"] = score(quantized, test)

    # 3. Fine-tune it, which also sets its ranges. Save it, and convert it.
    accuracy["Fine-tuned"] = score(fit(quantized, train, options.fine_tune), test)
    keras.models.save_model(quantized, paths.int8_saved_model)
    utils.convert_saved_model_to_onnx(paths.int8_saved_model, paths.int8_onnx_model)

    # 4. Measure the file itself: that is what ships.
    report = eightfold.verify(paths.fp32_onnx_model, paths.int8_onnx_model, test)
    accuracy["Exported INT8 file"] = report.quantized_accuracy

    # The extra epochs help the float model too, so a fair comparison gives it the same ones.
    if options.control:
        accuracy["Float control"] = score(fit(compiled(model), train, options.fine_tune), test)
    for stage, value in accuracy.items():
        print(f"{stage:<30} {value:.2%}")
    print(f"The file is {paths.int8_onnx_model}, {report.size_ratio:.2f} of the float one's size.")
    return accuracy


def compiled(model):
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(tiny_resnet.optimizer(lr=1e-4), loss, metrics=["accuracy"])
    return model


def fit(model, train, epochs: int):
    keras.utils.set_random_seed(0)  # So that the control sees the same batches in the same order.
    model.fit(*train, batch_size=32, epochs=epochs, validation_split=0.1, verbose=2)
    return model


def score(model, test) -> float:
    return model.evaluate(*test, verbose=0)[1]


def parse(arguments):
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--data", help="a folder of images, or `demo`; by default CIFAR-10")
    parser.add_argument("--output", default="tutorial_assets", help="the folder for the models")
    parser.add_argument("--epochs", type=int, default=10, help="of float training")
    parser.add_argument("--fine-tune", type=int, default=2, help="epochs with quantization")
    parser.add_argument("--most", type=int, help="use no more images than this")
    parser.add_argument("--control", action="store_true", help="also fine-tune the float model")
    parser.add_argument("--resume", action="store_true", help="reuse the saved float model")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    main()
