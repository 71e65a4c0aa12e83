"""Records a trace's assumptions about dynamic sizes, and the source line behind each."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import sys
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

from eightfold.frontends.keras import internals

Kind = Literal["branch", "number", "fixed axis"]
"""How a size was assumed: compared, read as a number, or equal at both sample sizes."""

_STDLIB_AND_NUMPY = sys.stdlib_module_names | {"numpy"}
# The phrase for each relation when it is false, and when it is true.
_RELATION_PHRASES = {
    "lt": ("at least", "below"),
    "le": ("above", "at most"),
    "gt": ("at most", "above"),
    "ge": ("below", "at least"),
    "eq": ("other than", "equal to"),
    "ne": ("equal to", "other than"),
}


@dataclass
class Condition:
    """The trace is right only at sizes for which `left <relation> right` gives `outcome`.

    Attributes:
        line: The file and the line number of the code that read the size.
        limits: Numbers near that code, at which its behaviour may change.
        call: The innermost layer call, once the tracer has seen it end.
    """

    kind: Kind
    relation: str
    left: Any
    right: Any
    outcome: bool
    line: tuple[str, int]
    limits: frozenset[int]
    call: Any = None

    @property
    def summary(self) -> str:
        """The condition in words, without the user's code, which must stay out of the file."""
        left = "a length" if self.left.is_length else "a number computed from sizes"
        right = self.right if type(self.right) in (int, float) else "another"
        return f"{left} is {_RELATION_PHRASES[self.relation][self.outcome]} {right}"

    @property
    def code(self) -> str:
        return linecache.getline(*self.line).strip() or "line {1} of {0}".format(*self.line)


def noted(kind: Kind, relation: str, left: Any, right: Any, outcome: bool) -> list[Condition]:
    """A list of the condition; empty if library code or input validation read the size."""
    frame = inspect.currentframe()
    while frame and _is_forwarding_frame(frame, kind):
        frame = frame.f_back
    if frame is None or _is_library_frame(frame):
        return []
    line = frame.f_code.co_filename, frame.f_lineno
    if kind != "fixed axis" and line[1] in _validating_lines("".join(linecache.getlines(line[0]))):
        return []
    near = [right] if kind == "branch" else _values_visible_in_frame(frame)
    limits = frozenset(int(x) for x in near if type(x) in (int, float) and 1 <= x < 2**31)
    return [Condition(kind, relation, left, right, outcome, line, limits)]


def _frame_module_name(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def _is_forwarding_frame(frame: FrameType, kind: Kind) -> bool:
    """Whether the frame only reads a size on behalf of its caller."""
    if kind == "fixed axis":
        return _is_library_frame(frame)
    module = _frame_module_name(frame)
    is_ours = module in (__name__, f"{__package__}.tensor")
    return is_ours or module.partition(".")[0] in _STDLIB_AND_NUMPY


def _is_library_frame(frame: FrameType) -> bool:
    """Whether the frame is our code or a framework's dispatch, which suits every size."""
    module = _frame_module_name(frame)
    is_library = module.partition(".")[0] in ("eightfold", "keras", "optree", "tensorflow", "torch")
    return is_library and not internals.computes_layers(module)


def _values_visible_in_frame(frame: FrameType) -> list[Any]:
    code, own = frame.f_code, frame.f_locals.get("self")
    named = [frame.f_globals.get(name) for name in code.co_names]
    attributes = [inspect.getattr_static(own, name, None) for name in code.co_names]
    values = [*code.co_consts, *frame.f_locals.values(), *named, *attributes]
    groups: Any = (x for x in values if type(x) in (tuple, frozenset, set, dict))
    return [*values, *(member for group in groups for member in group)]


@functools.lru_cache(maxsize=64)
def _validating_lines(source: str) -> set[int]:
    """The lines of each `assert`, and of each test whose only effect is to raise an error."""
    try:
        tree = ast.parse(source)
    except SyntaxError:  # A notebook's cell may hold commands that are not Python.
        return set()
    tests = [
        node.test
        for node in ast.walk(tree)
        if isinstance(node, ast.Assert)
        or (isinstance(node, ast.If) and isinstance(node.body[0], ast.Raise))
    ]
    return {line for x in tests for line in range(x.lineno, (x.end_lineno or x.lineno) + 1)}
