"""The target `openvino` beside NNCF, both run in OpenVINO on one thread."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import recipes
from benchmarks.measuring import sqnr_with_margin
from benchmarks.page import Row
from benchmarks.tasks import TASKS
from eightfold.backends.openvino import OpenVinoSession
from eightfold.evaluate.timing import interleaved_medians
from eightfold.graph.storage import read_onnx


def openvino(data: Path) -> Iterator[Row]:
    for task in (TASKS["resnet18"], TASKS["lite0"], TASKS["minilm-128"]):
        with tempfile.TemporaryDirectory() as folder:
            paths = task.path(data), Path(folder, "ours.onnx"), Path(folder, "nncf.onnx")
            recipes.ours(task, data, paths[1], target="openvino")
            recipes.nncf(task, data, paths[2])
            runs = [OpenVinoSession(read_onnx(path), threads=1) for path in paths]
        test = task.test(data)
        exact, ours, theirs = (task.read(run, test) for run in runs)
        times = interleaved_medians([partial(run, test[0]) for run in runs], 5)
        yield {
            "Model": task.title,
            "SQNR": sqnr_with_margin(exact, ours),
            "NNCF's SQNR": sqnr_with_margin(exact, theirs),
            "Latency": f"{times[1] / times[0]:.2f}",
            "NNCF's latency": f"{times[2] / times[0]:.2f}",
        }
