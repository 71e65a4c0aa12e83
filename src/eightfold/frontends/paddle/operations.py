"""Paddle's functions that quantizers can surround, and the patches that intercept them.

Paddle has no function modes. The patches last as long as a forward pass, and other threads go
straight through them. A function that was bound earlier, by `from ... import`, escapes them.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

import paddle
from paddle.nn import functional as F

from eightfold.frontends.eager.framework import NORMALIZATION, Listener, Operation

_LAYER = Operation("conv", ("x", "weight", "bias"), weight=1, bias=2)
_PAIR = Operation("add", ("x", "y"), inputs=(0, 1))
_PRODUCT = Operation("matmul", ("x", "y"), (0, 1), weight=1, axis=1)
_STATISTICS = {"weight": None, "bias": None, "training": False, "momentum": 0.9, "epsilon": 1e-5}
_NORM = Operation(NORMALIZATION, ("x", "running_mean", "running_var", *_STATISTICS))
_SPATIAL = ("1d", "2d", "3d")
_POOLS = ("max_pool", "avg_pool", "adaptive_avg_pool")
_UNARY = "gelu hardsigmoid hardswish hardtanh interpolate leaky_relu pixel_shuffle relu relu6 "
_UNARY += "prelu sigmoid silu softmax swish tanh"
_ARITHMETIC = {"add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide"}
_TENSORS = (paddle.Tensor, paddle.pir.Value)

OPERATIONS: dict[tuple[Any, str], Operation] = {
    **{(F, f"conv{rank}"): _LAYER for rank in _SPATIAL},
    **{(F, f"conv{rank}_transpose"): replace(_LAYER, axis=1) for rank in _SPATIAL},
    (F.conv, "_conv_nd"): _LAYER,
    (F, "linear"): replace(_LAYER, kind="linear", axis=1),
    (F, "embedding"): Operation("embedding", ("x", "weight"), inputs=(), weight=1),
    **dict.fromkeys([(F, "batch_norm"), (paddle.nn.layer.norm, "batch_norm")], _NORM),
    (paddle.nn.SyncBatchNorm, "forward"): Operation("sync_norm", ("self", "x"), (1,)),
    (paddle, "concat"): Operation("concat", ("x",), None),
    **{(F, pool + rank): Operation(pool, ("x",)) for pool in _POOLS for rank in _SPATIAL},
    **{(F, name): Operation(name, ("x",)) for name in _UNARY.split()},
    **{(paddle, name): Operation(name, ("x",)) for name in ("clip", "mean", "tanh")},
    **{(paddle, name): replace(_PAIR, kind=kind) for kind, name in _ARITHMETIC.items()},
    **{(x, f"__{kind}__"): replace(_PAIR, kind=kind) for x in _TENSORS for kind in _ARITHMETIC},
    **{(x, "mean"): Operation("mean", ("x",)) for x in _TENSORS},
    **dict.fromkeys([(paddle, "matmul"), *((x, "__matmul__") for x in _TENSORS)], _PRODUCT),
}
_GATES = {"silu": "sigmoid", "swish": "sigmoid", "hardswish": "hardsigmoid"}

_local, _lock = threading.local(), threading.Lock()
_originals: dict[tuple[Any, str], Any] = {}
_users: list[Listener] = []


@contextmanager
def intercepting(listener: Listener) -> Iterator[None]:
    with _lock:
        if not _users:
            _patch_paddle_functions()
        _users.append(listener)
    outer, _local.listener = getattr(_local, "listener", None), listener
    try:
        yield
    finally:
        _local.listener = outer
        with _lock:
            _users.remove(listener)
            while _originals and not _users:
                (owner, name), original = _originals.popitem()
                setattr(owner, name, original)


def _patch_paddle_functions() -> None:
    for (owner, name), operation in OPERATIONS.items():
        _originals[owner, name] = original = getattr(owner, name)
        setattr(owner, name, _intercepted(original, operation))
    _originals[paddle.nn.BatchNorm, "forward"] = paddle.nn.BatchNorm.forward
    paddle.nn.BatchNorm.forward = _run_legacy_batch_norm


def _intercepted(original: Callable[..., Any], operation: Operation) -> Callable[..., Any]:
    def function(*args: Any, **kwargs: Any) -> Any:
        if (listener := getattr(_local, "listener", None)) is None:
            return original(*args, **kwargs)
        if listener.opens_gates and args and operation.kind in _GATES:
            return args[0] * getattr(F, _GATES[operation.kind])(args[0])
        _local.listener = None  # Calls nested inside an intercepted op are not intercepted.
        try:
            return _send_op_to_listener(listener, operation, original, args, kwargs)
        finally:
            _local.listener = listener

    return function


def _send_op_to_listener(
    listener: Listener, operation: Operation, original: Any, given: Any, keywords: Any
) -> Any:
    if operation is _NORM:
        keywords = {k: _STATISTICS[k] for k in _NORM.parameters[max(len(given), 3) :]} | keywords
    args, kwargs = operation.bind(given, keywords)
    if args[0] is None or any(x is None for x in operation.operands(args)):  # An aliased keyword.
        return original(*given, **keywords)
    if operation is _NORM and listener.freezes_statistics:
        args[5], kwargs["use_global_stats"] = False, True
    if operation is _PRODUCT and (any(args[3:4]) or kwargs.get("transpose_y")):
        operation = replace(_PRODUCT, axis=0)
    return listener.step(operation, args, partial(original, **kwargs))


def _run_legacy_batch_norm(layer: Any, x: Any) -> Any:
    """Run `nn.BatchNorm` through `F.batch_norm`, as its own kernel cannot be intercepted."""
    own = vars(layer)
    statistics = (getattr(layer, name) for name in ("_mean", "_variance", "weight", "bias"))
    settings = layer.training and not own["_use_global_stats"], own["_momentum"], own["_epsilon"]
    is_last = own["_data_layout"] == "NHWC"
    y = F.batch_norm(x, *statistics, *settings, data_format="NHWC" if is_last else "NCHW")
    return getattr(F, own["_act"].replace("hard_", "hard"))(y) if own["_act"] else y
