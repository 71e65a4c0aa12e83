"""Compares a lifted graph with the user's own file in LiteRT, and finds the layer that differs."""

from collections.abc import Mapping, Sequence
from itertools import permutations

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.backends.litert.interpreter import LiteRtSession
from eightfold.backends.litert.model import Model, Operator
from eightfold.errors import ModelError
from eightfold.graph.agreement import Comparison, agree
from eightfold.graph.editing import values_by_name
from eightfold.graph.session import Session

Feeds = Mapping[str, Array]

_DYNAMIC_AXIS_SIZE = 32
_MAX_DUMMY_ELEMENTS = 1 << 24
_MAX_RANK = 6  # Every order of a tensor's axes is tried.


def check_lifted(lifted: ir.Model, content: bytes, model: Model, calls: Sequence[Feeds]) -> None:
    """Raise if the lifted graph and the .tflite file disagree on `calls`, or on dummy inputs."""
    if not calls:
        try:
            calls = _dummy_inputs(model)
            for feeds in calls:
                LiteRtSession(content, model)(feeds)
        except ModelError:  # A valid model may reject dummy inputs, so the check is skipped.
            return
    comparison, own = Comparison(lifted), LiteRtSession(content, model)

    def differing(feeds: Feeds, expected: list[Array]) -> list[str]:
        outputs = enumerate(zip(model.outputs, comparison.session(feeds), expected, strict=True))
        return [name for at, (name, *both) in outputs if not comparison.agrees(feeds, at, *both)]

    for feeds in calls:
        if not differing(feeds, own(feeds)):
            continue
        # XNNPACK may approximate, or compute in float16, so LiteRT's plain kernels decide.
        plain = LiteRtSession(content, model, xnnpack=False, keeps_all=True)
        if names := differing(feeds, plain(feeds)):
            layer = _first_mismatched_layer(lifted, model, feeds, plain.tensors(), names[0])
            raise ModelError(
                f"Eightfold reads the layer {layer.name!r} ({layer.kind}) otherwise than LiteRT "
                f"runs it, which changes the output {names[0]!r}. If the file is not damaged, pass "
                "the model that it was converted from, and please report this."
            )


def _dummy_inputs(model: Model) -> list[Feeds]:
    random, feeds = np.random.default_rng(0), {}
    for name, x in model.inputs.items():
        shape = [n or (_DYNAMIC_AXIS_SIZE if axis else 1) for axis, n in enumerate(x.shape)]
        if np.prod(shape, dtype=float) > _MAX_DUMMY_ELEMENTS:
            return []
        values = random.random(shape) if x.dtype.kind == "f" else np.ones(shape)
        feeds[name] = np.asarray(values, x.dtype)
    return [feeds]


def _first_mismatched_layer(
    lifted: ir.Model, model: Model, feeds: Feeds, expected: Feeds, output: str
) -> Operator:
    known = values_by_name(lifted.graph).keys() & expected.keys()
    layers = [x for x in model.operators if x.outputs[0].name in known]
    names = [x.outputs[0].name for x in layers]
    found = Session(lifted, names)(feeds) if names else []
    for layer, name, ours in zip(layers, names, found, strict=True):
        if not _agree_in_some_layout(ours.squeeze(), expected[name].squeeze()):
            return layer
    producers = (x for x in model.operators if model.outputs[output] in x.outputs)
    return next(producers, Operator("output", [], [], name=output))


def _agree_in_some_layout(ours: Array, theirs: Array) -> bool:
    if ours.ndim != theirs.ndim or ours.ndim > _MAX_RANK:
        return agree(np.sort(ours, None), np.sort(theirs, None))
    return any(agree(ours.transpose(order), theirs) for order in permutations(range(ours.ndim)))
