"""Fuses the layers that a converter has decomposed into several operators."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from eightfold.backends.litert.lifting.normalization import layer_normalization
from eightfold.backends.litert.lifting.operands import are_coded_alike, is_coded, operand
from eightfold.backends.litert.lifting.sizes import Dims, Sizes, dims_from, draws, fixed
from eightfold.backends.litert.model import Model, Operator, Tensor

_RESHAPES = ("EXPAND_DIMS", "RESHAPE", "SQUEEZE")
_STRIDE_AND_DILATION = ("stride{}", "dilation{}Factor")
_SEARCH_WINDOW = 64  # How many operators after a MEAN are searched for a layer normalization.


class Merger:
    """Replaces operator patterns by fused equivalents. Dead operators are dropped afterwards."""

    def __init__(self, model: Model, sizes: Sizes) -> None:
        self._sizes, self._operators = sizes, model.operators
        self._outputs = set(model.outputs.values())
        self._places = {operator: at for at, operator in enumerate(model.operators)}
        self._producers = {x: operator for operator in model.operators for x in operator.outputs}
        self._readers: dict[Tensor | None, list[Operator]] = {}
        for operator in model.operators:
            for x in operator.inputs:
                self._readers.setdefault(x, []).append(operator)
        self._floats = {
            x: x.data for x in model.tensors() if x.data is not None and x.dtype.kind == "f"
        }
        for operator in model.operators:  # Float16 weights reach their layer through a DEQUANTIZE.
            if operator.kind == "DEQUANTIZE" and (x := operator.input(0)) and x in self._floats:
                self._floats[operator.outputs[0]] = self._floats[x]
        self._replaced: dict[Operator, Sequence[Operator]] = {}

    def merge(self, operator: Operator) -> None:
        """Fuse the pattern that is anchored at `operator`, if there is one."""
        if find := _MATCHERS.get(operator.kind):
            find(self, operator)

    def operators(self) -> list[Operator]:
        """The operators after fusion, without those that no output depends on."""
        needed, kept = set[Tensor | None](self._outputs), []
        for old in reversed(self._operators):
            for operator in reversed(self._replaced.get(old, [old])):
                if needed.intersection(operator.outputs):
                    needed.update(operator.inputs)
                    kept.append(operator)
        return kept[::-1]

    def _copy_with_shape(self, tensor: Tensor, dims: Dims) -> Tensor:
        copy = replace(tensor)
        self._sizes.dims[copy] = dims
        return copy

    def _before_reshapes(self, tensor: Tensor) -> Tensor:
        while (producer := self._producers.get(tensor)) and producer.kind in _RESHAPES:
            if not are_coded_alike(operand(producer), tensor):
                break
            tensor = operand(producer)
        return tensor

    def _is_read_only_by_reshapes(self, tensor: Tensor) -> bool:
        """Whether only RESHAPEs read the tensor, so that its own shape does not matter."""
        readers = self._readers.get(tensor, [])
        return tensor not in self._outputs and all(each.kind == "RESHAPE" for each in readers)

    def normalization(self, mean: Operator) -> None:
        at = self._places[mean]
        following = self._operators[at : at + _SEARCH_WINDOW]
        if found := layer_normalization(mean, following, self._sizes, self._floats):
            self._replaced.setdefault(found[0], [found[1]])

    def sequence_matmul(self, product: Operator) -> None:
        """Restore a FULLY_CONNECTED on a sequence, which the converter flattened to 2-D."""
        x, result = self._before_reshapes(operand(product)), product.outputs[0]
        dims, (columns, depth) = self._sizes.of(x), self._sizes.of(operand(product, 1))
        if len(dims) < 3 or dims[-1] != depth or not self._is_read_only_by_reshapes(result):
            return
        self._sizes.dims[result] = (*dims[:-1], columns)
        options = product.options | {"keepNumDims": True}
        self._replaced[product] = [
            replace(product, inputs=[x, *product.inputs[1:]], options=options)
        ]

    def dilation(self, last: Operator) -> None:
        """Fuse SPACE_TO_BATCH_ND, convolution, BATCH_TO_SPACE_ND into a dilated convolution."""
        sizes, made = self._sizes, self._before_reshapes(operand(last))
        conv = self._producers.get(made)
        if conv is None or conv.kind not in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            return
        first, options = self._producers.get(self._before_reshapes(operand(conv))), conv.options
        steps = {options.get(x.format(side), 1) for x in _STRIDE_AND_DILATION for side in "HW"}
        if not first or first.kind != "SPACE_TO_BATCH_ND" or options.get("padding") != "VALID":
            return
        x, block = operand(first), sizes.setting(first, 1)
        pads, crops = sizes.value(operand(first, 2)), sizes.value(operand(last, 2))
        if pads is None or crops is None or steps != {1} or block != sizes.setting(last, 1):
            return
        lead = [1] * (2 - len(block))
        inside = [sizes.of(each) for each in (operand(conv), made, first.outputs[0], operand(last))]
        is_same_image = all(
            len(flat) == len(block) + 2 and image[1:] == (*lead, *flat[1:])
            for image, flat in zip(inside[:2], inside[2:], strict=True)
        )
        amounts = fixed(dims_from(pads - crops))
        if amounts is None or min(amounts) < 0 or not is_same_image or len(block) > 2:
            return
        gaps, amounts = [*lead, *block], [0, 0] * len(lead) + amounts
        options = options | {"dilationHFactor": gaps[0], "dilationWFactor": gaps[1]}
        options["pads"] = amounts[:2], amounts[2:]
        (batch, *before), (_, *after) = sizes.of(x), sizes.of(last.outputs[0])
        image = self._copy_with_shape(operand(conv), (batch, *lead, *before))
        result = self._copy_with_shape(made, (batch, *lead, *after))
        sizes.dims[last.outputs[0]] = (batch, *after)
        self._replaced[last] = [
            Operator("RESHAPE", [x], [image], name=first.name),
            replace(conv, inputs=[image, *conv.inputs[1:]], outputs=[result], options=options),
            Operator("RESHAPE", [result], last.outputs, name=last.name),
        ]

    def upsampling(self, repeat: Operator) -> None:
        """Fuse Keras's nearest upsampling: a repeat along a new axis, and then a reshape."""
        sizes, x, copies = self._sizes, operand(repeat), repeat.outputs[0]
        single, many = sizes.of(x), sizes.of(copies)
        is_real = x.dtype == np.float32 or (is_coded(x) and are_coded_alike(x, copies))
        if len(single) != len(many) or not is_real or not self._is_read_only_by_reshapes(copies):
            return
        axes = [axis for axis, size in enumerate(many) if size != single[axis]]
        if len(axes) != 1 or single[at := axes[0]] != 1 or not 1 < at < len(many) - 1:
            return
        if not isinstance(times := many[at], int) or len(many) > 5:
            return
        dims = single[:at] + single[at + 1 :]
        factors = [times if axis == at - 1 else 1 for axis in range(len(dims))]
        sizes.dims[copies] = dims_from(draws(*dims) * draws(*factors))
        earlier = self._before_reshapes(x)
        steps = self._replaced.get(self._producers.get(earlier, repeat), ())
        if steps and steps[-1].kind == "upsampling" and sizes.of(earlier) == dims:
            factors = (np.array(factors) * steps[-1].options["factors"]).tolist()
            x, dims = operand(steps[0]), sizes.of(operand(steps[-1]))
        source = self._copy_with_shape(x, dims)
        self._replaced[repeat] = [
            Operator("RESHAPE", [x], [source], name=repeat.name),
            Operator("upsampling", [source], [copies], {"factors": factors}, repeat.name),
        ]


_MATCHERS: dict[str, Callable[[Merger, Operator], None]] = {
    **dict.fromkeys(("BROADCAST_TO", "TILE"), Merger.upsampling),
    "BATCH_TO_SPACE_ND": Merger.dilation,
    "FULLY_CONNECTED": Merger.sequence_matmul,
    "MEAN": Merger.normalization,
}
