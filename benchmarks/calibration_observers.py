"""The SQNR that each activation observer gives on trained models, in dB.

python benchmarks/calibration_observers.py --data FOLDER
"""

import argparse
from pathlib import Path

import numpy as np
import onnx
from peers_cases import CASES, Case

import eightfold as ef
from eightfold import quanters
from eightfold.arithmetic import decibels

OBSERVERS = (
    quanters.MinMax(),
    quanters.AverageMinMax(),
    quanters.MovingAverage(),
    quanters.Percentile(),
    quanters.Percentile(99.99),
    quanters.MSE(),
    quanters.Entropy(),
)


def outputs(model: onnx.ModelProto, case: Case, batches: list[dict]) -> np.ndarray:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return np.concatenate([case.read(session.run(None, feeds)[0], feeds) for feeds in batches])


def column(case: Case, data: Path, count: int) -> list[float]:
    model, batches = case.path(data), case.batches(data, "test", count)
    statistics = ef.collect_statistics(model, case.calibration(data))
    expected, figures = outputs(onnx.load(model), case, batches), []
    for observer in OBSERVERS:
        result = ef.quantize(model, config=ef.QuantConfig(observer), statistics=statistics)
        error = outputs(result.model, case, batches) - expected
        figures.append(decibels(np.square(expected).sum(), np.square(error).sum()))
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--samples", type=int, default=100)
    default = ["resnet18", "lite0", "minilm", "distilbert"]
    parser.add_argument("--models", nargs="+", choices=CASES, default=default)
    options = parser.parse_args()
    cases = [CASES[name] for name in options.models]
    columns = [column(case, options.data, options.samples) for case in cases]
    print("| Observer |", " | ".join(case.title for case in cases), "|")
    print("|---" * (len(cases) + 1) + "|")
    for observer, *figures in zip(OBSERVERS, *columns, strict=True):
        print(f"| `{observer!r}` |", " | ".join(f"{figure:.1f}" for figure in figures), "|")


if __name__ == "__main__":
    main()
