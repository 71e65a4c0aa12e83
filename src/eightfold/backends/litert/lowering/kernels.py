"""Chooses the operators that run in integers: those between quantized inputs and a QUANTIZE.

Before this, any operator may read a quantized tensor as its real numbers, and only QUANTIZE gives
codes. An operator whose scales break LiteRT's rules runs in float, which computes the same.
"""

import itertools
import operator
from collections.abc import Collection
from dataclasses import replace

import numpy as np

from eightfold import arithmetic
from eightfold.backends.litert import rules
from eightfold.backends.litert.lowering import averages, fusion
from eightfold.backends.litert.lowering.builder import FLOAT, INT32
from eightfold.backends.litert.model import (
    DYNAMIC_RANGE,
    INT32_TYPE,
    LAYERS,
    Model,
    Operator,
    Quantization,
    Tensor,
)

INT8 = np.dtype(np.int8)
_ARITHMETIC = {"ADD": operator.add, "SUB": operator.sub, "MUL": operator.mul}
_COMPUTING = (*_ARITHMETIC, "BATCH_MATMUL", "LEAKY_RELU", "MEAN")
_WHEN_WIDE = ("GELU", "RSQRT")  # In int8, XNNPACK's float kernels are faster.
_OUTSIDE_XNNPACK = ("ELU", "HARD_SWISH", "PRELU")
_LIMITING = ("MAXIMUM", "MINIMUM", *fusion.CLAMPS)
MICRO_KERNELS = {
    *(*LAYERS, *_COMPUTING, *_LIMITING, *rules.FIXED_OUTPUTS, *rules.INTERPOLATING),
    *(rules.MOVERS - {"TILE"}),
    *("ARG_MAX", "ARG_MIN", "CAST", "CONCATENATION", "DEQUANTIZE", "QUANTIZE", *_OUTSIDE_XNNPACK),
    "RSQRT",
} - {"RELU_N1_TO_1"}
"""The operators that can be brought into integers for a microcontroller."""
_REQUANTIZABLE = (1 / 256, 128)  # The ratios of scales that XNNPACK's QUANTIZE takes.
_FEWEST_TO_KEEP = 1024  # Fewer constants than this cost less as floats than with a DEQUANTIZE.


def choose_kernels(model: Model, micro: bool, pinned: Collection[str]) -> Model:
    """Give operators integer kernels. With `micro`, inputs imply the ranges that are missing."""
    model = fusion.fused(fusion.pruned(model))
    model = averages.with_means_joined(model) if micro else model
    return fusion.without_double_reshapes(_Chooser(model, micro, pinned).run())


