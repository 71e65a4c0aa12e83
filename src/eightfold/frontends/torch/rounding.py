"""Fake quantization in PyTorch, which keeps as little as it can for the backward pass."""

import math
from typing import Any

import torch

_SHORTEST_ROW = 64  # Reductions over shorter rows are slow.
_FEW_ROWS = 1 / 8  # Beyond this share, picking rows out costs more than a pass over all of them.


class RoundStraightThrough(torch.autograd.Function):  # type: ignore[misc]
    """Fake quantization, with a straight-through gradient for the values that it does not clip.

    On a CPU the cost is in memory that is newly taken. A batch seldom clips more than a few values,
    so only the rows that hold them get a mask.
    """

    @staticmethod
    def forward(context: Any, x: Any, scale: Any, lowest: Any, highest: Any) -> Any:
        steps = x.float() / scale
        context.rows, context.limits, context.inside = None, None, None
        is_eager = not torch.compiler.is_compiling()
        if x.is_cpu and is_eager:
            lowest, highest = float(lowest), float(highest)  # Only scalars get the fast clamp.
        if is_eager and not context.needs_input_grad[0]:
            return steps.round_().clamp_(lowest, highest).mul_(scale).to(x.dtype)
        low, high = lowest - 0.5, highest + 0.5
        rows = _few_clipped_rows(steps, low, high) if x.is_cpu and is_eager else None
        if rows is not None:
            if len(rows[0]):
                clipped = steps[rows]
                context.rows, context.inside = rows, (clipped > low) & (clipped < high)
                steps[rows] = clipped.clamp_(lowest, highest)
            return steps.round_().mul_(scale).to(x.dtype)
        if x.is_cpu and is_eager and not _is_checkpointing():
            context.limits = low, high  # Here floats are faster than a mask.
            context.save_for_backward(steps)
        else:
            # A block may be recomputed without this quantizer, so checkpointing must not count it.
            context.inside = (steps > low) & (steps < high)
        return steps.round().clamp_(lowest, highest).mul_(scale).to(x.dtype)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        if context.rows is not None:
            gradient = gradient.index_put(context.rows, gradient[context.rows] * context.inside)
        elif context.inside is not None:
            gradient = gradient * context.inside
        elif context.limits is not None:
            (steps,) = context.saved_tensors
            inside = torch.ops.aten.hardtanh_backward(gradient.float(), steps, *context.limits)
            gradient = inside.to(gradient.dtype)
        return gradient, None, None, None


class RoundRectified(torch.autograd.Function):  # type: ignore[misc]
    """A ReLU and the fake quantization of its result, with one backward pass for both."""

    @staticmethod
    def forward(context: Any, x: Any, scale: Any, highest: float) -> Any:
        steps, context.high = x.float() / scale, highest + 0.5
        context.save_for_backward(steps)
        return steps.clamp(0, highest).round_().mul_(scale).to(x.dtype)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        (steps,) = context.saved_tensors
        inside = torch.ops.aten.hardtanh_backward(gradient.float(), steps, 0, context.high)
        return inside.to(gradient.dtype), None, None


def fuses_relu(x: Any) -> bool:
    """Whether `RoundRectified` may serve. A compiler does its own fusion."""
    return bool(not torch.compiler.is_compiling() and x.is_cpu and not _is_checkpointing())


def _few_clipped_rows(steps: Any, low: float, high: float) -> tuple[Any, ...] | None:
    """The indices of the rows with a value beyond the limits, or `None` if there are many.

    A row is a channel of one image, a token, or else all that shares an index on the first axis.
    """
    if steps.ndim < 2 or not steps.numel():
        return None
    first = 2 if math.prod(steps.shape[2:]) >= _SHORTEST_ROW else 1
    axes = tuple(range(first, steps.ndim))
    is_inside = (steps.amin(axes) > low) & (steps.amax(axes) < high)
    rows: tuple[Any, ...] = torch.nonzero(~is_inside, as_tuple=True)
    return rows if len(rows[0]) <= _FEW_ROWS * is_inside.numel() else None


def _is_checkpointing() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None  # noqa: SLF001
