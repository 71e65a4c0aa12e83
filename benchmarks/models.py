"""The trained models that the benchmarks share, exported once from their public weights."""

import os
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable
from pathlib import Path

CACHE = Path(os.environ.get("EIGHTFOLD_BENCH_CACHE", Path.home() / ".cache" / "eightfold-bench"))
RUN = CACHE / "run"  # What the last run measured.

MINILM = "Xenova/all-MiniLM-L6-v2"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
WAV2VEC2 = "facebook/wav2vec2-base-960h"


def cached(name: str, export: Callable[[Path], None]) -> Path:
    path = CACHE / f"{name}.onnx"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        partial = path.with_suffix(f".{os.getpid()}.onnx")  # Two runs may export at once.
        export(partial)
        partial.rename(path)
    return path


def export_torch(module, example: dict, axes: dict, path: Path) -> None:
    import torch

    torch.onnx.export(
        module.eval(),
        tuple(example.values()),
        path,
        input_names=list(example),
        output_names=["logits"],
        dynamic_axes={**dict.fromkeys(example, axes), "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def resnet18() -> Path:
    def export(path: Path) -> None:
        import torch

        export_torch(resnet18_module(), {"input": torch.zeros(1, 3, 224, 224)}, {0: "batch"}, path)

    return cached("resnet18", export)


def resnet18_module():
    """timm's weights in a plain module: timm itself needs torchvision."""
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file
    from torch import nn

    class Block(nn.Module):
        def __init__(self, before, width):
            super().__init__()
            stride = width // before
            self.conv1 = nn.Conv2d(before, width, 3, stride, 1, bias=False)
            self.bn1 = nn.BatchNorm2d(width)
            self.conv2 = nn.Conv2d(width, width, 3, 1, 1, bias=False)
            self.bn2 = nn.BatchNorm2d(width)
            self.downsample = nn.Sequential()
            if stride > 1:
                self.downsample.append(nn.Conv2d(before, width, 1, stride, bias=False))
                self.downsample.append(nn.BatchNorm2d(width))

        def forward(self, x):
            branch = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu()))
            return (branch + self.downsample(x)).relu()

    net = nn.Sequential()
    net.add_module("conv1", nn.Conv2d(3, 64, 7, 2, 3, bias=False))
    net.add_module("bn1", nn.BatchNorm2d(64))
    net.add_module("act1", nn.ReLU())
    net.add_module("maxpool", nn.MaxPool2d(3, 2, 1))
    for stage, (before, width) in enumerate([(64, 64), (64, 128), (128, 256), (256, 512)], 1):
        net.add_module(f"layer{stage}", nn.Sequential(Block(before, width), Block(width, width)))
    net.add_module("pool", nn.AdaptiveAvgPool2d(1))
    net.add_module("flatten", nn.Flatten())
    net.add_module("fc", nn.Linear(512, 1000))
    net.load_state_dict(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))
    return net.eval()


def minilm() -> Path:
    import shutil

    from huggingface_hub import hf_hub_download

    return cached("minilm", lambda to: shutil.copy(hf_hub_download(MINILM, "onnx/model.onnx"), to))


def distilbert() -> Path:
    def export(path: Path) -> None:
        import torch
        from transformers import AutoModelForSequenceClassification

        mask = torch.ones(2, 8, dtype=torch.int64)
        mask[1, 5:] = 0
        example = {"input_ids": mask * 2000, "attention_mask": mask}
        net = logits_of(AutoModelForSequenceClassification, DISTILBERT, list(example))
        export_torch(net, example, {0: "batch", 1: "tokens"}, path)

    return cached("distilbert", export)


def logits_of(auto_class, name: str, keywords: list[str]):
    import torch

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.net = auto_class.from_pretrained(name, attn_implementation="eager")

        def forward(self, *inputs):
            return self.net(**dict(zip(keywords, inputs, strict=True))).logits

    return Logits()


def wav2vec2() -> Path:
    def export(path: Path) -> None:
        import torch
        from transformers import AutoModelForCTC

        net = logits_of(AutoModelForCTC, WAV2VEC2, ["input_values"])
        export_torch(net, {"input": torch.zeros(1, 16000)}, {0: "batch", 1: "samples"}, path)

    return cached("wav2vec2", export)


def piper(suffix: str = "") -> Path:
    """The voice, or with the suffix `.json` its table of phonemes."""
    from huggingface_hub import hf_hub_download

    name = f"en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx{suffix}"
    return Path(hf_hub_download("rhasspy/piper-voices", name)).resolve()


def from_wheel(requirement: str, member: str) -> Path:
    """A model that its makers ship inside a package."""

    def export(path: Path) -> None:
        with tempfile.TemporaryDirectory() as folder:
            pip = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"]
            subprocess.run([*pip, "--dest", folder, requirement], check=True)
            with zipfile.ZipFile(next(Path(folder).iterdir())) as wheel:
                path.write_bytes(wheel.read(member))

    return cached(Path(member).stem, export)


def silero(name: str = "silero_vad_16k_sequence") -> Path:
    return from_wheel("silero-vad==6.3", f"silero_vad/data/{name}.onnx")


def rapidocr(name: str, version: str = "1.4.4") -> Path:
    return from_wheel(
        f"rapidocr-onnxruntime=={version}", f"rapidocr_onnxruntime/models/{name}.onnx"
    )
