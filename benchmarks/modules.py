"""Modules of PyTorch and Paddle: a QAT step beside the peers', and the files that they give."""

import copy
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers

import eightfold as ef
from benchmarks import samples
from benchmarks.models import DISTILBERT
from benchmarks.page import Row
from eightfold.evaluate.timing import interleaved_medians
from tests.frontends.eager.networks import in_paddle, in_torch, outputs, steps_apart, unit
from tests.support import run, run_all, session, sqnr

RESNET = "microsoft/resnet-50"


def small_resnet(nn, channels: int = 3):
    class Block(nn.Module):
        def __init__(self, width):
            super().__init__()
            self.body = nn.Sequential(
                unit(nn, width, width, 3, nn.ReLU()), unit(nn, width, width, 3)
            )

        def forward(self, x):
            return nn.F.relu(x + self.body(x))

    stages = [unit(nn, channels, 32, 3, nn.ReLU()), Block(32)]
    for width in (64, 128):
        stages += [unit(nn, width // 2, width, 3, nn.ReLU(), nn.MaxPool2d(2)), Block(width)]
    return nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10))


def sentiment(data: Path, name: str, size: int = 16, **options):
    """Batches of SST-2, and their labels."""
    rows, encode = samples.table(data, name), transformers.AutoTokenizer.from_pretrained(DISTILBERT)
    options = {"padding": True, "truncation": True, "return_tensors": "pt", **options}
    texts = [row["sentence"] for row in rows]
    texts += samples.sentences(data, "calibration", 64) if "calibration" in name else []
    batches = (encode(texts[at : at + size], **options) for at in range(0, len(texts), size))
    feeds = [{key: each[key] for key in ("input_ids", "attention_mask")} for each in batches]
    return feeds, np.array([int(row.get("label", 0)) for row in rows])


def distilbert(**options):
    return transformers.AutoModelForSequenceClassification.from_pretrained(DISTILBERT, **options)


def with_pt2e(model, feeds: dict):
    from torchao.quantization.pt2e.quantize_pt2e import prepare_qat_pt2e
    from torchao.testing.pt2e import _xnnpack_quantizer as xnnpack

    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True, is_qat=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    quantizer.transform_for_annotation = lambda model: model  # It fails on DistilBERT.
    program = torch.export.export(copy.deepcopy(model).train(), tuple(feeds.values()))
    return prepare_qat_pt2e(program.module(), quantizer)


def with_paddles_own(model, feeds: dict):
    from paddle.quantization import QAT, QuantConfig, quanters

    quanter = quanters.FakeQuanterWithAbsMaxObserver()
    return QAT(QuantConfig(quanter, quanter)).quantize(model)


def adam(nn, model, rate: float):
    """A function that takes one step on a loss."""
    if nn.name == "torch":
        optimizer = torch.optim.Adam(model.parameters(), rate)
        return lambda loss: (loss.backward(), optimizer.step(), optimizer.zero_grad())
    import paddle

    optimizer = paddle.optimizer.Adam(rate, parameters=model.parameters())
    return lambda loss: (loss.backward(), optimizer.step(), optimizer.clear_grad())


def module_steps(data: Path) -> Iterator[Row]:
    images = np.random.default_rng(0).standard_normal((32, 3, 32, 32), "f")
    texts = sentiment(data, "sst2_calibration", padding="max_length", max_length=64)[0][0]
    pytorch, paddle = in_torch(), in_paddle()
    cases = [
        (
            "PyTorch, small ResNet",
            pytorch,
            small_resnet(pytorch),
            {"input": torch.tensor(images)},
            with_pt2e,
        ),
        ("PyTorch, DistilBERT", pytorch, distilbert(), texts, with_pt2e),
        (
            "Paddle, small ResNet",
            paddle,
            small_resnet(paddle),
            {"input": paddle.tensor(images)},
            with_paddles_own,
        ),
    ]
    for name, nn, model, feeds, peer in cases:
        model.train()
        qat = ef.prepare_qat(model, feeds, config=ef.QuantConfig(repair=False))

        def step(model, update, feeds=feeds):
            result = model(*feeds.values())
            update((getattr(result, "logits", result) ** 2).mean())

        every = (model, qat, peer(model, feeds))
        times = interleaved_medians([partial(step, x, adam(nn, x, 1e-6)) for x in every], 25)
        ours, theirs = (f"{time / times[0]:.2f}" for time in times[1:])
        yield {"Model": name, "Step": ours, "The framework's own QAT": theirs}


