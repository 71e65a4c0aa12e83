"""Short names for the operators of a .tflite file: those of the user's own layers.

TFLiteConverter names a tensor by all the operations that it has fused into it, such as
`model/relu/Relu;model/bn/FusedBatchNormV3;model/conv2d_2/Conv2D;model/conv2d/Conv2D1`. That chain
may hold other layers too, with which it shares a constant. The operations' own names get digits
that differ between a float file and its int8 twin, so only their scopes are used.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Mapping

from eightfold.backends.litert.model import LAYERS, Model, Operator, Tensor
from eightfold.graph.editing import Names

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_CALLS = re.compile(r"/(Stateful)?PartitionedCall(_\d+)?(?=/)")
_NEEDS_NAME = re.compile(r"[/;]|^(Identity|(Stateful)?PartitionedCall)(?![a-zA-Z])")
# The end of a path that is TensorFlow's: an operation, and any scope that its function opens.
_OPERATION = re.compile(
    r"/(BiasAdd|Conv[12]D|Gelu|MatMul|Tensordot|batchnorm|convolution|einsum|moments)(_\d+)?/"
    r"|/(conv1d/(ExpandDims|Squeeze)\w*|separable_conv2d/depthwise\d*|[^/]*)$"
)
_SPELLINGS = {
    "CONV_2D": "conv",
    "DEPTHWISE_CONV_2D": "depthwise",
    "FULLY_CONNECTED": "matmul|tensordot|einsum",
    "TRANSPOSE_CONV": "transpose|backprop",
}

_Chain = list[tuple[str, str]]


def short_names(model: Model) -> dict[str, str]:
    """A unique short name for each operator, and for its further outputs, by the name in the file.

    A layer's only operator, or its only one with weights, has the layer's path. Any other is
    `path/kind`, with a number if need be. A name that is short already stays.
    """
    operators = [x for x in model.operators if x.outputs and x.name == x.outputs[0].name]
    conversions = [x for x in operators if x.kind in _CONVERSIONS]
    labels = {x: x.name.removesuffix("_int8") for x in operators if x.kind not in _CONVERSIONS}
    # The result before a final DEQUANTIZE has the output's name, and a digit.
    outputs = {x.input(0): x.name for x in conversions if x.outputs[0] in model.outputs.values()}
    for each in labels:
        if each.name[:-1] == outputs.get(each.outputs[0]):
            labels[each] = each.name[:-1]
    wishes = {x: label for x, label in labels.items() if not _NEEDS_NAME.search(label)}
    stored = {x.outputs[0]: x.input(0) for x in conversions}
    weights = {x: _weights_of(x, stored) for x in labels if x not in wishes}
    chains = {x: _operations(labels[x]) for x in weights}
    mentions = Counter(path for chain in chains.values() for path in dict(chain))
    paths = {x: _layer_path(x.kind, chains[x], _operations(weights[x]), mentions) for x in chains}
    layers = defaultdict(list)
    for each, path in zip(paths, _without_model_name([*paths.values()]), strict=True):
        layers[path].append(each)
    for path, members in layers.items():
        heads = [x for x in members if weights[x]] or members
        if path and len(heads) == 1:
            wishes[heads[0]] = path
    for path, members in layers.items():
        wishes |= {x: f"{path}/{x.kind.lower()}".lstrip("/") for x in members if x not in wishes}
    wishes |= {x: x.kind.lower() if _NEEDS_NAME.search(x.name) else x.name for x in conversions}
    names, found = Names(x.name for x in model.operators if x not in wishes), {}
    for each, wish in wishes.items():
        found[each.name] = name = names.fresh(wish)
        if name != each.name:
            found |= {x.name: f"{name}:{at}" for at, x in enumerate(each.outputs) if at}
    return found


def shortened(name: str, names: Mapping[str, str]) -> str:
    """The short name of an operator, or of a node that is named after one, such as `name/Relu`."""
    head = name
    while head and head not in names:
        head = head.rpartition("/")[0]
    return names.get(head, "") + name[len(head) :]


def _weights_of(operator: Operator, stored: Mapping[Tensor, Tensor | None]) -> str:
    """The name of the operator's constant weights or table, if it has any."""
    if operator.kind not in (*LAYERS, "GATHER"):
        return ""
    tensor = operator.input(LAYERS[operator.kind][1] if operator.kind in LAYERS else 0)
    tensor = tensor and stored.get(tensor, tensor)
    return tensor.name if tensor and tensor.data is not None else ""


def _layer_path(kind: str, chain: _Chain, weights: _Chain, mentions: Counter[str]) -> str:
    """The scope of the operation in `chain` that does the operator's own work.

    Of several, it is the one that the fewest chains mention, since the others only lend a constant.
    An operator that writes a model's output has lost its chain, so that of its weights stands in.
    """
    spelling = re.compile(_SPELLINGS.get(kind, re.escape(kind)), re.IGNORECASE)
    own, of_weights = ([path for path, x in ops if spelling.search(x)] for ops in (chain, weights))
    if doing := [path for path in own if path in of_weights] or own or of_weights:
        return min(reversed(doing), key=mentions.__getitem__)
    return next((path for path, _ in (*chain, *weights)), "")


def _operations(chain: str) -> _Chain:
    """The scope and the name of each operation of a chain that has a scope."""
    paths = (_CALLS.sub("", f"/{path}") for path in chain.split(";"))
    ends = ((path, _OPERATION.search(path)) for path in paths)
    return [(path[1 : x.start()], path[x.start() :]) for path, x in ends if x and x.start()]


def _without_model_name(paths: list[str]) -> list[str]:
    """The paths without the model's name, and without any other scope that holds them all."""
    while len({x.partition("/")[0] for x in paths if x}) == 1 and any("/" in x for x in paths):
        paths = [path.partition("/")[2] for path in paths]
    return paths
