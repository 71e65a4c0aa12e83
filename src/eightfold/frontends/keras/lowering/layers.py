"""Lowerings of whole layers that have an ONNX operator, such as LSTM, GRU and SimpleRNN."""

from typing import Any

import numpy as np
from keras import layers, ops, tree

from eightfold.arithmetic import Array
from eightfold.frontends.keras.calls import own_call
from eightfold.frontends.keras.lowering.elementwise import builder_for
from eightfold.frontends.keras.lowering.shapes import move_axis
from eightfold.frontends.keras.registry import register_lowering
from eightfold.frontends.keras.tensor import Tensor, Untraceable, as_array

# Each recurrent layer's ONNX operator, and the index in Keras's weights of each ONNX gate.
_OPERATORS = {
    layers.LSTM: ("LSTM", (0, 3, 1, 2)),
    layers.GRU: ("GRU", (0, 1, 2)),
    layers.SimpleRNN: ("RNN", (0,)),
}
_ACTIVATIONS = {"tanh": "Tanh", "sigmoid": "Sigmoid", "relu": "Relu", "softsign": "Softsign"}
_ACTIVATIONS["keras2_hard_sigmoid"] = "HardSigmoid"  # ONNX's default slope is Keras 2's.


@register_lowering(layers.LayerNormalization)
def layer_normalization(layer: Any, inputs: Tensor) -> Any:
    axes = [axis % inputs.ndim for axis in np.atleast_1d(layer.axis)]
    if layer.rms_scaling or axes != list(range(axes[0], inputs.ndim)):
        return own_call(layer)(inputs)
    gamma = as_array(layer.gamma) if layer.scale else np.ones(inputs.shape[axes[0] :], "f")
    beta = as_array(layer.beta) if layer.center else np.zeros_like(gamma)
    options = {"axis": -len(axes), "epsilon": float(layer.epsilon)}
    return inputs.onnx("LayerNormalization", gamma, beta, **options)


@register_lowering(layers.UpSampling2D)
def upsampling(layer: Any, inputs: Tensor) -> Any:
    if layer.interpolation != "nearest":
        return own_call(layer)(inputs)
    axis = -1 if layer.data_format == "channels_last" else 1
    scales = np.array([1, 1, *layer.size], np.float32)
    options = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    return move_axis(move_axis(inputs, axis, 1).onnx("Resize", None, scales, **options), 1, axis)


@register_lowering(layers.PReLU)
def prelu(layer: Any, inputs: Tensor) -> Any:
    slopes = as_array(layer.alpha)[None].transpose(inputs.order)
    return inputs.stored.onnx("PRelu", np.ascontiguousarray(slopes)).viewed(inputs.order)


def skip_augmentation(layer: Any, data: Any, **_: Any) -> Any:
    return data


# Augmentations do nothing at inference, but they ask the backend for random numbers all the same.
for _name in dir(layers):
    _is_augmentation = _name.startswith("Rand") or _name in ("AugMix", "CutMix", "MixUp", "Mosaic")
    if _is_augmentation and _name != "RandomCrop":
        register_lowering(getattr(layers, _name), skip_augmentation)


def recurrent(
    layer: Any, sequences: Tensor, initial_state: Any = None, mask: Any = None, **_: Any
) -> Any:
    if layer.stateful and initial_state is None:
        initial_state = layer.states  # `with_states` has put the graph's inputs there.
    op_type, gates = next(entry for cls, entry in _OPERATORS.items() if isinstance(layer, cls))
    mask = tree.flatten(mask)[0]
    if layer.go_backwards:
        sequences, mask = ops.flip(sequences, 1), None if mask is None else ops.flip(mask, 1)
    lengths = None
    if mask is not None:
        # ONNX takes lengths instead of a mask, so the unmasked steps move to the front.
        real = ops.cast(mask, "int32")
        lengths, steps = ops.sum(real, axis=1), sequences.shape[1]
        _, front = ops.top_k(ops.cast(real * steps - ops.arange(steps), "float32"), steps)
        sequences = ops.take_along_axis(sequences, ops.expand_dims(front, -1), axis=1)
    given = [
        ops.expand_dims(state, 0) for state in tree.flatten(initial_state) if state is not None
    ]
    all_steps, *states = builder_for(sequences, given, mask).node(
        op_type,
        ops.swapaxes(sequences, 0, 1),
        *_weights(layer.cell, gates),
        lengths,
        *given,
        count=3 if op_type == "LSTM" else 2,
        **_rnn_onnx_attributes(layer.cell, op_type),
    )
    states = [ops.squeeze(state, 0) for state in states]
    if layer.stateful:
        vars(layer)["states"] = states
    output = states[0]
    if layer.return_sequences:
        output = ops.swapaxes(ops.squeeze(all_steps, 1), 0, 1)
        if mask is not None:
            output = _restore_masked_steps(output, real, layer.zero_output_for_mask)
    elif mask is not None and layer.zero_output_for_mask:
        output = output * ops.cast(real[:, -1:], "float32")
    return (output, *states) if layer.return_state else output


def _restore_masked_steps(outputs: Tensor, real: Tensor, zero_for_mask: bool) -> Any:
    """Move RNN outputs back to their time steps. A masked step repeats the last, or is zero."""
    count = ops.expand_dims(ops.cumsum(real, axis=1), -1)
    spread = ops.take_along_axis(outputs, ops.maximum(count - 1, 0), axis=1)
    return ops.where((ops.expand_dims(real, -1) if zero_for_mask else count) > 0, spread, 0.0)


def _weights(cell: Any, gates: tuple[int, ...]) -> list[Array]:
    def reordered(array: Array) -> Array:
        parts = np.split(array, len(gates), axis=-1)
        return np.concatenate([parts[gate] for gate in gates], axis=-1)

    biases = np.zeros((2, cell.kernel.shape[1]), np.float32)
    if cell.use_bias:
        given = np.atleast_2d(as_array(cell.bias))
        biases[: len(given)] = given
    kernels = [
        reordered(as_array(kernel)).T[None] for kernel in (cell.kernel, cell.recurrent_kernel)
    ]
    return [*map(np.ascontiguousarray, kernels), reordered(biases).reshape(1, -1)]


def _rnn_onnx_attributes(cell: Any, op_type: str) -> dict[str, Any]:
    functions = [] if op_type == "RNN" else [cell.recurrent_activation]
    names = [f.__name__ for f in functions + [cell.activation] * (2 if op_type == "LSTM" else 1)]
    if unknown := set(names) - _ACTIVATIONS.keys():
        raise Untraceable(f"ONNX's {op_type} has no activation {min(unknown)!r}")
    attributes = {"hidden_size": cell.units, "activations": [_ACTIVATIONS[name] for name in names]}
    return attributes | ({"linear_before_reset": int(cell.reset_after)} if op_type == "GRU" else {})


@register_lowering(layers.Bidirectional)
def bidirectional(
    layer: Any, sequences: Tensor, initial_state: Any = None, mask: Any = None
) -> Any:
    """Run Bidirectional without cuDNN, which would bypass both of its traced sublayers."""
    vars(layer.forward_layer)["use_cudnn"] = False  # The tracer works on a copy.
    return own_call(layer)(sequences, initial_state, mask, training=False)


for _cls in _OPERATORS:
    register_lowering(_cls, recurrent)
