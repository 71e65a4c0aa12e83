"""Shows that a change to the code leaves the files as they were.

Run `record` before the change and after it, into two folders, and then `compare`. A file counts as
the same if its bytes are, metadata aside; or if only the names and the order of its nodes differ.
"""

import argparse
import hashlib
import json
import logging
import sys
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx

import eightfold as ef
from benchmarks import models, samples
from eightfold.backends.litert.parsing import parse
from eightfold.backends.litert.serializing import serialize
from eightfold.quanters import Auto, Dynamic, LearnedStep, MinMax
from tests.algorithms import activations, networks, random_graphs, streams
from tests.placement import networks as placed
from tests.search import cases
from tests.support import normal, random_networks
from tests.support.random_graphs import random_graph

CONFIGS = {
    "default": ef.QuantConfig(),
    "fast": ef.QuantConfig(effort="fast"),
    "high": ef.QuantConfig(effort="high"),
    "avx2": ef.QuantConfig(target="onnxruntime-avx2"),
    "openvino": ef.QuantConfig(target="openvino"),
    "tensorrt": ef.QuantConfig(target="tensorrt"),
    "tensorrt-high": ef.QuantConfig(target="tensorrt", effort="high", float16=True),
    "litert": ef.QuantConfig(target="litert"),
    "litert-high": ef.QuantConfig(target="litert", effort="high"),
    "micro": ef.QuantConfig(target="litert-micro"),
    "integer-io": ef.QuantConfig(integer_io=True),
    "dynamic": ef.QuantConfig(Dynamic()),
    "blocks": ef.QuantConfig(None, Auto(bits=4, block_size=16)),
    "16-bit": ef.QuantConfig(Auto(bits=16)),
    "per-tensor": ef.QuantConfig(Auto(), Auto(per_channel=False), effort="high"),
    "min-max": ef.QuantConfig(MinMax(bits=7), MinMax()),
}
TRAINED = {
    **{name: CONFIGS[name] for name in ("default", "fast", "high", "tensorrt", "litert")},
    "learned": ef.QuantConfig(LearnedStep(bits=6), LearnedStep(bits=4)),
}


@dataclass(frozen=True)
class Case:
    """`make` gives a result, which is then measured on the `unseen` data."""

    name: str
    make: Callable[[], ef.QuantizedModel]
    unseen: object


def _in_turn(name: str, model, data, unseen, first: int, count: int) -> Iterator[Case]:
    """The default, and `count` more of the configs, so that the models share them out."""
    names = [*CONFIGS][1:]
    for key in ("default", *(names[(first * count + at) % len(names)] for at in range(count))):
        yield Case(f"{name} {key}", partial(ef.quantize, model, data, config=CONFIGS[key]), unseen)


def _small_models() -> Iterator[tuple[str, object, np.ndarray]]:
    for seed in range(24):
        yield f"layers-{seed}", random_networks.random_model(seed), normal(24, 8, 6, 6)
        yield f"operators-{seed}", *random_graph(seed)
    for family, count in {"images": 24, "patches": 10, "words": 6}.items():
        for seed in range(count):
            yield f"{family}-{seed}", *random_graphs.random_model(family, seed)
    for network in placed.ALL:
        yield network.__name__, network(), placed.X
    for name, body in streams.STREAMS.items():
        for turn in range(3):
            yield f"stream of {name}-{turn}", streams.uneven(body), normal(32, 8, 12, 12)
    for name, body in activations.IN_INTEGERS.items():
        yield name, activations.between_convolutions(body), normal(16, 16, 12, 12)
    last_token = "at = Constant<value = int64 {-1}>() y = Gather<axis = 1>(sum, at)"
    for norm in networks.NORMS:
        yield f"block-{norm}", networks.block(norm), networks.tokens()
        yield f"token-{norm}", networks.block(norm, "norm", last_token, "N, 32"), networks.tokens()


def small(data: Path | None) -> Iterator[Case]:
    for number, (name, model, x) in enumerate(_small_models()):
        unseen = np.random.default_rng(1).permutation(x.ravel()).reshape(x.shape)[:8]
        yield from _in_turn(name, model, x, unseen, number, 3)


