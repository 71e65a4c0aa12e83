"""Finds the traced call or op that a running one is, by whatever route the code has reached it.

A call or an op is known by its parent's call, by its name, and by its *place* in the user's code.
Counting alone would give an optional addition the quantizers of the next one.
"""

from __future__ import annotations

import functools
import itertools
import sys
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from eightfold.errors import ModelError
from eightfold.frontends.eager import calls
from eightfold.frontends.eager.calls import Call, Record, Recorder, Step

Spot = tuple[str, int | None, int | None, int | None]
"""An expression in the user's code: its file's name, its line, and its first and last column."""
Place = tuple[Spot, ...]
"""The user's stack frames inside the enclosing module's `forward`, innermost first."""
StackEntry = tuple[CodeType, str, Any]
"""A stack frame's code, the name of its Python module, and the `Positions` of its instruction."""

_DEPTH = 4  # Enough to tell apart the callers of a helper function.


def place_in(stack: Iterable[StackEntry], is_call: bool) -> Place | None:
    """The place of the op or module call at the top of a stack; `None` if the stack ends early."""
    spots, own_wrappers = list[Spot](), int(is_call)
    for code, module, (line, _, first, last) in stack:
        if code is calls.WRAPPER_CODE and not own_wrappers:
            return tuple(spots)
        own_wrappers -= code is calls.WRAPPER_CODE
        if calls.is_users_module(module):
            spots.append((_name_of_file(code.co_filename), line, first, last))
        if len(spots) == _DEPTH:
            break
    return tuple(spots) or None


def running_stack() -> Iterator[StackEntry]:
    """The frames that a place depends on. Looking up the others' positions would only be slow."""
    for frame in _frames():
        code, module = frame.f_code, frame.f_globals.get("__name__", "")
        if calls.is_users_module(module):
            yield code, module, _positions(code, frame.f_lasti)
        elif code is calls.WRAPPER_CODE:
            yield code, module, (None,) * 4


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    while frame:
        yield frame
        frame = frame.f_back


