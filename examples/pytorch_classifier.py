"""Quantizes a PyTorch classifier after training, and then with quantization-aware training.

It draws its own digits, so it needs no download. Run `python examples/pytorch_classifier.py`.
"""

import argparse
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageDraw
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import eightfold as ef


def main(arguments=None) -> dict[str, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=4000, help="how many to train on")
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for the files")
    options = parser.parse_args(arguments)
    torch.manual_seed(0)
    train, test = digits(options.images, seed=0), digits(1000, seed=1)
    model = fit(network(), train, epochs=5, rate=1e-2)
    calibration = train.dataset.tensors[0][:100]

    # Post-training quantization needs only some inputs. At 8 bits it is usually enough.
    files = {"8 bits": ef.quantize(model, calibration)}

    # With fewer bits it loses accuracy, and fine-tuning wins some of that back.
    config = ef.QuantConfig(weight=ef.quanters.Auto(bits=4), repair=False)
    qat = ef.prepare_qat(model, calibration, config=config)
    files["4-bit weights"] = ef.convert(qat)
    files["4-bit weights, fine-tuned"] = ef.convert(fit(qat, train, epochs=2, rate=1e-3))

    # `verify` runs each file in ONNX Runtime, on digits that neither trained nor calibrated it.
    reports = {name: ef.verify(model, file, test) for name, file in files.items()}
    accuracy = {"Float": reports["8 bits"].float_accuracy}
    accuracy |= {name: report.quantized_accuracy for name, report in reports.items()}
    for name, value in accuracy.items():
        print(f"{name:<28} {value:.1%}")
    files["8 bits"].save(options.output / "digits.int8.onnx")
    return accuracy


def digits(count: int, seed: int) -> DataLoader:
    """Batches of noisy digits, of random sizes and at random places and angles."""
    random = np.random.default_rng(seed)
    labels, images = random.integers(0, 10, count), []
    for label in labels:
        image = Image.new("L", (24, 24))
        centre, size = tuple(random.uniform(9, 15, 2)), random.uniform(13, 20)
        ImageDraw.Draw(image).text(centre, str(label), fill=255, anchor="mm", font_size=size)
        pixels = np.asarray(image.rotate(random.uniform(-25, 25))) / 255
        images.append(pixels + random.normal(0, 0.15, pixels.shape))
    tensors = torch.tensor(np.array(images), dtype=torch.float32)[:, None], torch.tensor(labels)
    return DataLoader(TensorDataset(*tensors), batch_size=50)


def network() -> nn.Module:
    layers = []
    for inputs, outputs, stride in ((1, 16, 1), (16, 32, 2), (32, 64, 2)):
        layers += [nn.Conv2d(inputs, outputs, 3, stride), nn.BatchNorm2d(outputs), nn.ReLU()]
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10))


def fit(model: nn.Module, batches: DataLoader, epochs: int, rate: float) -> nn.Module:
    """An ordinary training loop, which serves the float model and the QAT model alike."""
    optimizer = torch.optim.Adam(model.train().parameters(), rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, epochs * len(batches))
    for _ in range(epochs):
        for images, labels in batches:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
            schedule.step()
    return model.eval()


if __name__ == "__main__":
    main()