def searches(data: Path | None) -> Iterator[Case]:
    ruined = (cases.outlier_channel, cases.outlier_after_a_float_layer)
    ruined += (cases.samples_of_unlike_sizes, cases.logarithm_of_an_energy)
    named = {case.__name__: case() for case in ruined}
    named["stubborn"] = cases.stubborn(), normal(40, 16)
    for name, (model, x) in named.items():
        for key in ("default", "high", "openvino", "litert", "integer-io"):
            yield Case(f"{name} {key}", partial(ef.quantize, model, x, config=CONFIGS[key]), x)
        for budget in (22, 32, 45):
            yield Case(f"{name} tune-{budget}", partial(ef.tune, model, x, min_sqnr=budget), x)


def modules(data: Path | None) -> Iterator[Case]:
    from tests.frontends.eager import networks as eager

    def trained(nn, model, feeds, config):
        qat = ef.prepare_qat(model, feeds, config=config)
        return ef.convert(eager.train(nn, qat, feeds, steps=2, rate=1e-4))

    for nn in (eager.in_torch(), eager.in_paddle()):
        for network in (eager.residual, eager.mobile, eager.transformer):
            model, feeds = eager.made(nn, network)
            model = eager.uneven(nn, model)
            for key, config in TRAINED.items():
                if nn.name == "paddle" or key in ("default", "high"):  # PyTorch exports slowly.
                    name = f"{nn.name} {network.__name__} {key}"
                    yield Case(name, partial(trained, nn, model, feeds, config), feeds)


def keras_models(data: Path | None) -> Iterator[Case]:
    from tests.support import keras_models as made

    def converted(model, x, config):
        return ef.convert(ef.prepare_qat(model, x, config=config))

    for name, (model, x) in {
        "cnn": (made.small_cnn(), normal(32, 16, 16, 3)),
        "subclassed": (made.subclassed(), normal(32, 8, 8, 3)),
        "sequence": (made.stored_model(), normal(32, 4, 8)),
        "mobile": (made.mobile(), normal(32, 8, 8, 3)),
    }.items():
        for key, config in TRAINED.items():
            yield Case(f"keras {name} {key}", partial(converted, model, x, config), x)


def real(data: Path | None) -> Iterator[Case]:
    @cache
    def photos(model: str, split: str) -> np.ndarray:
        return samples.photos(data, split, model, 24)[0]

    def texts(split: str) -> list[dict]:
        inputs = ["input_ids", "attention_mask", "token_type_ids"]
        return samples.tokenized(models.MINILM, samples.sentences(data, split, 32), inputs)

    inputs = {
        "resnet18": (models.resnet18(), partial(photos, "resnet18")),
        "lite0": (data / "models/efficientnet_lite0.onnx", partial(photos, "lite0")),
        "minilm": (models.minilm(), texts),
        "ocr-direction": (
            models.rapidocr("ch_ppocr_mobile_v2.0_cls_infer"),
            lambda split: photos("vit", split)[..., :48, :192].copy(),
        ),
        "ocr-detector": (
            models.rapidocr("ch_PP-OCRv4_det_infer"),
            lambda split: photos("vit", split)[..., :128, :128].copy(),
        ),
        "resnet8": (
            data / "models/mlperf_tiny/pretrainedResnet.tflite",
            lambda split: np.moveaxis(photos("vit", split)[..., ::7, ::7], 1, -1) * 127.5 + 127.5,
        ),
    }
    wanted = {
        "resnet18": ("default", "tensorrt"),
        "lite0": ("default", "high", "openvino", "litert"),
        "minilm": ("default", "fast", "litert"),
        "ocr-direction": ("default", "high", "openvino", "litert"),
        "ocr-detector": ("default",),
        "resnet8": ("default", "high", "litert", "micro"),
    }
    for name, (path, split) in inputs.items():
        for key in wanted[name]:
            make = partial(ef.quantize, path, split("calibration"), config=CONFIGS[key])
            yield Case(f"{name} {key}", make, split("test"))


GROUPS = {each.__name__: each for each in (small, searches, modules, keras_models, real)}


def _digest(*parts: object) -> str:
    whole = b"|".join(x if isinstance(x, bytes) else repr(x).encode() for x in parts)
    return hashlib.sha256(whole).hexdigest()[:16]


def _onnx_digests(path: Path) -> tuple[str, str]:
    """Of its bytes; and of what each output computes, whatever the tensors' names."""
    model = onnx.load(path)
    del model.metadata_props[:]
    known = {x.name: _digest(x.name, x.type.SerializeToString()) for x in model.graph.input}
    for tensor in model.graph.initializer:
        values = onnx.numpy_helper.to_array(tensor).tobytes()
        known[tensor.name] = _digest(tensor.data_type, [*tensor.dims], values)
    for node in model.graph.node:
        attributes = sorted(each.SerializeToString() for each in node.attribute)
        own = _digest(node.op_type, *attributes, *map(known.get, node.input))
        known |= {name: _digest(own, at) for at, name in enumerate(node.output)}
    outputs = (known[x.name] for x in model.graph.output)
    return _digest(model.SerializeToString()), _digest(len(model.graph.node), *outputs)


