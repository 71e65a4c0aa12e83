"""Gives each layer of a live Keras 2 model a Keras 3 twin, and routes its calls there.

Keras 2 still runs the model, with its masks, losses and dtype policies. A hook on each layer's
`call` passes through the twin, where the tracer and the quantizers have their taps. The twin of a
standard layer is the Keras 3 layer of that name. Any other twin runs the Keras 2 layer's own code.
"""

import functools
import inspect
import threading
import types
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras

from eightfold.errors import ModelError
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.calls import interceptor_of, training_step, walk
from eightfold.frontends.keras.copying import CopiedWithModel
from eightfold.frontends.keras.keras2 import internals as keras2, sources
from eightfold.frontends.keras.keras2.layers import (
    NeedsKeras2,
    call_arguments,
    standard_layer,
    weights_in_order,
)
from eightfold.frontends.keras.registry import register_lowering

# These only call other layers, keep state outside their variables, or train as no twin would.
_RUN_BY_KERAS_2 = (
    *(tf_keras.Model, tf_keras.layers.Wrapper, tf_keras.layers.Normalization),
    *(tf_keras.layers.RandomHeight, tf_keras.layers.RandomWidth),
)
_WEIGHT_PREFIX = "weight_"


@dataclass(eq=False)
class Origin(CopiedWithModel):
    """The Keras 2 layer behind a twin.

    Attributes:
        instance_call: The `call` that the layer has in place of its class's, if any.
        states: Each variable that a call may change, after the twin's variable for it.
    """

    layer: Any
    instance_call: Any
    states: list[tuple[Any, Any]] = field(default_factory=list)

    @property
    def has_method(self) -> bool:
        return self.instance_call is None or inspect.ismethod(self.instance_call)

    def own_call(self, layer: Any = None) -> Any:
        """The code of the layer, or of a clone of it, without our hook."""
        layer = layer or self.layer
        if not self.has_method:
            return self.instance_call
        call = getattr(self.instance_call, "__func__", type(layer).call)
        bound = getattr(call, "python_function", call).__get__(layer)  # Unwraps a tf.function.
        return keras2.with_autograph(layer, bound)


@register_lowering(tf_keras.layers.RandomCrop)
def _resized_at_inference(layer: Any, images: Any) -> Any:
    size = layer.height, layer.width
    return keras.ops.image.resize(
        images, size, crop_to_aspect_ratio=True, data_format="channels_last"
    )


def origin_of(twin: Any) -> Origin:
    origin: Origin = vars(twin)[sources.ORIGIN]
    return origin


def twins_in(model: Any) -> list[Any]:
    return [layer for _, layer in walk(model) if sources.is_twin(layer)]


def twin_of(model: Any) -> Any:
    if not model.built:
        raise ModelError(f"The model {model.name!r} has no weights yet. Call it on a batch first.")
    return _twin_of(model, {})


def _twin_of(layer: Any, made: dict[int, Any]) -> Any:
    if _hooked_to(layer) is not None:
        raise ModelError(
            f"The layer {layer.name!r} is a QAT model, or a part of one. Pass the model that "
            "`prepare_qat` returned; put any other layers in before you call it."
        )
    if id(layer) not in made:
        try:
            twin, pairs = _standard_twin(layer)
        except NeedsKeras2:
            parts = [_twin_of(child, made) for child in internals.children_of(layer)]
            twin, pairs = _block_twin(layer, parts)
        states = [(ours, theirs) for ours, theirs in pairs if not theirs.trainable]
        if isinstance(twin, keras.layers.RNN) and twin.stateful:
            both = (keras.tree.flatten(each.states) for each in (twin, layer))
            states += zip(*both, strict=True)
        for ours, theirs in (*pairs, *states):
            if keras.backend.backend() == "tensorflow":
                internals.share_storage(ours, keras2.in_full_precision(theirs))
            else:
                ours.assign(theirs.numpy())
        vars(twin)[sources.ORIGIN] = Origin(layer, _instance_call(layer), states)
        made[id(layer)] = twin
    return made[id(layer)]


def _instance_call(layer: Any) -> Any:
    """The layer's `call` if that is not its class's, which writing a SavedModel leaves on it."""
    call = vars(layer).get("call")
    return None if getattr(call, "__func__", None) is type(layer).call else call


