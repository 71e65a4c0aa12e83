"""Runs a QAT module's forward pass with fake quantization, then updates the ranges."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial, reduce
from typing import Any

import numpy as np

from eightfold import arithmetic
from eightfold.arithmetic import Format
from eightfold.data import to_numpy
from eightfold.frontends.eager.attention import SimulatedProduct
from eightfold.frontends.eager.coverage import Coverage
from eightfold.frontends.eager.following import Following
from eightfold.frontends.eager.framework import ATTENTION, Framework, KnownById, Operation
from eightfold.frontends.eager.loading import first_replicas_state, load_state
from eightfold.frontends.eager.quantizers import RANGES, STEPS
from eightfold.frontends.eager.router import Router
from eightfold.frontends.eager.routes import Frame
from eightfold.frontends.eager.signature import Signature
from eightfold.frontends.eager.taps import MODEL, RESULT, Taps
from eightfold.frontends.eager.weights import LayerWeights
from eightfold.training.arithmetic import logit_qparams, round_with_learned_step, tracked
from eightfold.training.attention import integer_products
from eightfold.training.quantizers import ActivationQuantizer, Quantizers

SIMULATOR = "_eightfold_simulator"
"""The attribute in which a QAT model holds its `Simulator`."""
_UNTRACKED = ("fixed", "learned")


@dataclass
class _Points:
    """The quantizers around one op: those of each operand or result, and of its weights."""

    slots: dict[int, list[int]] = field(default_factory=dict)
    logit: Format | None = None
    weights: str | None = None
    shifted: str | None = None  # For a batch norm: the layer whose bias correction it applies.


class _Pass(threading.local):
    """The thread-local state of a forward pass."""

    def __init__(self) -> None:
        self.frames: list[Frame] = []
        self.seen: dict[int, Any] = {}
        self.samples = 0
        self.rounded: dict[int, bool] = {}  # The ranges whose quantizers have run.
        self.last: tuple[int, Any, Any] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _Pass, ()


class Simulator(KnownById):
    """Fake-quantizes a model's ops. Ranges change only between passes, for checkpointing."""

    opens_gates = True

    def __init__(self, framework: Framework, model: Any, signature: Signature, taps: Taps) -> None:
        self.framework, self.model, self.taps = framework, model, taps
        self.signature = signature.without_data()
        self.enabled, self.freezes_ranges, self.freezes_statistics = True, False, False
        self._pass, self._is_agreed = _Pass(), False
        self.coverage = Coverage()
        self._following = Following(framework, model, self)

    def use(self, quantizers: Quantizers) -> None:
        """Attach the quantizers to the traced ops. The model must already hold their ranges."""
        taps, points = self.taps, dict[int, _Points]()
        # Output quantizers, which serve all consumers, run before per-consumer input quantizers.
        for at, each in sorted(enumerate(quantizers.activations), key=lambda x: bool(x[1].edges)):
            found = [*map(taps.edges.get, each.edges)] or [taps.outputs.get(each.tensor)]
            for tap in dict.fromkeys(filter(None, found)):
                points.setdefault(tap.step, _Points()).slots.setdefault(tap.slot, []).append(at)
            if "gain" in each.parts:
                for node, bits in each.logits:
                    points.setdefault(taps.edges[node, 0].step, _Points()).logit = Format(bits)
        for weights in quantizers.weights:
            points.setdefault(taps.weights[weights.node].step, _Points()).weights = weights.node
            if weights.normalization and "bias_shift" in weights.parts:
                step = taps.normalizations[weights.normalization].step
                points.setdefault(step, _Points()).shifted = weights.node
        for node, _ in integer_products(quantizers.rewrites):
            points.setdefault(taps.products[node], _Points())
        self.quantizers, self._points = quantizers, points
        self._formats = list(dict.fromkeys(each.format for each in quantizers.ranges))
        self._format_of = [self._formats.index(each.format) for each in quantizers.ranges]
        # One result of these quantizers can serve all their edges. Gradient checkpointing sees
        # nothing that they save, so it does not mind if a recomputed block rounds a tensor again.
        self._shared = {
            at
            for at, x in enumerate(quantizers.activations)
            if x.edges[1:] and "ceiling" not in x.parts and quantizers.ranges[x.range].step is None
        }
        self._move_constants_to_device()

    def load(self, state: Mapping[str, Any]) -> None:
        """Load the quantizers of a state dict, replacing those that the model was prepared with."""
        self._follow_modules()
        quantizers, self.as_bytes = load_state(self.framework, self.model, self.taps, state)
        self.use(quantizers)

    def forget_batches(self) -> None:
        """Reset the batch counts, so that the next batch replaces the tracked ranges."""
        state = to_numpy(self._stored(RANGES)) * np.array([[1], [1], [0]], np.float32)
        self.framework.keep(self.model, RANGES, state, trains=False)

    def _move_constants_to_device(self) -> None:
        """Rebuild the constant tensors on the model's current device."""
        framework, quantizers, ranges = self.framework, self.quantizers, self._tensor(RANGES)
        constant = partial(framework.tensor, beside=ranges)
        self._parts = [{k: constant(x) for k, x in q.parts.items()} for q in quantizers.activations]
        self._weights = {
            each.node: LayerWeights(each, self.taps, framework.xp, constant, self._unless_removed)
            for each in quantizers.weights
        }
        self._products: dict[int | None, dict[str, SimulatedProduct]] = {}
        for node, rewrite in integer_products(quantizers.rewrites):
            product = SimulatedProduct(rewrite, framework, constant)
            self._products.setdefault(self.taps.products[node], {})[product.role] = product
        kinds = [(x.tracking, x.moving_rate) for x in quantizers.ranges]
        self._trackings = [
            (*kind, constant(np.array([each == kind for each in kinds])))
            for kind in dict.fromkeys(kinds)
            if kind[0] not in _UNTRACKED
        ]
        tapped = {quantizers.activations[at].range for at in self._tapped_quantizers()}
        self._fed_by = {x.node: x.source for x in quantizers.weights if x.source in tapped}
        paths = {
            at: x.weights and self.taps.weights[x.weights].path for at, x in self._points.items()
        }
        weights = {at: partial(self._tensor, x) if x else None for at, x in paths.items()}
        self._router = Router(framework, self.taps, self._following, weights)
        self._rounds_input: dict[str, bool] = {}
        self._unseen = constant(np.array([math.inf, -math.inf], np.float32))
        self._signs = constant(np.array([[-1], [1], [1]], np.float32))
        self._place = framework.place_of(ranges)  # Set last: other threads take it as "ready".

    def _tapped_quantizers(self) -> Iterator[int]:
        for step, points in self._points.items():
            if step != MODEL:
                for quantizers in points.slots.values():
                    yield from quantizers

    def __getstate__(self) -> dict[str, Any]:
        """The state without device constants, which a copy rebuilds on its first pass."""
        dropped = ("_weights", "_products", "_qparams", "_place", "_router")
        return {name: x for name, x in vars(self).items() if name not in dropped} | {"_place": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore the state, dropping the real samples that release 0.1's pickles hold."""
        self.coverage = Coverage()  # Older releases kept none.
        vars(self).update(state, signature=state["signature"].without_data())

    def _tensor(self, path: str) -> Any:
        owner, _, name = path.rpartition(".")
        if owner and owner in self._following.modules:  # It may be inside a wrapper by now.
            return self.framework.member(self._following.modules[owner], name)
        return reduce(self.framework.member, path.split("."), self.model)

    def _stored(self, path: str) -> Any:
        xp = self.framework.xp
        return xp.as_float(self.framework.whole(xp.stop_gradient(self._tensor(path))))

    def _unless_removed(self, path: str) -> Any:
        return None if path.rpartition(".")[0] in self._following.removed else self._stored(path)

    def call(self, path: str, module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        if not self.enabled:
            return forward(*args, **kwargs)
        if not self._pass.frames:
            return self._run_pass(
                path, module, partial(self._call, path, module, forward, args, kwargs)
            )
        return self._call(path, module, forward, args, kwargs)

    def method(self, path: str, module: Any, name: str, method: Callable[[], Any]) -> Any:
        """Run another method than `forward`, whose ops then count even on a call from outside."""
        if not self.enabled:
            return method()
        if not self._pass.frames:
            return self._run_pass(path, module, partial(self._method, path, module, name, method))
        return self._method(path, module, name, method)

    def _run_pass(self, path: str, module: Any, run: Callable[[], Any]) -> Any:
        is_new = not self.framework.is_recomputing()
        if is_new:
            self._begin_forward_pass(module.training)
        try:
            with self.framework.intercepting(self):
                result = run()
        finally:
            self._pass.last = None
        if is_new and module.training and not self.freezes_ranges:
            self._update_tracked_ranges(is_whole=not path)
        return result

    def _call(self, path: str, module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        frames, router = self._pass.frames, self._router
        record = router.call(frames[-1], path) if frames else router.entrance(path)
        frames.append(frame := Frame(path, record, module.training))
        try:
            if not path:
                args, kwargs = self._fake_quantize_inputs(args, kwargs)
            if (normalization := router.replaced_normalization(frame)) is not None:
                return self._as_normalization(normalization, forward, args, kwargs)
            result = forward(*args, **kwargs)
        finally:
            frames.pop()
        router.leave(frame)
        return result

    def _method(self, path: str, module: Any, name: str, method: Callable[[], Any]) -> Any:
        frames = self._pass.frames
        frames.append(
            self._router.method(frames[-1] if frames else None, path, name, module.training)
        )
        try:
            return method()
        finally:
            frames.pop()

    def _as_normalization(self, record: int, forward: Any, args: Any, kwargs: Any) -> Any:
        """Quantize around a module such as SyncBatchNorm, whose own op may not be intercepted."""
        points, frame = self._points.get(record, _Points()), self._pass.frames[-1]
        frame.record, x = None, self._rounded(args[0], points.slots.get(0, ()))
        if points.shifted is None or not self._pass.frames[0].training:
            return self._rounded(forward(x, *args[1:], **kwargs), points.slots.get(RESULT, ()))
        shift = self.framework.xp.cast_like(self._weights[points.shifted].shift, x)
        result = forward(
            x + self.framework.xp.reshape(shift, [-1, *[1] * (x.ndim - 2)]), *args[1:], **kwargs
        )
        return self._rounded(result, points.slots.get(RESULT, ()))

    def catch_up(self, is_compiling: bool = False) -> None:
        """Adapt to what has happened to the model: swapped modules, another device, or a copy."""
        self._follow_modules()
        if self._place != self.framework.place_of(self._tensor(RANGES)):
            self._move_constants_to_device()
        paths = (self.taps.weights[each.node].path for each in self.quantizers.weights)
        self.coverage.watch(self.framework, filter(None, paths), self._tensor)
        self.coverage.is_known &= not is_compiling

    def _follow_modules(self) -> None:
        if "_following" not in vars(self):  # An older release has pickled the model.
            self._following = Following(self.framework, self.model, self)
        self._following.refresh()

    def _begin_forward_pass(self, training: bool) -> None:
        self.framework.refuse_export()
        self.framework.while_compiling(self, "catch_up", self.framework.is_compiling())
        if training and not self._is_agreed and self.framework.has_replicas(self.model):
            self.load(first_replicas_state(self.framework, self.model))
            self._is_agreed = True
        xp, ranges = self.framework.xp, self._stored(RANGES)
        qparams, self._pass.seen, self._pass.rounded, self._pass.samples = [], {}, {}, 0
        for format in self._formats:
            scale, zero = arithmetic.qparams(ranges[0], ranges[1], format, xp)
            vectors = scale, format.lowest - zero, format.highest - zero
            qparams.append([xp.unstack(vector) for vector in vectors])
        self._qparams = qparams  # Assign in one go, since another thread may be reading the list.
        # An adapter's checkpoint holds no ranges, so they stay where `prepare_qat` puts them.
        moves = training and not self.freezes_ranges and not self._following.has_adapters
        self._moves = [
            moves and all(self._trains(x) for x in each.serves) for each in self.quantizers.ranges
        ]

    def _trains(self, node: str) -> bool:
        path = self.taps.weights[node].path
        return path is None or self.framework.is_trained(self._tensor(path))

    def _update_tracked_ranges(self, is_whole: bool) -> None:
        if not self._trackings:
            return
        xp, count, own = self.framework.xp, len(self.quantizers.ranges), self._pass
        extremes = xp.stack([own.seen.get(at, self._unseen) for at in range(count)], 1)
        state = self._stored(RANGES)
        for tracking, rate, selected in self._trackings:
            moved = tracked(state, extremes, own.samples, tracking, rate, True, xp)
            state = xp.where(selected, moved, state)
        # Replicas need not call the same parts, so they meet only after a pass of the whole model.
        if is_whole and self.framework.has_replicas(self.model):
            state = self.framework.largest_of_replicas(state * self._signs) * self._signs
        self.framework.assign(self._tensor(RANGES), state)

    def _fake_quantize_inputs(self, args: Any, kwargs: Any) -> tuple[Any, Any]:
        """Fake-quantize the model's inputs, which have quantizers only with integer I/O."""
        if MODEL not in self._points or not self.signature.is_plain:
            return args, kwargs
        args, kwargs = list(args), dict(kwargs)
        for slot, quantizers in self._points[MODEL].slots.items():
            name = self.signature.inputs[slot].name
            holder, key = (kwargs, name) if name in kwargs else (args, slot)
            if (key in kwargs or slot < len(args)) and self.framework.is_tensor(holder[key]):
                holder[key] = self._rounded(holder[key], quantizers)
        return args, kwargs

    def step(
        self, operation: Operation, args: list[Any], function: Any, out_of_place: Any = None
    ) -> Any:
        record = self._router.op(self._pass.frames[-1], operation, args)
        points = None if record is None else self._points.get(record)
        if points is None:
            return function(*args)
        operands, given = operation.operands(args), args[0]
        operands = [self._rounded(x, points.slots.get(at, ())) for at, x in enumerate(operands)]
        if points.weights is not None and operands:
            operands[0] = self._with_rounded_input(points.weights, operation, operands[0])
        if points.logit is not None:
            operands = [self._fake_quantize_logit(operands[0], points.logit)]
        args = operation.with_operands(args, operands)
        function, of_result = out_of_place or function, points.slots.get(RESULT, ())
        if points.weights is not None:
            result = self._layer(self._weights[points.weights], operation, args, function)
        elif points.shifted is not None and self._pass.frames[0].training:
            result = self._normalized(self._weights[points.shifted].shift, args, function)
        elif (products := self._products.get(record)) and operation.kind == ATTENTION:
            result = function(*args, products=products)
        elif products:
            result = next(iter(products.values()))(function, *args[:2])
        elif operation.kind == "relu" and of_result and self._fuses_relu(args[0], of_result[0]):
            result = self._fake_quantized(args[0], of_result[0], with_relu=True)
            of_result = of_result[1:]
        else:
            result = function(*args)
        result = self._rounded(result, of_result)
        return result if out_of_place is None else self.framework.overwrite(given, result)

    def _fuses_relu(self, x: Any, at: int) -> bool:
        is_learned = self.quantizers.ranges[self.quantizers.activations[at].range].step is not None
        return not is_learned and self.framework.fuses_relu(x)

    def _with_rounded_input(self, node: str, operation: Operation, x: Any) -> Any:
        """Round a layer's input here if the route has skipped the op whose output it is."""
        if (at := self._fed_by.get(node)) is None:
            return x
        # A recomputed block must do as it did in its first pass.
        if not self.framework.is_recomputing():
            is_missing = at not in self._pass.rounded
            if is_missing != self._rounds_input.get(node, False):
                self._rounds_input[node] = is_missing
        if not self._rounds_input.get(node, False):
            return x
        scale, lowest, highest = self._scale_and_clip_limits(at)
        if (gain := self._weights[node].input_gain) is not None:
            trailing = x.ndim - 2 if operation.kind == "conv" else 0
            scale = scale / self.framework.xp.reshape(gain, [-1, *[1] * trailing])
        return self.framework.fake_quantize(
            x, self.framework.xp.stop_gradient(scale), lowest, highest
        )

    def _rounded(self, x: Any, quantizers: Any) -> Any:
        for at in quantizers:
            last, is_plain = self._pass.last, at in self._shared
            if is_plain and last is not None and last[0] == at and last[1] is x:
                x = last[2]  # Reuse the last result, as for attention's Q, K and V projections.
                continue
            given, x = x, self._fake_quantized(x, at)
            self._pass.last = (at, given, x) if is_plain else None
        return x

    def _fake_quantized(self, x: Any, at: int, with_relu: bool = False) -> Any:
        quantizer, parts = self.quantizers.activations[at], self._parts[at]
        xp, own = self.framework.xp, self.quantizers.ranges[quantizer.range]
        self._pass.rounded[quantizer.range] = True
        scale, lowest, highest = self._scale_and_clip_limits(quantizer.range)
        if (gain := parts.get("gain")) is not None:
            shaped = xp.reshape(gain, [-1, *[1] * (x.ndim - 2 if quantizer.axis == 1 else 0)])
            scale = scale / shaped
            if "ceiling" in parts:
                x = xp.minimum(x, xp.cast_like(parts["ceiling"] / shaped, x))
        if self._moves[quantizer.range] and own.tracking not in _UNTRACKED and 0 not in x.shape:
            self._observe_min_max(xp.stop_gradient(x), gain, quantizer, with_relu)
        if with_relu:
            return self.framework.fake_quantize_relu(x, scale, highest)
        if own.step is None:
            return self.framework.fake_quantize(x, scale, lowest, highest)
        scale = scale if self._moves[quantizer.range] else xp.stop_gradient(scale)
        return _fake_quant_learned_scale(x, scale, lowest, highest, math.prod(x.shape[1:]), xp)

    def _scale_and_clip_limits(self, at: int) -> tuple[Any, Any, Any]:
        """A range's scale and clip limits. A learned scale is rebuilt, for checkpointing."""
        scale, lowest, highest = (x[at] for x in self._qparams[self._format_of[at]])
        if (step := self.quantizers.ranges[at].step) is not None:
            xp = self.framework.xp
            scale = scale * xp.exp(xp.as_float(self._tensor(STEPS)[step]))
        return scale, lowest, highest

    def _observe_min_max(
        self, x: Any, gain: Any, quantizer: ActivationQuantizer, with_relu: bool
    ) -> None:
        xp, seen = self.framework.xp, self._pass.seen
        if not seen:  # Later tensors may have merged the batch with other axes.
            self._pass.samples = x.shape[0] if x.ndim > 1 else 1
        if gain is None:
            span = xp.as_float(xp.extremes(x))
        else:  # Find the extremes of `x` times its smoothing scales, without forming the product.
            others = [axis for axis in range(x.ndim) if axis != quantizer.axis % x.ndim]
            span = xp.stack([end(end(x, others) * gain) for end in (xp.min, xp.max)])
        if with_relu:
            span = xp.maximum(span, 0)
        if (earlier := seen.get(quantizer.range)) is not None:
            span = xp.stack([xp.minimum(span[0], earlier[0]), xp.maximum(span[1], earlier[1])])
        seen[quantizer.range] = span

    def _normalized(self, shift: Any, args: list[Any], function: Any) -> Any:
        """Run batch norm as if `shift` were added to its input, by shifting the mean instead."""
        shift = self.framework.xp.cast_like(shift, args[1])
        mean = args[1] - shift
        result = function(args[0], mean, *args[2:])
        if args[5]:
            self.framework.assign(args[1], mean + shift)
        return result

    def _fake_quantize_logit(self, x: Any, format: Format) -> Any:
        scale, zero = logit_qparams(format)
        return self.framework.fake_quantize(x, scale, format.lowest - zero, format.highest - zero)

    def _layer(
        self, own: LayerWeights, operation: Operation, args: list[Any], function: Any
    ) -> Any:
        xp, rounding = self.framework.xp, self._weights.get(own.quantizer.head or "", own)
        assert operation.weight is not None
        weights, quantizer = args[operation.weight], rounding.quantizer
        bias = None if operation.bias is None else args[operation.bias]
        plain = xp.as_float(xp.stop_gradient(weights))
        if not self.framework.is_compiling() and self.framework.records_gradients():
            self.coverage.simulated.add(self.taps.weights[own.quantizer.node].path)
        input_scale, steps = None, None
        if quantizer.source is not None and rounding is own:
            input_scale = xp.stop_gradient(self._scale_and_clip_limits(quantizer.source)[0])
        if quantizer.steps is not None:
            steps = xp.as_float(self._tensor(STEPS))
            is_frozen = self.freezes_ranges or not self._trains(quantizer.node)
            steps = xp.stop_gradient(steps) if is_frozen else steps
        plain_bias = None if bias is None else xp.as_float(xp.stop_gradient(bias))
        scale, zero, folded = rounding.qparams(plain, plain_bias, input_scale, steps)
        format, unfolded = quantizer.format, scale / folded.factor
        zero = 0.0 if format.symmetric and format.signed else zero[0]
        limits = format.lowest - zero, format.highest - zero
        served = math.prod(weights.shape) // math.prod(scale.shape)
        learned = partial(_fake_quant_learned_scale, served=served, xp=xp)
        rounded = self.framework.fake_quantize if steps is None else learned
        if operation.kind == "embedding":  # Quantize only the rows that are looked up.
            return rounded(function(*args), rounding.step_of(plain, unfolded, args[0]), *limits)
        args[operation.weight] = rounded(weights, rounding.step_of(plain, unfolded), *limits)
        training = self._pass.frames[0].training
        change = None if training and own.quantizer.normalization else own.shift
        if input_scale is not None and not training:
            error = own.rounding.bias_error(folded, xp.stop_gradient(scale), input_scale)
            change = error if change is None else error + change
        if change is not None and operation.bias is not None:
            change = xp.cast_like(change, weights)
            args[operation.bias] = change if bias is None else bias + change
        return function(*args)


def _fake_quant_learned_scale(
    x: Any, scale: Any, lowest: Any, highest: Any, served: int, xp: Any
) -> Any:
    rounded = round_with_learned_step(xp.as_float(x), scale, lowest, highest, served, xp)
    return xp.cast_like(rounded, x)