class _Chooser:
    def __init__(self, model: Model, micro: bool, pinned: Collection[str]) -> None:
        self._model, self._micro, self._pinned = model, micro, pinned
        self._readers, self._chosen = fusion.readers_in(model), list[Operator]()
        self._converted: dict[tuple[Tensor, Quantization | None], Tensor] = {}
        self._layer = ""
        # Whether the current operator takes any integer kernel, and not only one of XNNPACK's.
        self._insists = micro

    def run(self) -> Model:
        same: dict[Tensor | None, Tensor] = {}
        for each in self._model.operators:
            each.inputs, self._layer = [same.get(x, x) for x in each.inputs], each.name
            x, result = each.inputs[0], each.outputs[0]
            assert x is not None
            if each.kind in ("QUANTIZE", "DEQUANTIZE"):
                same[result] = self._convert(x, result.quantization)
            elif self._is_redundant_clamp(each, x):
                same[result] = x
            else:
                if each.kind != "SHAPE" and (
                    each.name in self._pinned or not self._try_integer_kernel(each)
                ):
                    self._use_float_kernel(each)
                self._chosen.append(each)
        outputs: dict[str, Tensor] = {}
        for name, tensor in self._model.outputs.items():
            tensor = same.get(tensor, tensor)
            is_taken = tensor in (*self._model.inputs.values(), *outputs.values())
            outputs[name] = self._copy(tensor) if is_taken or tensor.data is not None else tensor
        return replace(self._model, outputs=outputs, operators=self._chosen)

    def _add(self, kind: str, inputs: list[Tensor | None], result: Tensor) -> Tensor:
        self._chosen.append(Operator(kind, inputs, [result], name=self._layer))
        return result

    def _copy(self, x: Tensor) -> Tensor:
        shape = Tensor(f"{x.name}/shape", INT32, (len(x.shape),))
        if x.shape.count(None) > 1:
            self._add("SHAPE", [x], shape)
            self._chosen[-1].options["outType"] = INT32_TYPE
        else:
            shape.data = np.array([-1 if size is None else size for size in x.shape], INT32)
        return self._add("RESHAPE", [x, shape], replace(x, data=None))

    def _convert(self, x: Tensor, wanted: Quantization | None) -> Tensor:
        """`x` requantized to `wanted`, or dequantized if `wanted` is `None`."""
        own = x.quantization
        if own == wanted:
            return x
        if (x, wanted) not in self._converted:
            name = f"{x.name}/codes" if wanted else f"{x.name}/float"
            dtype = wanted.format.storage if wanted else FLOAT
            result, source = Tensor(name, dtype, x.shape, None, wanted), x
            if x.data is not None and (wanted or x.dtype != INT8 or x.data.size < _FEWEST_TO_KEEP):
                real = own.dequantize(x.data) if own else x.data
                result.data = _codes_of(real, wanted) if wanted else real
            else:
                low, high = _REQUANTIZABLE
                is_delegated = own and wanted and own.bits == wanted.bits == 8 and not self._micro
                if own and wanted and is_delegated and not low <= own.scale / wanted.scale <= high:
                    source = self._convert(x, None)
                self._add("QUANTIZE" if wanted else "DEQUANTIZE", [source], result)
            self._converted[x, wanted] = result
        return self._converted[x, wanted]

    def _sink(self, tensor: Tensor) -> Quantization | None:
        """The one quantization that the tensor goes into, looking through data moves and clamps."""
        found: set[Quantization | None] = set()
        for reader in self._readers[tensor]:
            if reader and reader.kind == "QUANTIZE":
                found.add(reader.outputs[0].quantization)
            elif reader and (reader.kind in rules.MOVERS or _bounds(reader)):
                found.add(None if reader.name in self._pinned else self._sink(reader.outputs[0]))
            else:
                return None
        return found.pop() if len(found) == 1 else None

    def _is_redundant_clamp(self, clamp: Operator, x: Tensor) -> bool:
        """Whether the operator is a clamp that the range before or after it implies."""
        if (bounds := _bounds(clamp)) is None:
            return False
        around = (x.quantization, self._sink(clamp.outputs[0]))
        return any(q and list(_codes_of(np.array(bounds), q)) == _ends_of(q) for q in around)

    def _use_float_kernel(self, each: Operator) -> None:
        is_dynamic = each.options.pop(DYNAMIC_RANGE, False)
        weights = each.input(1) if each.kind in LAYERS else None
        if each.kind == "FULLY_CONNECTED" and each.name not in self._pinned:
            # No kernel takes int8 and gives float, but requantizing each row adds little noise.
            is_dynamic = is_dynamic or bool(each.inputs[0] and each.inputs[0].quantization)
        rounded = _symmetric_weight_qparams(each) if is_dynamic else None
        each.inputs = [
            x if x is None or (rounded and x is weights) else self._convert(x, None)
            for x in each.inputs
        ]
        if rounded and weights:
            axis = _weight_channel_axis(each)
            scales = np.broadcast_to(rounded.scale, weights.shape[axis] or 1)
            each.inputs[1] = replace(weights, quantization=Quantization.of(scales, 0, axis))
            each.options |= {DYNAMIC_RANGE: True} if each.kind == "FULLY_CONNECTED" else {}

    def _try_integer_kernel(self, each: Operator) -> bool:
        kind, result = each.kind, each.outputs[0]
        sink = self._sink(result)
        read = [x.quantization for x in each.inputs if x and x.quantization and x.data is None]
        bits = max((x.bits for x in read), default=8)
        self._insists = self._micro or bits > 8
        if sink and sink.bits != bits:  # A kernel writes codes as wide as those that it reads.
            sink = _covering(sink.dequantize(np.array(_ends_of(sink))).tolist(), bits)
        if kind in LAYERS and kind != "BATCH_MATMUL":
            output = sink if sink and _try_quantize_layer(each, sink) else None
        elif kind == "CONCATENATION":
            output = self._quantize_concat(each, sink)
        elif kind == "AVERAGE_POOL_2D":
            output = self._averaged(each, sink)
        elif (
            kind in _COMPUTING
            or (self._insists and kind in _OUTSIDE_XNNPACK)
            or (bits > 8 and kind in _WHEN_WIDE)
        ):
            output = self._computed(each, sink)
        elif (x := each.inputs[0]) and (own := x.quantization) and own.scale.size == 1:
            if kind.startswith("ARG_"):
                return True
            output = self._quantize_unary_op(each, own, sink)
        else:
            output = None
        if output:
            result.dtype, result.quantization = output.format.storage, output
        return output is not None

    def _quantize_unary_op(
        self, each: Operator, own: Quantization, sink: Quantization | None
    ) -> Quantization | None:
        if fixed := rules.fixed_output(each.kind, own.bits):
            # A fixed output scale must be no coarser than the next. XNNPACK has no int8 SOFTMAX.
            is_free = sink and sink.scale >= fixed.scale and each.kind != "SOFTMAX"
            return fixed if self._insists or is_free else None
        if each.kind in rules.INTERPOLATING:
            return own if self._insists else None
        if each.kind not in rules.MOVERS and not _bounds(each):
            return None
        fill = each.input(2) if each.kind == "PADV2" else None
        numbers = np.ravel(fill.data if fill and fill.data is not None else _bounds(each) or 0)
        numbers = numbers[abs(numbers) < np.finfo(FLOAT).max]  # Huge limits never clip a value.
        is_exact = np.allclose(own.dequantize(_codes_of(numbers, own)), numbers, rtol=1e-6, atol=0)
        if not (is_exact or sink == own or self._insists):
            return None
        each.inputs[1:] = [
            self._convert(x, own) if x and x.dtype == FLOAT else x for x in each.inputs[1:]
        ]
        if fill and (code := each.inputs[2]) and code.data == own.zero_point:
            each.kind, each.inputs = "PAD", each.inputs[:2]  # XNNPACK has PAD, but not PADV2.
        if each.kind in fusion.CLAMPS and not self._insists:  # XNNPACK has only fused clamps.
            each.kind, each.options = "ADD", {"fusedActivationFunction": each.kind}
            zero = Tensor(f"{each.name}/zero", FLOAT, (), np.zeros((), FLOAT))
            each.inputs.append(self._convert(zero, own))
        return own

    def _averaged(self, pool: Operator, sink: Quantization | None) -> Quantization | None:
        """Run average pooling as a depthwise convolution, which rounds once, at the output scale.

        XNNPACK has no integer AVERAGE_POOL_2D, and a microcontroller's rounds on its input's grid.
        """
        x, result = pool.inputs[0], pool.outputs[0]
        if not (x and (own := x.quantization) and x.shape[-1]):
            return None
        if not self._insists:
            is_even = pool.options["padding"] == "VALID"
            return _pool_to_depthwise_conv(pool, sink) if sink and is_even else None
        reader = self._readers[result][0]
        if reader and (reader.kind, reader.name) == ("MUL", pool.name):
            # This MUL only enlarges the averages along the border, so its grid holds them too.
            sink = self._sink(reader.outputs[0])
        if sink is None or sink == own:
            return own
        gains = averages.border_gains(pool, x)
        if (gains == 1).all():
            return _pool_to_depthwise_conv(pool, sink)
        # A convolution counts the padding, and the MUL that makes up for that rounds again. So
        # the pair is more exact than the pooling only on a much finer grid.
        if own.scale < 2 * sink.scale:
            return own
        diluted = Tensor(f"{pool.name}/diluted", sink.format.storage, result.shape, None, sink)
        self._chosen.append(Operator(pool.kind, [x], [diluted], pool.options, pool.name))
        _pool_to_depthwise_conv(self._chosen[-1], sink)
        pool.kind, pool.options = "MUL", {fusion.ACTIVATION: pool.options[fusion.ACTIVATION]}
        pool.inputs = [diluted, Tensor(f"{pool.name}/gains", FLOAT, gains.shape, gains)]
        return self._computed(pool, sink)

    def _quantize_concat(self, each: Operator, sink: Quantization | None) -> Quantization | None:
        parts = [x for x in each.inputs if x]
        codes = {x.quantization for x in parts if x.data is None}
        if None in codes or not codes:
            return None
        output = sink or (codes.pop() if len({x.quantization for x in parts}) == 1 else None)
        if output is None and self._insists:
            bits = max(x.bits for x in codes if x)
            output = _covering([end for x in parts for end in _range_of(x)], bits)
        if output:
            each.inputs = [self._convert(x, output) for x in parts]
        return output

    def _in_width(self, x: Tensor, bits: int) -> Tensor:
        """A constant or a quantized operand, in codes of that width."""
        own = x.quantization
        is_ready = own.bits == bits if own else x.data is None
        return x if is_ready else self._convert(x, _covering(_range_of(x), bits))

    def _computed(self, each: Operator, sink: Quantization | None) -> Quantization | None:
        operands = [x for x in each.inputs[: 1 if each.kind == "MEAN" else 2] if x]
        bits = max((x.quantization.bits for x in operands if x.quantization), default=0)
        if self._insists and bits:
            operands = [self._in_width(x, bits) for x in operands]
            sink = sink or _infer_output_qparams(each, operands, bits)
        codes = [
            x.quantization for x in operands if x.quantization and x.quantization.scale.size == 1
        ]
        if sink is None or len(codes) < len(operands):
            return None
        ratio = rules.ratios(each.kind, codes, sink).max()
        if self._insists and each.kind == "MEAN":
            # The MEAN kernel scales the sum, so its limit is on the scale ratio over the count.
            count = averages.count_of(each)
            return sink if ratio / count < rules.LARGEST_RATIO else codes[0]
        is_small = self._insists and ratio < rules.LARGEST_RATIO
        if not (is_small or rules.fits_xnnpack(each.kind, codes, sink)):
            return None
        each.inputs[: len(operands)] = operands
        return sink


