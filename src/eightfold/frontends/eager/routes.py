"""Finds the traced call or op that a running one is, by whatever route the code has reached it.

A call or an op is known by its parent's call, by its name, and by its *place* in the user's code.
Counting alone would give an optional addition the quantizers of the next one.
"""

from __future__ import annotations

import functools
import itertools
import sys
import zlib
from collections import defaultdict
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
    for frame in _frames():
        code = frame.f_code
        yield code, frame.f_globals.get("__name__", ""), _positions(code, frame.f_lasti)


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
    """Also records the place of each call and op, and the methods and files that those are in."""

    def __init__(self, framework: Any, model: Any) -> None:
        super().__init__(framework, model, opens_gates=True)
        self.places: dict[int, Place] = {}
        self.methods: set[tuple[str, str]] = set()
        self.files: set[str] = set()
        self._paths_by_id = {id(x): path for path, x in calls.first_paths(framework, model).items()}

    def _next(self, name: str) -> Any:
        found = super()._next(name)
        self.places[found[0]] = place_in(running_stack(), not name.startswith("/")) or ()
        for frame in itertools.takewhile(lambda x: x.f_code is not calls.run.__code__, _frames()):
            if calls.is_users_module(frame.f_globals.get("__name__", "")):
                self.files.add(frame.f_code.co_filename)
                owner, method = frame.f_locals.get("self"), frame.f_code.co_name
                is_own = (
                    getattr(getattr(type(owner), method, None), "__code__", None) is frame.f_code
                )
                if (
                    is_own
                    and id(owner) in self._paths_by_id
                    and method not in ("forward", "__call__")
                ):
                    self.methods.add((self._paths_by_id[id(owner)], method))
        return found


@dataclass
class Frame:
    """A module call in progress.

    Attributes:
        record: Its number in the trace, or `None` if it was not traced.
        last: The record of the last call or op in it that was found in the trace.
        strays: The names of those since then that were not found.
    """

    path: str
    record: int | None
    training: bool
    counts: dict[Any, int] = field(default_factory=dict)
    last: int = -1
    strays: list[str] = field(default_factory=list)


@dataclass
class Routes:
    """The traced calls and ops.

    Attributes:
        children: By parent and name, the records and their places in the order of the trace.
        calls: The records of each module's calls, by path.
        methods: Each module's path with a method of it that `forward` goes through.
        checksums: Of the files that the places are in. A pickled model may outlive an edit.
    """

    children: dict[tuple[int, str], list[tuple[int, Place]]]
    parents: dict[int, int]
    calls: dict[str, list[int]]
    methods: list[tuple[str, str]]
    checksums: dict[str, int | None]

    @classmethod
    def of(cls, traced: list[Record], rehearsal: Rehearsal) -> Routes:
        known = {record.key: record.number for record in traced}
        children, parents, by_path = defaultdict(list), {}, defaultdict(list)
        for x in (each for each in rehearsal.records if each.key in known):
            if isinstance(x, Call):
                by_path[x.name].append(known[x.key])
            if x.parent and isinstance(x, Call | Step):
                parents[known[x.key]] = parent = known[x.parent.key]
                children[parent, x.name].append((known[x.key], rehearsal.places[x.number]))
        checksums = {path: _checksum_of(path) for path in rehearsal.files}
        return cls(dict(children), parents, dict(by_path), sorted(rehearsal.methods), checksums)

    def is_current(self) -> bool:
        return all(_checksum_of(path) == was for path, was in self.checksums.items())

    def with_ancestors(self, records: Iterable[int]) -> set[int]:
        found = set(records)
        while new := {self.parents[x] for x in found if x in self.parents} - found:
            found |= new
        return found

    def at_place(self, frame: Frame, name: str, place: Place) -> int | None:
        """The record with this name at this place in the frame's call, if the trace has one."""
        records: list[int] = []
        best = 0
        for record, known in self.children.get((frame.record, name), ()):  # type: ignore[arg-type]
            shared = _shared_length(known, place) if known or place else 1
            if shared > best:
                best, records = shared, []
            if shared == best > 0:
                records.append(record)
        return self.in_turn(frame, records)

    def in_turn(self, frame: Frame, records: list[int]) -> int | None:
        """The next of these records. They start over, as for a second view of the same batch."""
        if not records:
            return None
        frame.counts[records[0]] = (count := frame.counts.get(records[0], 0)) + 1
        return records[count % len(records)]

    def named(self, frame: Frame, name: str) -> list[int]:
        return [record for record, _ in self.children.get((frame.record, name), ())]  # type: ignore[arg-type]

    def passed(
        self, frame: Frame, name: str, record: int | None, quantized: Collection[int]
    ) -> None:
        """Note a call or op. Raise if an unknown one has run in place of a quantized one."""
        if record is None:
            frame.strays.append(name)
            return
        for stray in frame.strays:
            for skipped, place in self.children.get((frame.record, stray), ()):  # type: ignore[arg-type]
                if frame.last < skipped < record and skipped in quantized:
                    raise ModelError(_cannot_match(frame.path, stray, place))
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
