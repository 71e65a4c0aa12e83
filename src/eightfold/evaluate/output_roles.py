"""Tells from names and shapes which outputs are class scores, tokens or embeddings."""

from collections.abc import Iterator

import onnx_ir as ir

from eightfold.graph.editing import constant_of, subgraphs_of
from eightfold.graph.input_uses import SHAPE_READERS
from eightfold.graph.naming import words_of
from eightfold.graph.weights import Weights

_SCORE_WORDS = {"class", "logit", "prob", "probabilitie", "score"}
_EMBEDDING_WORDS = {"embed", "embedding", "feature", "hidden", "pooled", "pooler"}
_SIGNAL_WORDS = {
    *_EMBEDDING_WORDS,
    *("audio", "box", "boxe", "depth", "image", "latent", "mel", "wav", "waveform"),
}


def scored_output(names: list[str]) -> str:
    """The output that labels are for: the first named like class scores, or else like no signal."""
    return min(names, key=lambda x: (_SCORE_WORDS.isdisjoint(words_of(x)), is_named_as_signal(x)))


def is_named_as_signal(name: str) -> bool:
    """Whether an output is named like a signal or an embedding, and not like class scores."""
    words = set(words_of(name))
    return bool(words & _SIGNAL_WORDS) and not words & _SCORE_WORDS


def is_named_as_scores(name: str) -> bool:
    return not _SCORE_WORDS.isdisjoint(words_of(name))


def is_named_as_embedding(name: str) -> bool:
    return is_named_as_signal(name) and not _EMBEDDING_WORDS.isdisjoint(words_of(name))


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
