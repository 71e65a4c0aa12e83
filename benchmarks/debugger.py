"""What the debugger costs, and how often it ranks a planted fault first."""

from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime as ort

import eightfold as ef
from benchmarks import measuring, models, samples
from benchmarks.page import Row
from eightfold.calibration.collect import Calibration, Watchlist, collect
from eightfold.data import Dataset
from eightfold.evaluate.check import Check
from eightfold.evaluate.fidelity import Fidelity
from eightfold.evaluate.prediction import predictor
from eightfold.frontends import open_float
from eightfold.graph.inputs import inputs_of
from eightfold.graph.session import Session
from eightfold.pipeline import Pipeline
from eightfold.quanters import AUTO, Auto, FixedRange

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
        draft = Pipeline(self.graph).placed(ef.QuantConfig())
        watch = Watchlist.everything(draft.graph)
        watch = Watchlist(watch.tensors, (), watch.layers, required=False)
        self.statistics = collect(
            draft.graph, Calibration(Dataset(calibration, inputs)), watch
        ).whole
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
        artifact = Pipeline(self.graph, saved=self.statistics).build(config)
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


def faults(data: Path, trials: int = 10) -> Iterator[Row]:
    """Each trial plants a fault that costs 3 dB or more, and a harmless decoy, in random layers."""
    for name in ("resnet18", "lite0", "minilm"):
        path, calibration, test = case(name, data, 8)
        bench, random, first = Bench(path, calibration, test), np.random.default_rng(0), 0
        debugger = partial(ef.QuantizationDebugger, path, test)
        planted, decoys = bench.draw(random, trials)
        for layer, kind, _ in planted:
            apart = [x for x in decoys if bench.inputs[x[0]] != bench.inputs[layer]] or decoys
            decoy, decoy_kind, _ = apart[random.integers(len(apart))]
            faulty = bench.quantized({decoy: decoy_kind, layer: kind})
            first += debugger(quantized_model=faulty).ranking()[0].name == layer
        is_quiet = debugger(quantized_model=bench.healthy).verdict().healthy
        yield {
            "Model": name,
            "Fault ranked first": f"{first} of {len(planted)}",
            "Alarm on the healthy model": "No" if is_quiet else "Yes",
        }


def _run_on_repeats(photos: np.ndarray, count: int) -> None:
    def data():
        return (photos[at % len(photos)][None] for at in range(count))

    ef.QuantizationDebugger(models.resnet18(), data).run()


def debugger_cost(data: Path) -> Iterator[Row]:
    photos = samples.photos(data, "test", "resnet18", 32)[0]
    few, many = (measuring.cost_of(partial(_run_on_repeats, photos, n)) for n in (32, 128))
    debugger = ef.QuantizationDebugger(models.resnet18(), photos)
    session = ort.InferenceSession(models.resnet18())
    jobs = [lambda: [session.run(None, {"input": x[None]}) for x in photos], debugger.run]
    inference, run = measuring.median_seconds(jobs, 3)
    yield {
        "`run()`": f"{run / inference:.1f}",
        "`ranking()`": f"{measuring.seconds(debugger.ranking) / inference:.1f}",
        "Peak MiB": f"{few.mebibytes:.0f}",
        "Peak MiB at 128 photos": f"{many.mebibytes:.0f}",
    }