def _codes_of(real: arithmetic.Array, codes: Quantization) -> arithmetic.Array:
    with np.errstate(over="ignore"):
        steps = arithmetic.quantize(real, codes.scale[0], codes.zero_point[0], codes.format)
    return np.asarray(steps, codes.format.storage)


def _ends_of(codes: Quantization) -> list[int]:
    return [codes.format.lowest, codes.format.highest]


def _bounds(each: Operator) -> tuple[float, float] | None:
    """The limits of a clamp."""
    limit = each.input(1)
    if each.kind in _LIMITING[:2] and limit and limit.data is not None and limit.dtype == FLOAT:
        number = float(limit.data.item()) if not limit.shape else None
        return (
            None
            if number is None
            else (number, np.inf)
            if each.kind == "MAXIMUM"
            else (-np.inf, number)
        )
    return fusion.CLAMPS.get(each.kind)


def _range_of(x: Tensor) -> list[float]:
    values = np.array(_ends_of(x.quantization)) if x.quantization and x.data is None else x.data
    assert values is not None
    real = x.quantization.dequantize(values) if x.quantization else values
    return [float(real.min()), float(real.max())]


def _covering(values: list[float], bits: int) -> Quantization:
    format = Quantization.of(1, bits=bits).format
    return Quantization.of(*arithmetic.qparams(min(values), max(values), format), bits=bits)