@functools.lru_cache(maxsize=2**14)
def _positions(code: CodeType, offset: int) -> Any:
    return next(itertools.islice(code.co_positions(), offset // 2, None))


@functools.cache
def _name_of_file(path: str) -> str:
    return Path(path).name


class Rehearsal(Recorder):
    """Also records where in the user's code each call and op is.

    Attributes:
        functions: For each record, the code of each function in its place.
        methods: For each record, the path and name of each module's method among those.
        weighted: The paths of the modules that hold any parameter or buffer.
    """

    def __init__(self, framework: Any, model: Any) -> None:
        super().__init__(framework, model, opens_gates=True)
        self.places: dict[int, Place] = {}
        self.functions: dict[int, list[CodeType]] = {}
        self.methods: dict[int, list[tuple[str, str]]] = {}
        modules = calls.first_paths(framework, model)
        self.weighted = {path for path, module in modules.items() if framework.tensors(module)}
        self._paths_by_id = {id(module): path for path, module in modules.items()}

    def _next(self, name: str) -> Any:
        found = super()._next(name)
        self.places[found[0]] = place = place_in(running_stack(), not name.startswith("/")) or ()
        users = (x for x in _frames() if calls.is_users_module(x.f_globals.get("__name__", "")))
        frames = list(itertools.islice(users, len(place)))
        self.functions[found[0]] = [frame.f_code for frame in frames]
        self.methods[found[0]] = list(filter(None, map(self._method_of, frames)))
        return found

    def _method_of(self, frame: FrameType) -> tuple[str, str] | None:
        code = frame.f_code
        owner = frame.f_locals.get(code.co_varnames[0]) if code.co_argcount else None
        is_own = getattr(getattr(type(owner), code.co_name, None), "__code__", None) is code
        if (
            is_own
            and id(owner) in self._paths_by_id
            and code.co_name not in ("forward", "__call__")
        ):
            return self._paths_by_id[id(owner)], code.co_name
        return None

    def has_weights(self, record: Record) -> bool:
        return bool(record.stored) if isinstance(record, Step) else record.name in self.weighted


@dataclass
class Frame:
    """A module call in progress.

    Attributes:
        record: Its number in the trace, or `None` if it was not traced.
        is_partial: Whether it began at another method, so that places lack their outer spots.
        last: The record of the last call or op in it that was found in the trace.
        strays: The names of those since then that were not found.
    """

    path: str
    record: int | None
    training: bool
    is_partial: bool = False
    counts: dict[str, int] = field(default_factory=dict)
    last: int = -1
    strays: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Child:
    """A traced call or op inside a module's call.

    Attributes:
        needed: How many spots of its place must match. A function that calls layers is a part of
            the network, whoever calls it. A helper such as `add(x, y)` is known by its caller.
    """

    record: int
    place: Place
    needed: int


@dataclass
class Routes:
    """The traced calls and ops.

    Attributes:
        children: By parent and name, in the order of the trace.
        layers: By parent, the records of the calls and ops in it that have weights.
        calls: The records of each module's calls, by path.
        methods: By a module's path and a method's name, the calls in which that method ran.
        checksums: Of the files that the places are in. A pickled model may outlive an edit.
    """

    children: dict[tuple[int | None, str], list[Child]] = field(default_factory=dict)
    layers: dict[int | None, list[int]] = field(default_factory=dict)
    parents: dict[int, int] = field(default_factory=dict)
    calls: dict[str, list[int]] = field(default_factory=dict)
    methods: dict[tuple[str, str], list[int]] = field(default_factory=dict)
    checksums: dict[str, int | None] = field(default_factory=dict)

    @classmethod
    def of(cls, traced: list[Record], rehearsal: Rehearsal) -> Routes:
        known, routes = {record.key: record.number for record in traced}, cls()
        records, functions = [x for x in rehearsal.records if x.key in known], rehearsal.functions
        network = {f for x in records if rehearsal.has_weights(x) for f in functions[x.number]}
        for x in records:
            record, place = known[x.key], rehearsal.places[x.number]
            if isinstance(x, Call):
                routes.calls.setdefault(x.name, []).append(record)
            if x.parent is None:
                continue
            routes.parents[record] = parent = known[x.parent.key]
            depths = (at + 1 for at, code in enumerate(functions[x.number]) if code in network)
            child = Child(record, place, next(depths, len(place)))
            routes.children.setdefault((parent, x.name), []).append(child)
            if rehearsal.has_weights(x):
                routes.layers.setdefault(parent, []).append(record)
            for method in rehearsal.methods[x.number]:
                if parent not in (callers := routes.methods.setdefault(method, [])):
                    callers.append(parent)
        files = {code.co_filename for codes in functions.values() for code in codes}
        routes.checksums = {path: _checksum_of(path) for path in files}
        return routes

    def is_current(self) -> bool:
        return all(_checksum_of(path) == was for path, was in self.checksums.items())

    def with_ancestors(self, records: Iterable[int]) -> set[int]:
        found = set(records)
        while new := {self.parents[x] for x in found if x in self.parents} - found:
            found |= new
        return found

    def named(self, frame: Frame, name: str) -> list[int]:
        return [child.record for child in self.children.get((frame.record, name), ())]

    def at_place(self, frame: Frame, name: str, place: Place) -> int | None:
        """The record with this name at this place in the frame's call, if the trace has one."""
        records: list[int] = []
        best = 0
        for child in self.children.get((frame.record, name), ()):
            shared = _shared_length(child.place, place) if child.place or place else 1
            if shared >= max(best, 1 if frame.is_partial else child.needed, 1):
                records = [*records, child.record] if shared == best else [child.record]
                best = shared
        return self.in_turn(frame, records)

    def in_turn(self, frame: Frame, records: list[int]) -> int | None:
        """The next of these records. They start over, as for a second view of the same batch."""
        for record in records:
            if record > frame.last:
                return record
        return records[0] if records else None

    def comes_next(self, frame: Frame, record: int) -> bool:
        """Whether the frame can get to this record without passing a layer by."""
        for layer in self.layers.get(frame.record, ()):
            if frame.last < layer < record:
                return False
        return record > frame.last

    def passed(
        self, frame: Frame, name: str, record: int | None, quantized: Collection[int]
    ) -> None:
        """Note a call or op. Raise if an unknown one has run in place of a quantized one."""
        if record is None:
            frame.strays.append(name)
            return
        # Where a layer was skipped too, a whole branch was dropped, and nothing took its place.
        if frame.strays and self.comes_next(frame, record):
            for stray in frame.strays:
                for skipped in self.children.get((frame.record, stray), ()):
                    if frame.last < skipped.record < record and skipped.record in quantized:
                        raise ModelError(_cannot_match(frame.path, stray, skipped.place))
        frame.last, frame.strays = record, []


def _shared_length(first: Place, second: Place) -> int:
    length = 0
    while length < min(len(first), len(second)) and first[length] == second[length]:
        length += 1
    return length


def _checksum_of(path: str) -> int | None:
    with suppress(OSError):
        return zlib.crc32(Path(path).read_bytes())
    return None


def _cannot_match(path: str, name: str, place: Place) -> str:
    where = "".join(f" at {file}, line {line}" for file, line, *_ in place[:1])
    what = name[1:] if name.startswith("/") else f"call of {name!r}"
    return (
        f"The file quantizes the {what}{where}, in {path or 'the model'!r}. This step has skipped "
        f"it, and run another {what} in its place, so it would not train what ships. Write that "
        "operation once, for both routes, or keep it in float with a rule."
    )
