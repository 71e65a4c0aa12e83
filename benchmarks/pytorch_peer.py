"""PyTorch modules after training: Eightfold's file in ONNX Runtime, beside torchao's module."""

import copy
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch._inductor.config
import transformers
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e
from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

import eightfold as ef
from benchmarks import models
from benchmarks.measuring import Score, session, sqnr
from benchmarks.page import Row, machine
from benchmarks.tasks import TASKS
from eightfold.evaluate.timing import interleaved_medians

Predict = Callable[[dict], np.ndarray]


def tensors(feeds: dict) -> tuple[torch.Tensor, ...]:
    return tuple(map(torch.from_numpy, feeds.values()))


def static(model: torch.nn.Module, calibration: list[dict]) -> torch.nn.Module:
    """torchao's recipe for x86, with the 7-bit activations that it advises without VNNI."""
    config = x86.get_default_x86_inductor_quantization_config(
        reduce_range="without VNNI" in machine()
    )
    program = torch.export.export(model, tensors(calibration[0])).module()
    observed = prepare_pt2e(program, x86.X86InductorQuantizer().set_global(config))
    for feeds in calibration:
        observed(*tensors(feeds))
    return convert_pt2e(observed)


def dynamic(model: torch.nn.Module, calibration: list[dict]) -> torch.nn.Module:
    quantize_(model, Int8DynamicActivationInt8WeightConfig())
    return model


def compiled(model: torch.nn.Module) -> Predict:
    """torchao's integer kernels come only with `torch.compile`, which needs a C++ compiler."""
    run = torch.compile(model)
    return lambda feeds: run(*tensors(feeds)).numpy()


def _rows(name: str, model: torch.nn.Module, peers: dict, data: Path) -> Iterator[Row]:
    task = TASKS[name]
    calibration, test = task.calibration(data), task.test(data)
    file = session(ef.quantize(model, [*map(tensors, calibration)]).model.SerializeToString())
    names = [each.name for each in file.get_inputs()]
    runs: dict[str, Predict] = {
        "PyTorch, float": lambda feeds: model(*tensors(feeds)).numpy(),
        **{x: compiled(peer(copy.deepcopy(model), calibration)) for x, peer in peers.items()},
        "Eightfold": lambda x: file.run(None, dict(zip(names, x.values(), strict=True)))[0],
    }
    exact, *outputs = (np.concatenate([*map(run, test)]) for run in runs.values())
    unit, *times = interleaved_medians([partial(run, test[0]) for run in runs.values()], 8)
    for tool, found, time in zip(list(runs)[1:], outputs, times, strict=True):
        yield {
            "Model": task.title,
            "Tool": tool,
            "Top-1 as float, %": Score.percent(found.argmax(1) == exact.argmax(1)).shown(),
            "SQNR": f"{sqnr(exact, found):.1f}",
            "Latency": f"{time / unit:.2f}",
        }


def pytorch(data: Path) -> Iterator[Row]:
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    torch._inductor.config.freezing = True  # Only frozen weights are packed for integer kernels.
    kind, inputs = transformers.AutoModelForSequenceClassification, ["input_ids", "attention_mask"]
    text = models.logits_of(kind, models.DISTILBERT, inputs).eval()
    peers = {"torchao, static": static, "torchao, dynamic": dynamic}
    with torch.no_grad():
        yield from _rows("resnet18", models.resnet18_module(), {"torchao, static": static}, data)
        yield from _rows("distilbert-16", text, peers, data)
