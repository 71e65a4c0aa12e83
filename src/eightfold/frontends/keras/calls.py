"""Walks a model's layers, intercepts their calls, and opens taps on the tensors in a call.

A tap is a hook that receives a tensor and returns its replacement. Tracing uses taps to learn
which tensors training can reach; training puts quantizers on them.
"""

import inspect
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import keras
from keras import activations, layers, ops

from eightfold.frontends.keras import internals
from eightfold.frontends.keras.copying import OWN_CALL, CopiedWithModel

Address = tuple[int, ...]
"""A layer's index at each level of nesting. Unlike its name, this survives loading."""
Tap = Callable[[str, Any], Any]
"""A hook from a point (`input:0`, `weight:kernel`, `gate`) and its tensor to a new tensor."""
MASKED_SCORE = -1e30
_GATES = {activations.silu: ops.sigmoid, activations.hard_silu: ops.hard_sigmoid}
_SEPARABLE = (layers.SeparableConv1D, layers.SeparableConv2D)
IN_ATTENTION = "attention:"
"""The start of the taps at which attention's integer products are simulated. No site uses them."""
_ATTENTION = (layers.MultiHeadAttention, layers.GroupQueryAttention)


def walk(model: Any) -> Iterator[tuple[Address, Any]]:
    """Yield every layer and operation once, with its address, starting with the model."""
    seen, waiting = set(), [((), model)]
    while waiting:
        address, operation = waiting.pop()
        if id(operation) not in seen:
            seen.add(id(operation))
            yield address, operation
            children = enumerate(internals.children_of(operation))
            waiting += reversed([((*address, index), child) for index, child in children])  # type: ignore[misc]


def counterparts(clone: Any, model: Any) -> dict[int, Any]:
    """Map the id of each operation in `clone` to the operation at its address in `model`."""
    originals = dict(walk(model))
    return {id(x): originals[address] for address, x in walk(clone) if address in originals}


@dataclass
class ForwardPass:
    """One outermost call of a model. `counts` numbers the calls of each shared layer."""

    training: bool
    counts: Counter[int] = field(default_factory=Counter)


_passes = threading.local()  # Each replica of a MirroredStrategy runs in a thread of its own.


_in_training_step = ContextVar("in training step", default=False)


@contextmanager
def training_step() -> Iterator[None]:
    """Treat layer calls in this block as training, unless they pass `training=False`.

    `fit` passes no flag to a model whose `call` has no such argument.
    """
    token = _in_training_step.set(True)
    try:
        yield
    finally:
        _in_training_step.reset(token)


class Interceptor(CopiedWithModel):
    """Base class for hooks that run between each layer's `__call__` and its `call`."""

    def install(self, model: Any) -> None:
        for _, operation in walk(model):
            vars(operation)["call"] = _Hook(self, operation)

    def run(self, operation: Any, number: int, training: bool, args: Any, kwargs: Any) -> Any:
        """Run `operation`. `number` counts its earlier calls in this forward pass."""
        raise NotImplementedError

    def run_twin(self, twin: Any, own: Any, through_twin: Any, args: Any, kwargs: Any) -> Any:
        """Run a standard Keras 2 layer: by its `own` code, or through its twin, and so `run`."""
        raise NotImplementedError


class _Hook(CopiedWithModel):
    def __init__(self, interceptor: Interceptor, operation: Any) -> None:
        self.interceptor, self.operation = interceptor, operation

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(own_call(self.operation))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        active: dict[int, ForwardPass] = vars(_passes)  # type: ignore[assignment]
        key, operation = id(self.interceptor), self.operation
        is_outermost = key not in active
        if is_outermost:
            flags = (kwargs.get("training"), internals.training_flag(), _in_training_step.get())
            active[key] = ForwardPass(bool(next(flag for flag in flags if flag is not None)))
        current = active[key]
        number = current.counts[id(operation)]
        current.counts[id(operation)] += 1
        try:
            return self.interceptor.run(operation, number, current.training, args, kwargs)
        finally:
            if is_outermost:
                del active[key]


