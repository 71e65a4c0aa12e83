"""Merges and drops operators of a `Model` without changing its function."""

from dataclasses import replace

import numpy as np

from eightfold.backends.litert.model import Model, Operator, Tensor

CLAMPS = {"RELU": (0, np.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}
ACTIVATION = "fusedActivationFunction"
RESHAPING = ("EXPAND_DIMS", "RESHAPE", "SQUEEZE")


def readers_in(model: Model) -> dict[Tensor | None, list[Operator | None]]:
    """The consumers of each tensor, with `None` for a model output. SHAPE does not count."""
    readers: dict[Tensor | None, list[Operator | None]] = {x: [] for x in model.tensors()}
    for each in model.operators:
        if each.kind != "SHAPE":
            for tensor in each.inputs:
                readers.setdefault(tensor, []).append(each)
    for tensor in model.outputs.values():
        readers[tensor].append(None)
    return readers


def pruned(model: Model) -> Model:
    """The model without the operators that no output depends on."""
    wanted: set[Tensor | None] = {*model.outputs.values()}
    kept = []
    for each in reversed(model.operators):
        if not wanted.isdisjoint(each.outputs):
            wanted.update(each.inputs)
            kept.append(each)
    return replace(model, operators=kept[::-1])


def fused(model: Model) -> Model:
    """The model with each bias and ReLU fused into the operator before it, where possible."""
    readers, hosts = readers_in(model), dict[Tensor | None, Operator]()
    renamed, kept = dict[Tensor | None, Tensor](), []
    for each in model.operators:
        varying = [x for x in each.inputs if x and x.data is None]
        host = hosts.get(varying[0]) if len(varying) == 1 else None
        if host and readers[varying[0]] == [each] and _try_fuse_bias_or_relu(host, each):
            renamed[host.outputs[0]], host.outputs = each.outputs[0], each.outputs
        else:
            host = each
            kept.append(each)
        hosts[each.outputs[0]] = host
    for each in kept:
        while each.kind == "SHAPE" and each.inputs[0] in renamed:
            each.inputs = [renamed[each.inputs[0]]]
    return replace(model, operators=kept)


def _try_fuse_bias_or_relu(host: Operator, follower: Operator) -> bool:
    if host.options.get(ACTIVATION) != "NONE" or host.outputs[0].dtype.kind != "f":
        return False
    if follower.kind in CLAMPS:
        host.options[ACTIVATION] = follower.kind
        return True
    bias = next((x for x in follower.inputs if x and x.data is not None), None)
    if (host.kind, follower.kind) != ("FULLY_CONNECTED", "ADD") or host.inputs[2] or bias is None:
        return False
    assert bias.data is not None
    is_row = bias.shape[-1:] == host.outputs[0].shape[-1:] == (bias.data.size,)
    if not is_row or follower.outputs[0].shape != host.outputs[0].shape:
        return False
    host.inputs[2] = replace(bias, shape=bias.shape[-1:], data=bias.data.reshape(-1))
    return True


def without_double_reshapes(model: Model) -> Model:
    """Merge or drop back-to-back reshapes, such as those between two 1-D convolutions."""
    producers: dict[Tensor | None, Operator] = {each.outputs[0]: each for each in model.operators}
    same, model_outputs = dict[Tensor | None, Tensor](), {*model.outputs.values()}
    for each in model.operators:
        each.inputs = [same.get(x, x) for x in each.inputs]
        before = producers.get(each.inputs[0]) if each.kind in RESHAPING else None
        if before is None or before.kind not in RESHAPING or not (source := before.inputs[0]):
            continue
        result = each.outputs[0]
        is_certain = result.shape.count(None) < 2 or "RESHAPE" not in (before.kind, each.kind)
        if source.shape == result.shape and is_certain and result not in model_outputs:
            same[result] = source
        elif each.kind == "RESHAPE":
            each.inputs[0] = source
    return pruned(model)
