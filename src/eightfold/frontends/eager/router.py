"""Decides which traced call or op each one of a running forward pass is."""

from __future__ import annotations

import sys
from collections.abc import Callable, Mapping
from typing import Any

from eightfold.frontends.eager.following import Following
from eightfold.frontends.eager.framework import NORMALIZATION, Framework, KnownById, Operation
from eightfold.frontends.eager.routes import Frame, Place, place_in, running_stack
from eightfold.frontends.eager.taps import Taps


class Router(KnownById):
    """Each method gives a record's number, or `None` for code that the file does not hold.

    A layer with weights is itself wherever it is called. Anything else is known by its place.

    Args:
        weights: For each op with quantizers, a function that gives its stored weights, if any.
    """

    def __init__(
        self,
        framework: Framework,
        taps: Taps,
        following: Following,
        weights: Mapping[int, Callable[[], Any] | None],
    ) -> None:
        self._framework, self._taps, self._following = framework, taps, following
        self._weights = weights
        self._quantized = taps.places.with_ancestors(weights) if taps.places else set()

    def entrance(self, path: str) -> int | None:
        """The record for a call of a module that the trace does not have at this place."""
        # A shared activation or pool serves unlike tensors, and nothing tells which one this is.
        calls = self._taps.places.calls.get(path, ()) if self._taps.places else ()
        is_ambiguous = len(calls) > 1 and path not in self._following.weighted
        return None if is_ambiguous else self._taps.entrances.get(path)

    def call(self, frame: Frame, path: str) -> int | None:
        places, has_weights = self._taps.places, path in self._following.weighted
        if places is None or (place := self._place(is_call=True)) is None:
            record = self._counted(frame, path)
        else:
            record, known = places.at_place(frame, path, place), places.named(frame, path)
            if record is None:
                # An activation that is called on another line counts if its turn has come.
                due = [x for x in known if has_weights or places.comes_next(frame, x)]
                record = places.in_turn(frame, due)
            places.passed(frame, path, record, self._quantized)
            if not known:  # The call passes its container by, as `checkpoint_sequential` does.
                return self.entrance(path)
        return self.entrance(path) if record is None and has_weights else record

    def method(self, frame: Frame | None, path: str, name: str, training: bool) -> Frame:
        """The frame for a method's ops: the caller's, if the trace has them there."""
        callers = self._taps.places.methods.get((path, name), []) if self._taps.places else []
        if frame is not None and (frame.record in callers or not callers):
            return frame
        return Frame(path, callers[0] if callers else None, training, is_partial=True)

    def leave(self, frame: Frame) -> None:
        """Raise if the call ended with an unknown op in place of a quantized one."""
        if frame.strays and self._taps.places and not frame.is_partial:
            self._taps.places.passed(frame, "", sys.maxsize, self._quantized)

    def op(self, frame: Frame, operation: Operation, args: list[Any]) -> int | None:
        name, places = f"/{operation.kind}", self._taps.places
        if places is None or (place := self._place(is_call=False)) is None:
            return self._counted(frame, name)
        record = places.at_place(frame, name, place)
        if record is None and frame.path in self._following.replaced:
            record = places.in_turn(frame, places.named(frame, name))
        elif record is None and operation.weight is not None:
            own = [x for x in places.named(frame, name) if self._reads(x, args[operation.weight])]
            record = places.in_turn(frame, own)
        places.passed(frame, name, record, self._quantized)
        return record

    def replaced_normalization(self, frame: Frame) -> int | None:
        """The batch normalization that this module has been swapped in for, if any."""
        if frame.path not in self._following.replaced or self._taps.places is None:
            return None
        records = self._taps.places.named(frame, f"/{NORMALIZATION}")
        return records[0] if records else None

    def _reads(self, record: int, weights: Any) -> bool:
        stored = self._weights.get(record)
        return stored is not None and stored() is weights

    def _place(self, is_call: bool) -> Place | None:
        if not self._framework.is_compiling():
            return place_in(running_stack(), is_call)
        place: Place | None = self._framework.while_compiling(self, "compiled_place", is_call)
        return place

    def compiled_place(self, is_call: bool) -> Place | None:
        return place_in(self._framework.compiled_stack(), is_call)

    def _counted(self, frame: Frame, name: str) -> int | None:
        frame.counts[name] = (ordinal := frame.counts.get(name, 0)) + 1
        route = frame.record, frame.training, name, ordinal
        return self._taps.routes.get(route)  # type: ignore[arg-type]
