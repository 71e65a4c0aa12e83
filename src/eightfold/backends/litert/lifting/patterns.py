"""Puts back together the layers that a converter has spelled with several operators."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from eightfold.backends.litert.lifting.normalization import layer_normalization
from eightfold.backends.litert.lifting.operands import are_coded_alike, is_coded, operand
from eightfold.backends.litert.lifting.sizes import Dims, Sizes, dims_from, draws, fixed
from eightfold.backends.litert.model import Model, Operator, Tensor

_RESHAPES = ("EXPAND_DIMS", "RESHAPE", "SQUEEZE")
_STEPS = ("stride{}", "dilation{}Factor")
_REACH = 64  # How many operators after its first a normalization may end.


class Merger:
    """Replaces an operator by others that give its result. What is then unread is dropped later."""

    def __init__(self, model: Model, sizes: Sizes) -> None:
        self._sizes, self._operators = sizes, model.operators
        self._ends = set(model.outputs.values())
        self._places = {operator: at for at, operator in enumerate(model.operators)}
        self._makers = {x: operator for operator in model.operators for x in operator.outputs}
        self._readers: dict[Tensor | None, list[Operator]] = {}
        for operator in model.operators:
            for x in operator.inputs:
                self._readers.setdefault(x, []).append(operator)
        self._floats = {
            x: x.data for x in model.tensors() if x.data is not None and x.dtype.kind == "f"
        }
        for operator in model.operators:  # A file with float16 weights widens them so.
            if operator.kind == "DEQUANTIZE" and (x := operator.input(0)) and x in self._floats:
                self._floats[operator.outputs[0]] = self._floats[x]
        self._replaced: dict[Operator, Sequence[Operator]] = {}

    def merge(self, operator: Operator) -> None:
        """Look for the pattern that `operator` is the mark of."""
        if find := _MARKS.get(operator.kind):
            find(self, operator)

    def operators(self) -> list[Operator]:
        """Those that an output depends on."""
        needed, kept = set[Tensor | None](self._ends), []
        for old in reversed(self._operators):
            for operator in reversed(self._replaced.get(old, [old])):
                if needed.intersection(operator.outputs):
                    needed.update(operator.inputs)
                    kept.append(operator)
        return kept[::-1]

    def _like(self, tensor: Tensor, dims: Dims) -> Tensor:
        self._sizes.dims[copy := replace(tensor)] = dims
        return copy

    def _before_reshapes(self, tensor: Tensor) -> Tensor:
        while (maker := self._makers.get(tensor)) and maker.kind in _RESHAPES:
            if not are_coded_alike(operand(maker), tensor):
                break
            tensor = operand(maker)
        return tensor

    def _is_only_reshaped(self, tensor: Tensor) -> bool:
        """Then its own shape does not matter."""
        readers = self._readers.get(tensor, [])
        return tensor not in self._ends and all(each.kind == "RESHAPE" for each in readers)

    def normalization(self, mean: Operator) -> None:
        at = self._places[mean]
        following = self._operators[at : at + _REACH]
        if found := layer_normalization(mean, following, self._sizes, self._floats):
            self._replaced.setdefault(found[0], [found[1]])

    def unflattened(self, product: Operator) -> None:
        """A product over a sequence is written as one over rows, between two reshapes."""
        x, result = self._before_reshapes(operand(product)), product.outputs[0]
        dims, (columns, depth) = self._sizes.of(x), self._sizes.of(operand(product, 1))
        if len(dims) < 3 or dims[-1] != depth or not self._is_only_reshaped(result):
            return
        self._sizes.dims[result] = (*dims[:-1], columns)
        options = product.options | {"keepNumDims": True}
        self._replaced[product] = [
            replace(product, inputs=[x, *product.inputs[1:]], options=options)
        ]

    def dilation(self, last: Operator) -> None:
        """A dilated convolution is written as a plain one on pixels moved into the batch."""
        sizes, made = self._sizes, self._before_reshapes(operand(last))
        conv = self._makers.get(made)
        if conv is None or conv.kind not in ("CONV_2D", "DEPTHWISE_CONV_2D"):
            return
        first, options = self._makers.get(self._before_reshapes(operand(conv))), conv.options
        steps = {options.get(x.format(side), 1) for x in _STEPS for side in "HW"}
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
        image = self._like(operand(conv), (batch, *lead, *before))
        result = self._like(made, (batch, *lead, *after))
        sizes.dims[last.outputs[0]] = (batch, *after)
        self._replaced[last] = [
            Operator("RESHAPE", [x], [image], name=first.name),
            replace(conv, inputs=[image, *conv.inputs[1:]], outputs=[result], options=options),
            Operator("RESHAPE", [result], last.outputs, name=last.name),
        ]

    def upsampling(self, repeat: Operator) -> None:
        """Keras repeats pixels along an added axis, which it then merges with the one before."""
        sizes, x, copies = self._sizes, operand(repeat), repeat.outputs[0]
        single, many = sizes.of(x), sizes.of(copies)
        is_real = x.dtype == np.float32 or (is_coded(x) and are_coded_alike(x, copies))
        if len(single) != len(many) or not is_real or not self._is_only_reshaped(copies):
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
        steps = self._replaced.get(self._makers.get(earlier, repeat), ())
        if steps and steps[-1].kind == "upsampling" and sizes.of(earlier) == dims:
            factors = (np.array(factors) * steps[-1].options["factors"]).tolist()
            x, dims = operand(steps[0]), sizes.of(operand(steps[-1]))
        source = self._like(x, dims)
        self._replaced[repeat] = [
            Operator("RESHAPE", [x], [source], name=repeat.name),
            Operator("upsampling", [source], [copies], {"factors": factors}, repeat.name),
        ]


_MARKS: dict[str, Callable[[Merger, Operator], None]] = {
    **dict.fromkeys(("BROADCAST_TO", "TILE"), Merger.upsampling),
    "BATCH_TO_SPACE_ND": Merger.dilation,
    "FULLY_CONNECTED": Merger.unflattened,
    "MEAN": Merger.normalization,
}
