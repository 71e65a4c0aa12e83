"""Quantization-aware training on Fashion-MNIST, scored on all 10,000 test images.

    python -m benchmarks.fine_tuning

Starts from the demo's network. Each run sees the same batches at the same learning rates.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import onnxruntime as ort

import eightfold as ef
from eightfold.demo import assets
from scripts.make_demo_assets import DEBIAN_FOLDER, read_part

BATCH_SIZE = 64
CALIBRATION_IMAGES = 256
CONFIGS = {
    "8-bit weights": ef.QuantConfig(),
    "3-bit weights": ef.QuantConfig(weight=ef.quanters.Auto(bits=3)),
    "LiteRT": ef.QuantConfig(target="litert"),
    "LiteRT for microcontrollers": ef.QuantConfig(target="litert-micro"),
}


def fine_tuned(model, images, labels, rate: float):
    schedule = keras.optimizers.schedules.CosineDecay(rate, len(images) // BATCH_SIZE)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(keras.optimizers.Adam(schedule), loss)
    model.fit(images, labels, BATCH_SIZE, shuffle=False, verbose=0)
    return model


def keras_classes(model, images):
    return model.predict(images, 250, verbose=0).argmax(axis=1)


def file_classes(result, images):
    """From a plain ONNX Runtime session, with its default options, or LiteRT's interpreters."""
    if result.plan.target.startswith("litert"):
        return result.predict(images)[0].argmax(axis=1)
    session = ort.InferenceSession(result.model.SerializeToString())
    batches = np.array_split(images, max(1, len(images) // 250))
    return np.concatenate([session.run(None, {"image": x})[0] for x in batches]).argmax(axis=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--fashion-mnist", type=Path, default=DEBIAN_FOLDER, metavar="FOLDER")
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--rate", type=float, default=2e-4)
    arguments = parser.parse_args()

    (images, labels), (test_images, test_labels) = (
        read_part(arguments.fashion_mnist, part) for part in ("train", "t10k")
    )
    count = arguments.steps * BATCH_SIZE
    training = images[:count] / np.float32(255), labels[:count]
    calibration, test_images = training[0][:CALIBRATION_IMAGES], test_images / np.float32(255)

    def report(name: str, classes, reference=test_labels) -> None:
        print(f"{name:<64} {np.mean(classes == reference):.2%}", flush=True)

    model = assets.network()
    report("float: accuracy", keras_classes(model, test_images))
    control = fine_tuned(assets.network(), *training, arguments.rate)
    report("float, trained equally long: accuracy", keras_classes(control, test_images))
    for name, config in CONFIGS.items():
        calibrated = ef.quantize(model, calibration, config=config)
        report(f"{name}, calibrated: file's accuracy", file_classes(calibrated, test_images))
        # Ranges and BatchNormalization move even at rate 0. What is gained beyond that is learned.
        for run, rate in (("learning rate 0", 0.0), ("fine-tuned", arguments.rate)):
            qat = fine_tuned(ef.prepare_qat(model, calibration, config=config), *training, rate)
            shipped = file_classes(ef.convert(qat), test_images)
            report(f"{name}, {run}: file's accuracy", shipped)
        trained = keras_classes(qat, test_images)
        report(f"{name}, fine-tuned: file agrees with Keras", shipped, trained)


if __name__ == "__main__":
    main()