class OutputRecorder(Interceptor):
    """Records the outputs of chosen layer calls, each given as (operation, call number)."""

    def __init__(self, calls: Collection[tuple[Any, int]]) -> None:
        self.outputs: dict[tuple[Any, int], list[Any]] = {call: [] for call in calls}

    @contextmanager
    def on(self, model: Any) -> Iterator["OutputRecorder"]:
        """Record the outputs of `model` during the block. Its existing hooks keep working."""
        self._hooks = {op: vars(op).get("call") for _, op in walk(model)}
        self._twin_calls: Counter[Any] = Counter()
        self.install(model)
        try:
            yield self
        finally:
            for operation, hook in self._hooks.items():
                remove_hook(operation)
                vars(operation).update({"call": hook} if hook else {})

    def run(self, operation: Any, number: int, training: bool, args: Any, kwargs: Any) -> Any:
        outputs = (self._hooks[operation] or own_call(operation))(*args, **kwargs)
        if (operation, number) in self.outputs:
            self.outputs[operation, number] = keras.tree.flatten(outputs)
        return outputs

    def run_twin(self, twin: Any, own: Any, through_twin: Any, args: Any, kwargs: Any) -> Any:
        outputs, call = own(*args, **kwargs), (twin, self._twin_calls[twin])
        self._twin_calls[twin] += 1
        if call in self.outputs:
            self.outputs[call] = keras.tree.flatten(outputs)
        return outputs


def interceptor_of(operation: Any) -> Interceptor | None:
    hook = vars(operation).get("call")
    return hook.interceptor if isinstance(hook, _Hook) else None


def remove_hook(operation: Any) -> None:
    vars(operation).pop("call", None)


def own_call(operation: Any) -> Any:
    call = vars(operation).get(OWN_CALL) or type(operation).call
    return getattr(call, "python_function", call).__get__(operation)  # Unwraps a tf.function.


def no_tap(point: str, tensor: Any) -> Any:
    return tensor


def tapped(forward: Callable[..., Any], tap: Tap, operation: Any, args: Any, kwargs: Any) -> Any:
    """Call `forward`, with a tap on each float tensor that goes in or comes out."""
    bound = inspect.signature(own_call(operation)).bind(*args, **kwargs)
    values = _tap_float_tensors(list(bound.arguments.values()), "input", tap)
    bound.arguments.update(zip(bound.arguments, values, strict=True))
    return _tap_float_tensors(forward(*bound.args, **bound.kwargs), "output", tap)


def _tap_float_tensors(structure: Any, side: str, tap: Tap) -> Any:
    leaves = keras.tree.flatten(structure)
    tensors = [index for index, leaf in enumerate(leaves) if ops.is_tensor(leaf)]
    changed = False
    for position, index in enumerate(tensors):
        if keras.backend.is_float_dtype((old := leaves[index]).dtype):
            leaves[index] = tap(f"{side}:{position}", old)
            if leaves[index] is not old:
                internals.set_keras_mask(leaves[index], internals.get_keras_mask(old))
                changed = True
    return keras.tree.pack_sequence_as(structure, leaves) if changed else structure


def opened(layer: Any, tap: Tap, weights: Collection[str] = (), **attributes: Any) -> Any:
    """The layer's `call`, with taps on the named `weights` and on its intermediate tensors."""
    if is_time_distributed(layer):
        return partial(_time_distributed, layer)
    rounded = {path: tap(f"weight:{path}", internals.weight_at(layer, path)) for path in weights}
    attributes |= internals.with_weights(layer, rounded)
    activation = vars(layer).get("activation")
    is_built_in = internals.has_built_in_call(layer)
    if is_built_in and inspect.isfunction(activation) and not isinstance(layer, layers.RNN):
        attributes["activation"] = lambda x: _activate(activation, tap("preactivation", x), tap)
    is_attention = isinstance(layer, _ATTENTION)
    if not attributes and not is_attention:
        return own_call(layer)
    clone = internals.stand_in_for(layer, attributes)
    if is_attention:
        internals.redirect_attention(clone, lambda *given: _attention_core(tap, *given))
    if is_built_in and isinstance(layer, _SEPARABLE):
        return lambda inputs: _separable(clone, inputs, tap)
    return own_call(clone)