def module_fashion(data: Path) -> Iterator[Row]:
    """200 float steps, and 100 with quantizers."""
    from scripts.make_demo_assets import DEBIAN_FOLDER, read_part

    parts = (read_part(DEBIAN_FOLDER, part) for part in ("train", "t10k"))
    (images, labels), (test, truth) = (
        (x.reshape(-1, 1, 28, 28) / np.float32(255), y) for x, y in parts
    )
    for nn in (in_torch(), in_paddle()):

        def trained(model, rate: float, numbers: range, nn=nn):
            update = adam(nn, model, rate)
            model.train()
            for rows in (slice(32 * at, 32 * at + 32) for at in numbers):
                wanted = nn.tensor(labels[rows].astype("int64"))
                update(nn.F.cross_entropy(model(nn.tensor(images[rows])), wanted))
            model.eval()
            return model

        nn.seed(0)
        model = trained(small_resnet(nn, 1), 1e-3, range(200))
        qat = trained(ef.prepare_qat(model, images[:128]), 1e-4, range(200, 300))
        file, batches = session(ef.convert(qat)), np.split(test, 200)
        ours = np.concatenate([outputs(nn, qat, {"x": x})[0] for x in batches]).argmax(1)
        shipped = np.concatenate([file.run(None, {"input": x})[0] for x in batches]).argmax(1)
        yield {
            "Framework": nn.name,
            "Accuracy": f"{np.mean(shipped == truth):.2%}",
            "Agrees with the QAT model": f"{np.mean(ours == shipped):.2%}",
        }


def routes(data: Path) -> Iterator[Row]:
    """As a module, and through the file that PyTorch's exporter writes."""

    def photos(split: str, count: int):
        images = samples.photos(data, split, "resnet18", count, 128 // count)[0]
        return [{"pixel_values": torch.tensor(x)} for x in np.split(images, count // 4)]

    texts = [sentiment(data, name)[0][:8] for name in ("sst2_calibration", "sst2_dev")]
    resnet = transformers.AutoModelForImageClassification.from_pretrained(RESNET)
    for model, calibration, test in (
        (distilbert(), *texts),
        (resnet, photos("calibration", 32), photos("test", 64)),
    ):
        example, free = calibration[0], torch.export.Dim.DYNAMIC
        axes = {
            name: dict.fromkeys(range(2 if x.ndim == 2 else 1), free) for name, x in example.items()
        }
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            path = f"{folder}/float.onnx"
            torch.onnx.export(model, (), path, kwargs=example, dynamic_shapes=axes, verbose=False)
            files = [session(ef.quantize(each, calibration)) for each in (model, path)]
            expected = np.concatenate([model(**each).logits for each in test])
        test = [{name: x.numpy() for name, x in each.items()} for each in test]
        found = [np.concatenate([file.run(None, each)[0] for each in test]) for file in files]
        one = {name: x[:1] for name, x in test[0].items()}
        times = interleaved_medians([partial(file.run, None, one) for file in files], 20)
        yield {
            "Model": type(model).__name__,
            "SQNR as a module": f"{sqnr(expected, found[0]):.1f}",
            "From ONNX": f"{sqnr(expected, found[1]):.1f}",
            "Latency, of that from ONNX": f"{times[0] / times[1]:.3f}",
        }


def ties(data: Path) -> Iterator[Row]:
    """Why a deep, untrained network is some steps from its file: it is as far from itself."""
    torch.manual_seed(0)
    config = transformers.MobileNetV2Config(image_size=64, tf_padding=False, num_labels=10)
    model, nn = transformers.MobileNetV2ForImageClassification(config), in_torch()
    feeds = {"pixel_values": np.random.default_rng(0).standard_normal((64, 3, 64, 64), "f")}
    for module in model.modules():
        module.momentum = 1.0 if isinstance(module, torch.nn.BatchNorm2d) else None
    outputs(nn, model.train(), feeds)
    qat = ef.prepare_qat(model.eval(), feeds, effort="fast")
    result, trained = ef.convert(qat), outputs(nn, qat, feeds)
    with torch.backends.mkldnn.flags(enabled=False):
        summed_otherwise = outputs(nn, qat, feeds)
    fused = [run(result, feeds)]
    pairs = {
        "the QAT model and the file": (trained, fused),
        "the QAT model on two kernels of PyTorch": (trained, summed_otherwise),
        "the file with and without fusion": (run_all(result, feeds, fuse=False), fused),
    }
    for name, pair in pairs.items():
        yield {"MobileNetV2": name, "Steps apart": f"{steps_apart(*pair):.2f}"}
