"""Plants a fault and a harmless decoy in random layers, and counts how often the fault ranks first.

python benchmarks/debugger_faults.py --data FOLDER [--models resnet18 lite0 minilm] [--trials 30]
"""

import argparse
import time
from collections import Counter
from pathlib import Path

import models
import numpy as np
import samples

import eightfold as ef
from eightfold import stages
from eightfold.analysis.metrics import Fidelity
from eightfold.analysis.prediction import predictor
from eightfold.calibration.collect import Calibration, Watchlist, collect
from eightfold.data import Dataset
from eightfold.frontends import open_float
from eightfold.graph.inputs import inputs_of
from eightfold.graph.session import Session
from eightfold.quanters import AUTO, Auto, FixedRange
from eightfold.repair.check import Check

FAULT_DB, HARMLESS_DB = 3.0, 0.5
KINDS = ("4-bit weights", "narrow range", "wide range")


def case(name: str, data: Path, count: int):
    """The model's path, its calibration data, and other data to debug with."""
    if name == "minilm":
        inputs = ["input_ids", "attention_mask", "token_type_ids"]
        texts = [row["sentence"] for row in samples.table(data, "sst2_calibration")]
        parts = (texts[:64], texts[64 : 64 + count])
        return models.minilm(), *(samples.tokenized(models.MINILM, x, inputs, 1) for x in parts)
    path = models.resnet18() if name == "resnet18" else data / "models" / "efficientnet_lite0.onnx"
    calibration, test = (samples.photos(data, part, name)[0] for part in ("calibration", "test"))
    return path, calibration[::4], test[:: len(test) // count][:count].copy()


class Bench:
    """Quantizes one model again and again from one calibration, with odd settings planted."""

    def __init__(self, path: Path, calibration, test) -> None:
        self.graph = open_float(path)
        inputs = inputs_of(self.graph.model)
        draft = stages.decide(self.graph, ef.QuantConfig())
        watch = Watchlist.everything(draft.graph)
        watch = Watchlist(watch.tensors, (), watch.layers, required=False)
        self.statistics = collect(draft.graph, Calibration(Dataset(calibration, inputs)), watch)
        nodes = {node.name: node for node in draft.graph.graph}
        weighted = (nodes[site.layer] for site in draft.plan.sites if site.kind == "weight")
        self.inputs = {n.name: n.inputs[0].name for n in weighted if n.op_type != "Gather"}
        self.batches = list(Dataset(test, inputs))
        self.expected = list(
            map(predictor(self.graph.model, Session(self.graph.model)), self.batches)
        )
        self.healthy = self.quantized({})
        self.baseline = self.sqnr(self.healthy)

    def quantized(self, planted: dict[str, str]) -> ef.QuantizedModel:
        config = ef.QuantConfig()
        for layer, kind in planted.items():
            seen = self.statistics[self.inputs[layer]]
            factor = {"narrow range": 1 / 8, "wide range": 16}.get(kind)
            if factor:
                odd = FixedRange(min(seen.low, 0) * factor, seen.high * factor)
                config.add_name_config(layer, activation=odd, weight=AUTO)
            else:
                config.add_name_config(layer, activation=AUTO, weight=Auto(bits=4))
        artifact = stages.quantize_graph(self.graph, config, Calibration(), self.statistics)
        return ef.QuantizedModel(artifact, config, self.graph.model, Check())

    def sqnr(self, model: ef.QuantizedModel) -> float:
        predict = predictor(model.artifact.as_qdq(), model.artifact.session())
        fidelity = Fidelity(["output"])
        for batch, expected in zip(self.batches, self.expected, strict=True):
            fidelity.add(expected, predict(batch), None)
        return fidelity.sqnr

    def draw(self, random: np.random.Generator, trials: int):
        """Faults with their costs, and decoys. Of the decoys, the mildest few are kept."""
        layers, faults, others = list(self.inputs), [], []
        queues = {kind: list(random.permutation(layers)) for kind in KINDS}
        while len(faults) < trials and any(queues.values()):
            found = Counter(kind for _, kind, _ in faults)
            kind = min((kind for kind in KINDS if queues[kind]), key=found.__getitem__)
            layer = str(queues[kind].pop())
            cost = self.baseline - self.sqnr(self.quantized({layer: kind}))
            (faults if cost >= FAULT_DB else others).append((layer, kind, cost))
        others.sort(key=lambda each: each[2])
        return faults, [each for each in others if each[2] <= HARMLESS_DB] or others[:2]


def measure(name: str, data: Path, trials: int, count: int) -> None:
    path, calibration, test = case(name, data, count)
    bench, random = Bench(path, calibration, test), np.random.default_rng(0)
    verdict = ef.QuantizationDebugger(path, test, quantized_model=bench.healthy).verdict()
    print(f"{name}, healthy: {'no alarm' if verdict.healthy else 'ALARM'}. {verdict}", flush=True)
    faults, decoys = bench.draw(random, trials)
    first = alarms = 0
    for layer, kind, cost in faults:
        apart = [each for each in decoys if bench.inputs[each[0]] != bench.inputs[layer]] or decoys
        decoy, decoy_kind, decoy_cost = apart[random.integers(len(apart))]
        planted = bench.quantized({decoy: decoy_kind, layer: kind})
        start = time.perf_counter()
        top = ef.QuantizationDebugger(path, test, quantized_model=planted).ranking()[0]
        first += top.name == layer
        alarms += top.name == layer and top.alarm
        print(
            f"  {'found ' if top.name == layer else 'MISSED'} {kind} in {layer} ({cost:.1f} dB; "
            f"decoy {decoy_cost:.1f} dB): {top.name}, {top.cause}, {top.score:.0%}, "
            f"{'alarm' if top.alarm else 'no alarm'}, {time.perf_counter() - start:.0f} s",
            flush=True,
        )
    print(f"{name}: ranked first in {first} of {len(faults)} trials, with an alarm in {alarms}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--models", nargs="+", default=["resnet18", "lite0", "minilm"])
    parser.add_argument("--trials", type=int, default=30, help="for each model")
    parser.add_argument("--samples", type=int, default=8, help="to debug with")
    arguments = parser.parse_args()
    for model in arguments.models:
        measure(model, arguments.data, arguments.trials, arguments.samples)