def is_time_distributed(layer: Any) -> bool:
    return type(layer).call is layers.TimeDistributed.call


def _time_distributed(wrapper: Any, inputs: Any, training: Any = None, mask: Any = None) -> Any:
    """Run TimeDistributed as one call of its layer, with time merged into the batch axis."""

    def joined(x: Any) -> Any:
        return ops.reshape(x, (-1, *ops.shape(x)[2:]))

    takes = inspect.signature(own_call(wrapper.layer)).parameters
    options = {"training": training, "mask": None if mask is None else joined(mask)}
    steps = wrapper.layer.call(joined(inputs), **{k: v for k, v in options.items() if k in takes})
    return ops.reshape(steps, (*ops.shape(inputs)[:2], *ops.shape(steps)[1:]))


def _activate(activation: Any, x: Any, tap: Tap) -> Any:
    # Match swish by name, since copying the model also copied TensorFlow's function.
    if activation.__module__.startswith("tensorflow.") and activation.__name__ == "swish":
        activation = activations.silu
    gate = _GATES.get(activation)
    inner = tap("logit", x) if activation in (activations.sigmoid, activations.silu) else x
    return x * tap("gate", gate(inner)) if gate else activation(inner)


def _separable(layer: Any, x: Any, tap: Tap) -> Any:
    layout = layer.data_format
    x = ops.depthwise_conv(
        x, layer.depthwise_kernel, layer.strides, layer.padding, layout, layer.dilation_rate
    )
    x = ops.conv(tap("depthwise", x), layer.pointwise_kernel, data_format=layout)
    if layer.use_bias:
        trailing = layer.rank if layout == "channels_first" else 0
        x = x + ops.reshape(layer.bias, (-1, *[1] * trailing))
    return layer.activation(x) if layer.activation else x


def _attention_core(tap: Tap, scale: float, own: Any, arguments: dict[str, Any]) -> Any:
    arguments["query"] = arguments["query"] * scale
    for name in ("query", "key", "value"):
        arguments[name] = tap(IN_ATTENTION + name, tap(name, arguments[name]))
    if own:
        result, probabilities = own(partial(tap, f"{IN_ATTENTION}probabilities"), **arguments)
        return tap(f"{IN_ATTENTION}result", result), probabilities
    mask = arguments.get("attention_mask")
    while mask is not None and len(mask.shape) < 4:
        mask = ops.expand_dims(mask, -3)
    tensors = (arguments[name] for name in ("query", "key", "value"))
    causal = arguments.get("use_causal_mask", False)
    return tap(f"{IN_ATTENTION}result", attend(*tensors, mask=mask, causal=causal, tap=tap)), None


def attend(
    query: Any,
    key: Any,
    value: Any,
    *,
    mask: Any = None,
    bias: Any = None,
    causal: bool = False,
    tap: Tap = no_tap,
) -> Any:
    """Unfused attention on (batch, tokens, heads, size) tensors. `query` is already scaled."""
    scores = ops.cast(ops.einsum("btnh,bsnh->bnts", query, key), "float32")
    if bias is not None:
        scores = scores + bias
    if mask is not None:
        scores = ops.where(ops.cast(mask, "bool"), scores, MASKED_SCORE)
    if causal:
        rows, columns = (ops.arange(ops.shape(tensor)[1]) for tensor in (query, key))
        scores = ops.where(
            ops.greater_equal(ops.expand_dims(rows, 1), columns), scores, MASKED_SCORE
        )
    probabilities = tap("probabilities", ops.cast(ops.softmax(scores), value.dtype))
    return ops.einsum("bnts,bsnh->btnh", tap(f"{IN_ATTENTION}probabilities", probabilities), value)
