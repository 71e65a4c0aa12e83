"""Makes the rewrites in a file's record again, so that its names can be found in float."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from eightfold.errors import EightfoldError, ModelError
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.folding import fold
from eightfold.refinement.attention import unflatten_softmax
from eightfold.refinement.colours import transpose_early
from eightfold.refinement.patches import multiply_patches
from eightfold.refinement.record import Rewriter, steps_of
from eightfold.refinement.rescaling import rescale
from eightfold.refinement.stem import unroll_rows
from eightfold.refinement.tokens import select_token

# Files hold these names, so they never change.
_REWRITES: dict[str, Callable[..., object]] = {
    "multiply_patches": multiply_patches,
    "rescale": rescale,
    "select_token": select_token,
    "transpose_early": transpose_early,
    "unflatten_softmax": unflatten_softmax,
    "unroll_rows": unroll_rows,
}


def replay(float_graph: FloatGraph, quantized: ir.Model) -> FloatGraph:
    """The folded and rewritten, but unrounded, graph whose names match the file's."""
    graph = float_graph.copy()
    kept = {node.name for node in quantized.graph}
    fold(graph, lambda host, guest: guest.name not in kept)
    try:
        steps = steps_of(quantized)
        rewriter = Rewriter(graph)
        for rewrite, arguments in steps:
            _REWRITES[rewrite](rewriter, **arguments)
    except EightfoldError:
        raise
    except (AssertionError, LookupError, RecursionError, TypeError, ValueError) as cause:
        raise ModelError(
            f"The quantized file's record of rewrites does not fit this float model ({cause!r}). "
            "Pass the model that the file was made from."
        ) from cause
    rewriter.finish()
    return graph