def _infer_output_qparams(each: Operator, operands: list[Tensor], bits: int) -> Quantization | None:
    """A quantization that covers all that the operator can give, from its operands' ranges."""
    if each.kind not in _ARITHMETIC:
        return None if each.kind == "BATCH_MATMUL" else _covering(_range_of(operands[0]), bits)
    ends = itertools.starmap(_ARITHMETIC[each.kind], itertools.product(*map(_range_of, operands)))
    bounds = fusion.CLAMPS.get(each.options["fusedActivationFunction"], (-np.inf, np.inf))
    return _covering(np.clip(list(ends), *bounds).tolist(), bits)


def _weight_channel_axis(layer: Operator) -> int:
    return 3 if layer.kind == "DEPTHWISE_CONV_2D" else 0


def _symmetric_weight_qparams(layer: Operator) -> Quantization | None:
    """The weights' quantization, if an integer kernel can read it."""
    weights = layer.inputs[1]
    if weights is None or weights.data is None or (codes := weights.quantization) is None:
        return None
    is_along_channels = codes.scale.size == 1 or codes.axis == _weight_channel_axis(layer)
    return codes if is_along_channels and not codes.zero_point.any() else None


def _try_quantize_layer(layer: Operator, output: Quantization) -> bool:
    """Give a layer its integer bias, if it can run from codes to `output`."""
    (x, weights, bias), at = map(layer.input, LAYERS[layer.kind]), LAYERS[layer.kind][2]
    source, rounded = x and x.quantization, _symmetric_weight_qparams(layer)
    if not (source and rounded and weights) or (bias and bias.data is None):
        return False
    scale, sums = source.scale * rounded.scale, np.zeros(1)
    if bias and bias.data is not None:
        step = bias.quantization.scale.astype(float) if bias.quantization else 1
        sums = np.rint(bias.data * step / scale.astype(float))
    wide = np.dtype(np.int64 if source.bits > 8 else np.int32)
    if not (abs(sums) < 2.0 ** (8 * wide.itemsize - 1)).all():
        return False
    # Past this scale ratio, any nonzero sum saturates, so capping the scale changes nothing.
    largest = (rules.LARGEST_RATIO - 0.5) * output.scale / source.scale
    rounded = replace(rounded, scale=np.minimum(rounded.scale, largest))
    layer.inputs[1] = replace(weights, quantization=rounded)
    if bias:
        codes = Quantization.of(source.scale * rounded.scale)
        layer.inputs[at] = Tensor(bias.name, wide, bias.shape, sums.astype(wide), codes)
    return True


def _pool_to_depthwise_conv(pool: Operator, output: Quantization) -> Quantization | None:
    averages.make_depthwise(pool)
    return output if _try_quantize_layer(pool, output) else None
