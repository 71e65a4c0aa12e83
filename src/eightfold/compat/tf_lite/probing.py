"""Adds TFLite's `NumericVerify` probes to a quantized model, and takes them out again.

Beside each integer operator runs its float reference: the same operator with the float weights,
on the dequantized inputs. The probe gives their difference, which is that operator's own error.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np

from eightfold.arithmetic import Array
from eightfold.backends.litert.lowering.fusion import pruned
from eightfold.backends.litert.model import LAYERS, Model, Operator, Quantization, Tensor
from eightfold.evaluate.pairing import relative_error

PROBE = "NumericVerify"
_PROBE_OPTIONS = {"tolerance": 5.0, "log_if_failed": False}  # Store the difference; never fail.
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_FLOAT = np.dtype(np.float32)
# Even 2-bit weights have a relative error below this limit. Unrelated weights are 1.4 apart.
_MAX_RELATIVE_ERROR = 0.95

Limits = Mapping[Quantization, tuple[float, float]]
"""For each quantization, the bounds past which clipping its tensors leaves the output the same."""


def tensor_name(probe: str) -> str:
    """The name of the tensor that a probe measures, without the digit that TFLite appends."""
    name = probe.rpartition(":")[0].removeprefix(f"{PROBE}/")
    return name[:-1] if name[-1:].isdigit() else name


def has_probes(model: Model) -> bool:
    return any(each.kind == PROBE for each in model.operators)


def integer_operators(model: Model) -> list[Operator]:
    """The operators with a quantized output, other than Q and DQ. Each can have a probe."""
    computing = (each for each in model.operators if each.kind not in _CONVERSIONS)
    return [each for each in computing if any(x.quantization for x in each.outputs)]


class FloatWeights:
    """Finds a quantized operator's float original by its weights, as converters rename tensors."""

    def __init__(self, float_model: Model) -> None:
        self._known: dict[tuple[object, ...], list[Operator]] = defaultdict(list)
        for each in float_model.operators:
            for index, x in enumerate(each.inputs):
                if x and x.data is not None and x.dtype == _FLOAT:
                    self._known[each.kind, index, x.shape].append(each)

    def original(self, operator: Operator) -> Operator | None:
        stored = {i: x for i, x in enumerate(operator.inputs) if x and _is_quantized_constant(x)}
        if not stored:
            return None
        first, values = min(stored), {i: _dequantize_constant(x) for i, x in stored.items()}
        errors = {
            each: [relative_error(_data_of(each.input(i)), values[i]) for i in stored]
            for each in self._known[operator.kind, first, stored[first].shape]
        }
        # Layers with tied weights are told apart by their biases, which come later in each list.
        best = min(errors, key=errors.__getitem__, default=None)
        return best if best and errors[best][0] <= _MAX_RELATIVE_ERROR else None

    def missing(self, model: Model) -> list[str]:
        """The names of the layers of `model` whose weights are not in the float model."""
        layers = (each for each in integer_operators(model) if each.kind in LAYERS)
        weighted = (x for x in layers if _is_quantized_constant(x.input(LAYERS[x.kind][1])))
        return [each.name for each in weighted if self.original(each) is None]

    def constant(self, x: Tensor, original: Operator | None, index: int) -> Tensor:
        """The float original of a quantized constant, or else its dequantized values."""
        found = original.input(index) if original else None
        is_found = found and found.data is not None and found.shape == x.shape
        data = found.data if found and is_found else _dequantize_constant(x)
        return Tensor(f"{x.name}/float", _FLOAT, x.shape, data)


def with_probes(model: Model, weights: FloatWeights, limits: Limits) -> Model:
    """A copy of the model with a probe on each integer operator, as TFLite's converter adds."""
    model = _copy_model(model)
    probed, operators = set(integer_operators(model)), list[Operator]()
    floats: dict[Tensor, Tensor] = {}
    for each in model.operators:
        if each.kind == "QUANTIZE" and (source := each.inputs[0]) and not source.quantization:
            floats[each.outputs[0]] = source  # The first layer's error includes input rounding.
        if each in probed:
            operators += _input_dequantize_ops(each, floats)
            reference = _float_reference_op(each, floats, weights)
            operators += [reference, each]
            for codes, exact in zip(each.outputs, reference.outputs, strict=True):
                if codes.quantization:
                    operators += _make_probe_ops(codes, exact, limits)
        else:
            operators.append(each)
    model.operators = operators
    indices = {tensor: index for index, tensor in enumerate(model.tensors())}
    for probe, codes in _find_probes(model):
        codes.name += "1"
        probe.outputs[0].name = f"{PROBE}/{codes.name}:{indices[codes]}"
    return model


