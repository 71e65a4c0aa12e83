"""Compares an export or a copy with the user's own module, and names the layer that differs."""

from __future__ import annotations

import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.data import to_numpy
from eightfold.errors import ModelError, listing
from eightfold.frontends.eager.borrowing import Loan
from eightfold.frontends.eager.calls import Call, Record, follow, run, unfollow
from eightfold.frontends.eager.conditions import Condition
from eightfold.frontends.eager.copying import REACH_THROUGH_SELF
from eightfold.frontends.eager.framework import Framework
from eightfold.frontends.eager.samples import Feeds
from eightfold.frontends.eager.signature import Signature
from eightfold.frontends.eager.sizes import limits_of
from eightfold.graph.agreement import Comparison, agree
from eightfold.graph.editing import is_float, name_of
from eightfold.graph.randomness import repeatable
from eightfold.graph.session import Run, Session

_OWN_FORWARD = "the model's own `forward`"
_FIXED_SIZE = (
    "It is right at the traced shape, {}, so a size has become a constant there. Keep sizes out of "
    "int() and `if`."
)
_MISTRANSLATED = (
    "That is the very input that was traced, so the export misses or mistranslates a step there. "
    "Write it with other operations."
)


def arrays_of(framework: Framework, model: Any, signature: Signature, feeds: Any) -> Feeds:
    """Run the module and copy its outputs to NumPy, since they may alias restored buffers."""
    return {k: np.array(to_numpy(x)) for k, x in run(framework, model, signature, feeds).items()}


def in_float(framework: Framework, model: Any, signature: Signature) -> Run:
    """A function that runs the module without quantizers, and restores it after each call."""
    loan = Loan(framework, model)

    def outputs(feeds: Mapping[str, Array]) -> list[Array]:
        with loan.evaluating():
            unfollow(framework, model)
            return list(arrays_of(framework, model, signature, feeds).values())

    return outputs


def outputs_of_samples(framework: Framework, module: Any, signature: Signature) -> list[Feeds]:
    """Run the samples back to back, to expose any state that the module carries between calls."""
    outputs = []
    try:
        with Loan(framework, module).evaluating():
            unfollow(framework, module)
            for feeds in signature.samples:
                outputs.append(arrays_of(framework, module, signature, feeds))
    except ModelError as cause:
        if not outputs:
            raise
        in_float(framework, module, signature)(feeds)  # This raises unless a state is to blame.
        raise ModelError(_carried_state(framework, module, signature)) from cause
    return outputs


def _carried_state(framework: Framework, module: Any, signature: Signature) -> str:
    """Explain a failure that only a second call shows, naming the attributes that a call sets."""

    def digest(item: Any) -> Any:
        if framework.is_tensor(item) or isinstance(item, np.ndarray):
            return zlib.crc32(to_numpy(item).tobytes())
        if isinstance(item, dict | list | tuple | deque):
            return [*map(digest, item.values() if isinstance(item, dict) else item)]
        return item if isinstance(item, int | float | str) else id(item)

    def digests() -> dict[str, Any]:
        attributes = {
            f"{path}.{name}".lstrip("."): item
            for path, each in framework.modules(module)
            for name, item in vars(each).items()
            if name not in ("_buffers", "_parameters")
        }
        return {k: digest(x) for k, x in (attributes | framework.tensors(module)).items()}

    with Loan(framework, module).evaluating():
        unfollow(framework, module)
        before = digests()
        run(framework, module, signature, signature.samples[0])
        names = listing(path for path, x in digests().items() if before.get(path) != x)
    return (
        f"The model carries a state from call to call, in {names or 'a variable outside it'}. Keep "
        "it in a buffer that starts as a tensor, or pass it in and out of `forward`."
    )


