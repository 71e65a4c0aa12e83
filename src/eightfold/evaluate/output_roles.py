"""Tells from names and shapes which outputs are states, class scores, tokens or embeddings."""

import re
from collections.abc import Iterator
from itertools import pairwise

import onnx_ir as ir

from eightfold.graph.editing import constant_of, name_of, subgraphs_of
from eightfold.graph.input_uses import SHAPE_READERS
from eightfold.graph.weights import Weights

# The words that the exporters of Hugging Face, PyTorch, Keras, Silero, NeMo and k2 use.
_STATE_WORDS = {"c", "cache", "cached", "cell", "h", "hidden", "kv", "mem", "memory", "state"}
_TIME_WORDS = {
    *("final", "i", "in", "init", "initial", "input", "last", "n", "new", "next", "o", "old"),
    *("out", "output", "past", "present", "prev", "previous", "updated"),
}
_SCORE_WORDS = {"class", "logit", "prob", "probabilitie", "score"}
_EMBEDDING_WORDS = {"embed", "embedding", "feature", "hidden", "pooled", "pooler"}
_SIGNAL_WORDS = {
    *_EMBEDDING_WORDS,
    *("audio", "box", "boxe", "depth", "image", "latent", "mel", "wav", "waveform"),
}
_RECURRENT = {"h0": "h", "hn": "h", "c0": "c", "cn": "c"}  # PyTorch's names for an LSTM's states.


def state_outputs(model: ir.Model) -> list[str]:
    """The outputs that feed an input on the next call. Never all of the model's outputs."""
    outputs = model.graph.outputs
    states = [name_of(x) for x in outputs if _input_fed_by(x, model.graph) or _is_kv_cache(x)]
    return states[1:] if len(states) == len(outputs) else states


def state_links(model: ir.Model) -> dict[str, int]:
    """For each input that is a state, the position of the output that feeds it.

    A KV cache is none: it keeps the entries that it was given, so no error builds up in them.
    """
    outputs = [(at, x) for at, x in enumerate(model.graph.outputs) if not _is_kv_cache(x)]
    return {name_of(fed): at for at, x in outputs if (fed := _input_fed_by(x, model.graph))}


def _input_fed_by(output: ir.Value, graph: ir.Graph) -> ir.Value | None:
    stem = _stem(output)
    named = (x for x in graph.inputs if _STATE_WORDS.intersection(stem) and _stem(x) == stem)
    return next((x for x in named if _can_feed(output, x)), None)


def scored_output(names: list[str]) -> str:
    """The output that labels are for: the first named like class scores, or else like no signal."""
    return min(names, key=lambda x: (_SCORE_WORDS.isdisjoint(_words(x)), is_named_as_signal(x)))


def is_named_as_signal(name: str) -> bool:
    """Whether an output is named like a signal or an embedding, and not like class scores."""
    words = set(_words(name))
    return bool(words & _SIGNAL_WORDS) and not words & _SCORE_WORDS


def is_named_as_scores(name: str) -> bool:
    return not _SCORE_WORDS.isdisjoint(_words(name))


def is_named_as_embedding(name: str) -> bool:
    return is_named_as_signal(name) and not _EMBEDDING_WORDS.isdisjoint(_words(name))


def may_hold_unlike_parts(output: ir.Value) -> bool:
    """Whether an output's channels are concatenated, scaled one by one, or from a dense head.

    The channels of a convolution's result are all of one kind, however weak some of them are.
    """
    for node in _last_ops(output):
        constants = [x for x in map(constant_of, node.inputs) if x is not None]
        scales_channels = node.op_type in ("Div", "Mul") and any(x.size > 1 for x in constants)
        if scales_channels or node.op_type in ("Concat", "Gemm", "MatMul", "ScatterND"):
            return True
    return False


def may_hold_probabilities(output: ir.Value) -> bool:
    """Whether a sigmoid or a softmax is among the last operators before an output."""
    return any(x.op_type in ("HardSigmoid", "Sigmoid", "Softmax") for x in _last_ops(output))


def _last_ops(output: ir.Value) -> Iterator[ir.Node]:
    """The nodes from an output back to the last layers with weights, through subgraphs too."""
    waiting, seen = [output], {output}
    for value in waiting:
        if (node := value.producer()) is None:
            continue
        if node.op_type in SHAPE_READERS or value.dtype == ir.DataType.INT64:
            continue  # Sizes and indices say nothing of the values.
        yield node
        results = [x for body in subgraphs_of(node) for x in body.outputs]
        inputs = [] if Weights.of(node) else [x for x in node.inputs if x is not None]
        waiting += [x for x in dict.fromkeys(results + inputs) if x not in seen]
        seen.update(results + inputs)


def vocabulary_sizes(model: ir.Model) -> set[int]:
    """The row count of each embedding table. An output with as many classes predicts tokens."""
    tables = (Weights.of(node) for node in model.graph.all_nodes() if node.op_type == "Gather")
    return {table.shape[0] for table in tables if table}


def _words(name: str) -> list[str]:
    """The words and numbers of a name in any case style, in the singular."""
    name = _RECURRENT.get(name.lower().replace("_", ""), name)
    words = (word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+", name))
    return [word if word.endswith("ss") else word.removesuffix("s") for word in words]


def _stem(value: ir.Value) -> list[str]:
    return [word for word in _words(name_of(value)) if word not in _TIME_WORDS]


def _is_kv_cache(output: ir.Value) -> bool:
    """Whether an output is a KV cache, even if only another file takes it as an input."""
    words = _words(name_of(output))
    is_named = "present" in words[:2] or "past" in words[:2] or ("key", "value") in pairwise(words)
    is_named = is_named or ("cache" in words and words[-1] in ("key", "value"))
    return is_named and (output.shape is None or len(output.shape) > 2)


def _can_feed(output: ir.Value, value: ir.Value) -> bool:
    """Whether an output's shape fits an input's, allowing a cache to grow along one axis."""
    if output.shape is None or value.shape is None:
        return True
    sizes = zip(output.shape, value.shape, strict=False)
    unlike = sum(a != b for a, b in sizes if isinstance(a, int) and isinstance(b, int))
    return len(output.shape) == len(value.shape) and unlike <= 1