def without_probes(debug_model: Model) -> Model:
    """The quantized model inside a debug model, with the names that its statistics show."""
    model = _copy_model(debug_model)
    names = {codes: tensor_name(probe.outputs[0].name) for probe, codes in _find_probes(model)}
    model = pruned(model)
    for each in model.operators:
        is_unnamed = each.name == each.outputs[0].name
        for tensor in each.outputs:
            tensor.name = names.get(tensor, tensor.name)
        if is_unnamed:
            each.name = each.outputs[0].name
    return model


def in_float(model: Model, weights: FloatWeights) -> Model:
    """The float version of a quantized model: float weights, and no QUANTIZE or DEQUANTIZE."""
    floats = {x: _float_tensor_like(x) for x in model.inputs.values()}
    operators = []
    for each in model.operators:
        if each.kind in _CONVERSIONS and (x := each.inputs[0]):
            is_stored = _is_quantized_constant(x)
            floats[each.outputs[0]] = (
                weights.constant(x, None, 0) if is_stored else floats.get(x, x)
            )
        else:
            operators.append(_float_reference_op(each, floats, weights))
            floats.update(zip(each.outputs, operators[-1].outputs, strict=True))
    inputs, outputs = (
        {name: floats.get(x, x) for name, x in ends.items()}
        for ends in (model.inputs, model.outputs)
    )
    return Model(inputs, outputs, operators, signature=model.signature)


def _copy_model(model: Model) -> Model:
    copies = {tensor: replace(tensor) for tensor in model.tensors()}
    operators = [
        replace(
            each,
            inputs=[x and copies[x] for x in each.inputs],
            outputs=[copies[x] for x in each.outputs],
        )
        for each in model.operators
    ]
    inputs, outputs = (
        {name: copies[x] for name, x in ends.items()} for ends in (model.inputs, model.outputs)
    )
    return replace(model, inputs=inputs, outputs=outputs, operators=operators)


def _find_probes(model: Model) -> Iterator[tuple[Operator, Tensor]]:
    for each in model.operators:
        if each.kind == PROBE and each.outputs and (codes := each.input(0)):
            yield each, codes


def _input_dequantize_ops(operator: Operator, floats: dict[Tensor, Tensor]) -> Iterator[Operator]:
    for x in operator.inputs:
        if x and x.quantization and x.data is None and x not in floats:
            floats[x] = Tensor(f"{x.name}/dequantized", _FLOAT, x.shape)
            yield Operator("DEQUANTIZE", [x], [floats[x]], name=floats[x].name)


def _float_reference_op(
    operator: Operator, floats: Mapping[Tensor, Tensor], weights: FloatWeights
) -> Operator:
    original = weights.original(operator)
    inputs = [
        weights.constant(x, original, index)
        if x and _is_quantized_constant(x)
        else x and floats.get(x, x)
        for index, x in enumerate(operator.inputs)
    ]
    options = {key: value for key, value in operator.options.items() if key != "quantizedBiasType"}
    outputs = list(map(_float_tensor_like, operator.outputs))
    return Operator(operator.kind, inputs, outputs, options, operator.name)


def _make_probe_ops(codes: Tensor, exact: Tensor, limits: Limits) -> Iterator[Operator]:
    """Yield a probe, first clamping the float reference where the int8 range clips on purpose."""
    assert codes.quantization is not None
    span, step = np.iinfo(codes.dtype), codes.quantization.scale[0]
    ends = codes.quantization.dequantize(np.array([span.min, span.max]))
    low, high = limits.get(codes.quantization, (-math.inf, math.inf))
    clamps = {
        "MAXIMUM": min(low, ends[0]) if ends[0] > low - step else -math.inf,
        "MINIMUM": max(high, ends[1]) if ends[1] < high + step else math.inf,
    }
    for kind, limit in clamps.items():
        if math.isfinite(limit):
            name = f"{codes.name}/{kind.lower()}"
            bound = Tensor(f"{name}/limit", _FLOAT, (), np.asarray(limit, _FLOAT))
            unclipped, exact = exact, replace(exact, name=name)
            yield Operator(kind, [unclipped, bound], [exact], name=name)
    yield Operator(PROBE, [codes, exact], [_float_tensor_like(exact)], dict(_PROBE_OPTIONS), PROBE)


def _float_tensor_like(x: Tensor) -> Tensor:
    return Tensor(x.name, _FLOAT if x.quantization else x.dtype, x.shape)


def _data_of(x: Tensor | None) -> Array | None:
    return x.data if x else None


def _is_quantized_constant(x: Tensor | None) -> bool:
    return x is not None and x.data is not None and x.quantization is not None


def _dequantize_constant(x: Tensor) -> Array:
    assert x.data is not None and x.quantization is not None
    return x.quantization.dequantize(x.data)