def _tflite_digests(path: Path) -> tuple[str, str]:
    model, made = parse(path.read_bytes()), {}

    def digest_of(x) -> str | None:
        if x is None:
            return None
        coding = x.quantization and [x.quantization.scale, x.quantization.zero_point]
        arrays = [each.tobytes() for each in (x.data, *(coding or ())) if each is not None]
        return _digest(made.get(x), x.dtype, x.shape, *arrays)

    for each in model.operators:
        own = _digest(each.kind, sorted(each.options.items()), *map(digest_of, each.inputs))
        made |= {tensor: (own, at) for at, tensor in enumerate(each.outputs)}
    outputs = map(digest_of, model.outputs.values())
    return _digest(serialize(replace(model, metadata={}))), _digest(len(model.operators), *outputs)


def _row(case: Case, folder: Path) -> dict:
    start = time.process_time()
    try:
        result = case.make()
    except ef.AccuracyError as error:
        result = error.result
    except ef.EightfoldError as error:
        return {"refusal": str(error)}
    seconds, is_tflite = time.process_time() - start, result.plan.target.startswith("litert")
    result.save(path := folder / f"{case.name}.{'tflite' if is_tflite else 'onnx'}")
    content, function = (_tflite_digests if is_tflite else _onnx_digests)(path)
    return {
        "bytes": content,
        "function": function,
        "sqnr": _sqnr(result, case.unseen),
        "float layers": len(result.plan.float_layers),
        "size": path.stat().st_size,
        "seconds": seconds,
    }


def _sqnr(result: ef.QuantizedModel, unseen: object) -> float | None:
    debugger = ef.QuantizationDebugger(result.source, unseen, quantized_model=result)
    debugger.run()
    return round(debugger.model_statistics["sqnr"], 2)


def record(folder: Path, groups: list[str], data: Path | None, only: str) -> None:
    warnings.simplefilter("ignore")
    logging.disable()
    folder.mkdir(parents=True, exist_ok=True)
    for group in groups:
        rows = {x.name: _row(x, folder) for x in GROUPS[group](data) if only in x.name}
        (folder / f"{group}.json").write_text(json.dumps(rows, indent=1))


def _outcome(old: dict, new: dict) -> str:
    if "refusal" in old or "refusal" in new:
        return "refused alike" if old == new else "changed"
    if old["bytes"] == new["bytes"]:
        return "same bytes"
    return "same but for names and order" if old["function"] == new["function"] else "changed"


def compare(before: Path, after: Path) -> bool:
    """Prints what has changed, and returns whether anything has."""
    counts = Counter()
    for path in sorted(after.glob("*.json")):
        olds, news = (json.loads((x / path.name).read_text()) for x in (before, after))
        outcomes = {name: _outcome(olds[name], row) for name, row in news.items()}
        times = [sum(rows[name].get("seconds", 0) for name in news) for rows in (olds, news)]
        print(path.stem, dict(Counter(outcomes.values())), "{:.0f} s, now {:.0f}".format(*times))
        for name in (name for name in news if outcomes[name] == "changed"):
            old, new, shown = olds[name], news[name], ("sqnr", "float layers", "size", "refusal")
            changes = (f"{x} {old.get(x)} to {new.get(x)}" for x in shown if x in old | new)
            print(f"  {name}: {', '.join(changes)}")
        counts.update(outcomes.values())
    return bool(counts["changed"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    recording, comparing = map(commands.add_parser, ("record", "compare"))
    recording.add_argument("folder", type=Path)
    recording.add_argument("groups", nargs="*", help=f"by default all of: {' '.join(GROUPS)}")
    recording.add_argument("--data", type=Path, help="the photos and sentences, for `real`")
    recording.add_argument("--only", default="", help="a part of the names of the cases to run")
    comparing.add_argument("folders", type=Path, nargs=2)
    options = parser.parse_args()
    if options.command == "compare":
        sys.exit(compare(*options.folders))
    groups = options.groups or [name for name in GROUPS if options.data or name != "real"]
    record(options.folder, groups, options.data, options.only)


if __name__ == "__main__":
    main()
