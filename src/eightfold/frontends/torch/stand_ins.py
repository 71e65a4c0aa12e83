"""Traceable forms of the library functions that `torch.export` cannot capture as they are."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._decomp import decomposition_table

from eightfold.frontends.torch.branches import both_branches
from eightfold.frontends.torch.vision import vision_stand_ins

_DECOMPOSITION = torch._C.DispatchKey.CompositeImplicitAutograd  # noqa: SLF001
_AUTOGRAD = torch._C.DispatchKey.Autograd  # noqa: SLF001


@contextlib.contextmanager
def standing_in() -> Iterator[None]:
    """Put the stand-ins in place, for the length of an export and its translation."""
    transformer = torch.nn.modules.transformer
    functions: dict[Any, Callable[..., Any]] = {
        torch.cond: both_branches,
        transformer._detect_is_causal_mask: _is_declared_causal,  # noqa: SLF001
        **vision_stand_ins(),
    }
    with contextlib.ExitStack() as stack:
        for function, stand_in in functions.items():
            stack.enter_context(_redirected(function, stand_in))
        for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
            stack.enter_context(_not_unrolled(operator))
        yield


def _redirect(*args: Any, _stand_in: Any, **kwargs: Any) -> Any:
    return _stand_in(*args, **kwargs)


@contextlib.contextmanager
def _redirected(function: Any, stand_in: Callable[..., Any]) -> Iterator[None]:
    """Swap a function's code, which also reaches the callers that have imported it by name."""
    own = function.__code__, function.__kwdefaults__
    function.__code__, function.__kwdefaults__ = _redirect.__code__, {"_stand_in": stand_in}
    try:
        yield
    finally:
        function.__code__, function.__kwdefaults__ = own


def _is_declared_causal(mask: Any, is_causal: bool | None = None, size: Any = None) -> bool:
    """PyTorch reads a mask's values only to pick a kernel."""
    return is_causal is True


@contextlib.contextmanager
def _not_unrolled(operator: Any) -> Iterator[None]:
    """Give a recurrent operator its results' shapes directly.

    PyTorch finds them by unrolling the steps, which fixes the length, though the operator is
    exported whole.
    """
    own, decomposition = dict(operator.py_kernels), decomposition_table[operator]
    decomposition_table[operator] = _recurrent_results
    operator.py_kernels.update(dict.fromkeys((_DECOMPOSITION, _AUTOGRAD), _recurrent_results))
    operator._dispatch_cache.clear()  # noqa: SLF001
    try:
        yield
    finally:
        decomposition_table[operator] = decomposition
        operator.py_kernels.clear()
        operator.py_kernels.update(own)
        operator._dispatch_cache.clear()  # noqa: SLF001


def _recurrent_results(x: Any, states: Any, *settings: Any) -> tuple[Any, ...]:
    states = states if isinstance(states, list | tuple) else [states]
    *_, is_bidirectional, _is_batch_first = settings
    width = states[0].shape[2] * (2 if is_bidirectional else 1)
    return x.new_empty(*x.shape[:2], width), *(each.new_empty(each.shape) for each in states)