def _standard_twin(layer: Any) -> tuple[Any, list[tuple[Any, Any]]]:
    """The Keras 3 layer of the same kind, and the pairs of its variables and the layer's."""
    if isinstance(layer, _RUN_BY_KERAS_2) or not layer.built or not _is_standard(layer):
        raise NeedsKeras2
    # The regularizers and constraints stay with Keras 2, which trains the model.
    config = _without_training_keys(layer.get_config())
    if isinstance(layer, tf_keras.layers.IntegerLookup):
        config["vocabulary"] = list(layer.get_vocabulary(include_special_tokens=False))
    twin = standard_layer(type(layer).__name__, config)
    twin.supports_masking = True  # Keras 2 itself ends a mask where it should.
    theirs = [x for x in layer.weights if isinstance(x, tf.Variable) and x.dtype.is_floating]
    if isinstance(twin, keras.layers.Discretization):
        return twin, []
    if theirs:
        if None in (shapes := keras2.build_shapes(layer)):
            raise NeedsKeras2
        twin.build(*shapes)
    ours = weights_in_order(twin)
    if [tuple(x.shape) for x in ours] != [tuple(x.shape) for x in theirs]:
        raise NeedsKeras2
    return twin, list(zip(ours, theirs, strict=True))


def _is_standard(layer: Any) -> bool:
    """Whether the layer, its sublayers and their activations are all Keras's or TensorFlow's."""
    for each in internals.layers_in(layer):
        functions = [vars(each).get(name) for name in ("activation", "recurrent_activation")]
        modules = [getattr(x, "__module__", "") for x in (type(each), *functions) if x is not None]
        if _instance_call(each) or not all(
            x.startswith(("tf_keras.", "tensorflow.")) for x in modules
        ):
            return False
    return True


def _without_training_keys(config: Any) -> Any:
    if isinstance(config, list):
        return [_without_training_keys(each) for each in config]
    if not isinstance(config, Mapping):
        return config
    kept = (key for key in config if not key.endswith(("_regularizer", "_constraint")))
    return {key: _without_training_keys(config[key]) for key in kept}


def _block_twin(layer: Any, parts: list[Any]) -> tuple[Any, list[tuple[Any, Any]]]:
    is_half = layer.compute_dtype in ("float16", "bfloat16")
    twin = _block_class(type(layer).__name__)(
        name=layer.name.replace("/", sources.SLASH),
        dtype=layer.dtype_policy.name if is_half else "float32",
        trainable=layer.trainable,
    )
    attributes, pairs = {id(x): name for name, x in vars(layer).items()}, []
    for position, theirs in enumerate(keras2.own_variables(layer)):
        ours = keras.Variable(
            theirs.numpy(), dtype=theirs.dtype.name, name="weight", autocast=False
        )
        setattr(twin, f"{_WEIGHT_PREFIX}{attributes.get(id(theirs), position)}", ours)
        pairs.append((ours, theirs))
    twin.parts, twin.built = parts, True
    return twin, pairs


class Block(keras.Model):
    """The twin of a model, or of a layer whose code is the user's or TensorFlow's."""

    runs_in_tensorflow = True

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        """Skip Keras 3's handling of masks, flags and types, since Keras 2 does all that."""
        return self.call(*args, **kwargs)

    def call(self, *args: Any, **kwargs: Any) -> Any:
        origin = origin_of(self)
        # A tap on a weight has put a tensor in place of its variable.
        tapped = {
            name.removeprefix(_WEIGHT_PREFIX): value
            for name, value in vars(self).items()
            if name.startswith(_WEIGHT_PREFIX) and not isinstance(value, keras.Variable)
        }
        tapped = {name: tf.cast(x, origin.layer.compute_dtype) for name, x in tapped.items()}
        own = origin.own_call(internals.stand_in_for(origin.layer, tapped) if tapped else None)
        args, kwargs = keras.tree.map_structure(_in_tensorflow, (args, kwargs))
        if keras2.is_being_called(origin.layer):
            return own(*args, **kwargs)
        with routed(self), _overridden(origin.layer, {"call": own}), _stateless(self):
            try:
                return _with_plain_dicts(origin.layer(*args, **kwargs))
            finally:
                keras2.forget_losses(origin.layer)


@functools.cache
def _block_class(name: str) -> type:
    """A Block under the name of the user's class, which is what error messages show."""
    return type(name, (Block,), {})