class _Outputs:
    """The output of each layer's first call in one forward pass, in order of completion."""

    def __init__(
        self, framework: Framework, model: Any, signature: Signature, feeds: Feeds
    ) -> None:
        self._framework, self.by_path = framework, dict[str, Array]()
        with Loan(framework, model).evaluating():
            if feeds is signature.samples[1]:  # Carried state shows only on a second run.
                unfollow(framework, model)
                run(framework, model, signature, signature.samples[0])
            follow(framework, model, self)
            run(framework, model, signature, feeds)

    def call(self, path: str, module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        first = result[0] if isinstance(result, tuple | list) and result else result
        if path and path not in self.by_path and self._framework.is_tensor(first):
            self.by_path[path] = np.array(to_numpy(first))
        return result


def refuse_unless_alike(framework: Framework, model: Any, copy: Any, signature: Signature) -> None:
    """Raise unless the copy gives the model's outputs, starting from the same RNG state."""
    feeds = signature.samples[0]
    expected = in_float(framework, model, signature)(feeds)
    with Loan(framework, model).unchanged():
        try:
            actual = in_float(framework, copy, signature)(feeds)
        except ModelError as cause:
            said = f"The model runs, but a copy of it does not. {REACH_THROUGH_SELF} ({cause})"
            raise ModelError(said) from cause
        if len(actual) == len(expected) and all(map(agree, actual, expected)):
            return
        ours = _Outputs(framework, copy, signature, feeds).by_path
    theirs = _Outputs(framework, model, signature, feeds).by_path
    differing = (x for x in theirs if x in ours and not agree(ours[x], theirs[x]))
    where = next((f"the layer {path!r}" for path in differing), _OWN_FORWARD)
    raise ModelError(
        f"Training needs a copy of the model, but a copy differs from it, first in {where}. "
        f"{REACH_THROUGH_SELF}"
    )


class ExportCheck:
    """Checks an exported graph against its module. `makers` maps nodes to their calls or ops."""

    def __init__(
        self,
        framework: Framework,
        module: Any,
        signature: Signature,
        graph: ir.Model,
        makers: Mapping[ir.Node, Record],
    ) -> None:
        self._framework, self._module, self._signature = framework, module, signature
        self._graph, self._makers = graph, makers
        self._own = in_float(framework, module, signature)

    @cached_property
    def _comparison(self) -> Comparison:
        return Comparison(self._graph)

    def limits(self, expected: Sequence[Feeds], found: list[Condition]) -> tuple[Condition, ...]:
        """Check the export against `expected`, and return the size conditions to enforce."""
        limits = self._signature.limits
        is_random = repeatable(self._graph) is not self._graph  # Random outputs cannot be compared.
        if not is_random:
            self._require_same_outputs(self._signature.samples[0], expected[0])
        if limits is None and is_random:
            branches = [each for each in found if each.is_branch]
            limits = limits_of(branches, self._signature, lambda _: False, tries_one=False)
        elif limits is None:
            limits = limits_of(found, self._signature, self._matches_module)
        if not is_random:
            self._require_same_outputs(self._signature.samples[1], expected[1])
        return limits

    def _matches_module(self, feeds: Feeds) -> bool | None:
        try:
            actual, expected = self._comparison.session(feeds), self._own(feeds)
        except ModelError:
            return None
        if len(actual) != len(expected):
            return False
        for at, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
            # A module's `squeeze()` drops a batch axis of size 1, while the export keeps it.
            if ours.squeeze().shape != theirs.squeeze().shape:
                return False
            if not self._comparison.agrees(feeds, at, ours, theirs.reshape(ours.shape)):
                return False
        return True

    def _require_same_outputs(self, feeds: Feeds, expected: Feeds) -> None:
        where = f"On data of shape { {name: x.shape for name, x in feeds.items()} }"
        session = self._comparison.session
        try:
            actual = session(feeds)
        except ModelError as cause:
            raise ModelError(
                f"{where}, the exported model fails ({cause}). {self._cause(feeds)}"
            ) from cause
        for at, (name, theirs) in enumerate(expected.items()):
            if at >= len(actual) or not self._comparison.agrees(feeds, at, actual[at], theirs):
                raise ModelError(
                    f"{where}, the exported model differs from {self._framework.name} in the "
                    f"output {name!r}, first in {self._first_differing_layer(feeds)}. "
                    f"{self._cause(feeds)}"
                )

    def _cause(self, feeds: Feeds) -> str:
        """Why the export is wrong on one of the signature's samples, and what to do about it."""
        traced = self._signature.samples[0]
        if feeds is traced:
            return _MISTRANSLATED
        if self._matches_module(feeds):  # The export is right for a module that has not yet run.
            return _carried_state(self._framework, self._module, self._signature)
        if any(x.shape != traced[name].shape for name, x in feeds.items()):
            return _FIXED_SIZE.format({name: x.shape for name, x in traced.items()})
        return "It is right on the traced input, so a tensor's values have become constants there."

    def _first_differing_layer(self, feeds: Feeds) -> str:
        """Name the first layer whose output matches none of its exported nodes' outputs."""
        made: dict[str, list[str]] = {}
        for node in self._graph.graph:
            if (record := self._makers.get(node)) and is_float(node.outputs[0]):
                for call in [*record.calls(), record]:
                    if isinstance(call, Call):
                        made.setdefault(call.name, []).append(name_of(node.outputs[0]))
        names = list(dict.fromkeys(name for each in made.values() for name in each))
        if not names:
            return _OWN_FORWARD
        values = dict(zip(names, Session(self._graph, names)(feeds), strict=True))
        results = _Outputs(self._framework, self._module, self._signature, feeds)
        for path, theirs in results.by_path.items():
            if path in made and not any(agree(values[name], theirs) for name in made[path]):
                return f"the layer {path!r}"
        return _OWN_FORWARD