def _with_plain_dicts(outputs: Any) -> Any:
    """Keras 3 would take a dict of another class, such as Hugging Face's outputs, for a tensor."""
    if isinstance(outputs, Mapping):
        return {name: _with_plain_dicts(each) for name, each in outputs.items()}
    is_plain_sequence = type(outputs) in (list, tuple)
    return type(outputs)(map(_with_plain_dicts, outputs)) if is_plain_sequence else outputs


def _in_tensorflow(x: Any) -> Any:
    is_foreign = keras.ops.is_tensor(x) and not tf.is_tensor(x)
    return tf.constant(keras.ops.convert_to_numpy(x)) if is_foreign else x


class Hook(CopiedWithModel):
    """Takes the place of a Keras 2 layer's `call`.

    A hook for one `thread` lets other threads go on with the `call` that it has replaced.
    """

    autograph_info__ = None  # This keeps AutoGraph from converting our own code.

    def __init__(self, twin: Any, thread: int | None = None) -> None:
        self.twin, self.thread = twin, thread
        self.replaced = vars(sources.source_of(twin)).get("call")

    def as_call(self) -> Any:
        """The hook as a method if the layer's `call` is one, or a SavedModel would miscount."""
        origin = origin_of(self.twin)
        return types.MethodType(self, origin.layer) if origin.has_method else self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args[origin_of(self.twin).has_method :], **kwargs)

    def run(self, /, *args: Any, **kwargs: Any) -> Any:
        twin, own = self.twin, origin_of(self.twin).own_call()
        if self.thread not in (None, threading.get_ident()):
            return (self.replaced or own)(*args, **kwargs)
        with training_step() if keras2.is_training() else nullcontext():
            if isinstance(twin, Block):
                return twin.call(*args, **kwargs)
            if interceptor := interceptor_of(twin):
                return interceptor.run_twin(twin, own, self._through_twin, args, kwargs)
        return own(*args, **kwargs)

    def _through_twin(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        names = keras2.argument_names(sources.source_of(self.twin))[1:]
        keywords = dict(zip(names, args, strict=False)) | kwargs
        inputs, keywords = call_arguments(self.twin, inputs, keywords)
        outputs = self.twin(inputs, **keywords)
        for output in keras.tree.flatten(outputs):
            internals.set_keras_mask(output, None)  # Keras 2 computes the mask anew.
        return list(outputs) if isinstance(outputs, tuple) else outputs


def _hooked_to(layer: Any) -> Any:
    return getattr(vars(layer).get("call"), "twin", None)


@contextmanager
def routed(block: Any) -> Iterator[None]:
    """Route this thread's calls of the block's layers to their twins, in the twins' precision."""
    with ExitStack() as stack:
        for twin in twins_in(block):
            layer = sources.source_of(twin)
            if _hooked_to(layer) is not twin:
                hook = Hook(twin, threading.get_ident())
                stack.enter_context(_overridden(layer, {"call": hook.as_call()}))
            if layer.compute_dtype in ("float16", "bfloat16") and twin.compute_dtype == "float32":
                for each in internals.layers_in(layer):
                    stack.enter_context(_overridden(each, keras2.IN_FLOAT32))
        yield


@contextmanager
def _overridden(layer: Any, attributes: Mapping[str, Any]) -> Iterator[None]:
    before = {name: vars(layer)[name] for name in attributes.keys() & vars(layer)}
    vars(layer).update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del vars(layer)[name]
        vars(layer).update(before)


@contextmanager
def _stateless(block: Any) -> Iterator[None]:
    """Under a StatelessScope, have Keras 2's variables start from it and leave changes in it."""
    scope: Any = internals.active_stateless_scope() if tf.executing_eagerly() else None
    pairs = [pair for twin in twins_in(block) for pair in origin_of(twin).states] if scope else []
    before = [theirs.numpy() for _, theirs in pairs]
    for ours, theirs in pairs:
        if (given := scope.get_current_value(ours)) is not None:
            theirs.assign(keras.ops.convert_to_numpy(given))
    started = [theirs.numpy() for _, theirs in pairs]
    try:
        yield
    finally:
        for (ours, theirs), old, start in zip(pairs, before, started, strict=True):
            if not np.array_equal(now := theirs.numpy(), start):
                scope.add_update((ours, keras.ops.convert_to_tensor(now)))
            if not np.array_equal(now, old):
                theirs.assign(old)
