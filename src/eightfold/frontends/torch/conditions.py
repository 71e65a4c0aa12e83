"""Reads the guards of `torch.export` as conditions on the inputs' sizes."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from eightfold.errors import ModelError
from eightfold.frontends.eager.conditions import Axis, Condition, Term

_TORCH = Path(torch.__file__).parent
_BY_CLASS = {
    **{name: name for name in "Add Mul Mod Max Min And Or Not Pow".split()},
    **dict.fromkeys(("FloorDiv", "CleanDiv"), "Div"),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), "Quotient"),
    **dict.fromkeys(("PowByNatural", "FloatPow"), "Pow"),
    **dict.fromkeys(("FloorToInt", "TruncToInt", "TruncToFloat", "floor"), "Floor"),
    **dict.fromkeys(("CeilToInt", "ceiling"), "Ceil"),
    **dict.fromkeys(("ToFloat", "Identity"), "Identity"),
    "RoundToInt": "Round",
    "PythonMod": "Mod",
    "Equality": "Equal",
    "StrictLessThan": "Less",
    "LessThan": "LessOrEqual",
}
_OPPOSITES = {"Unequality": "Equal", "GreaterThan": "Less", "StrictGreaterThan": "LessOrEqual"}


def conditions_of(program: Any, names: list[str], places: Mapping[str, str]) -> Iterator[Condition]:
    """Yield a `Condition` for each shape guard. `places` maps a guard's text to the user's line."""
    given = program.graph_signature.user_inputs
    inputs = [node.meta["val"] for node in program.graph.nodes if node.name in given]
    sizes = {
        Axis(name, at): size.node
        for name, tensor in zip(names, inputs, strict=True)
        for at, size in enumerate(tensor.shape)
        if isinstance(size, torch.SymInt)
    }
    # Use `_expr`, since `expr` applies the symbol replacements of later guards.
    axes = {node._expr: axis for axis, node in sizes.items()}  # noqa: SLF001
    if not sizes:
        return
    for guard in next(iter(sizes.values())).shape_env.guards:
        text, place = str(guard.expr), places.get(str(guard.expr), "")
        for symbol in sorted(axes, key=lambda each: -len(str(each))):
            text = text.replace(str(symbol), "{}.shape[{}]".format(*axes[symbol]))
        asker = getattr(guard.sloc.framework_loc, "filename", _TORCH)
        is_branch = not Path(asker).is_relative_to(_TORCH)
        try:
            yield Condition(_term(guard.expr, axes), text, place, is_branch)
        except KeyError:
            if is_branch:
                raise ModelError(
                    f"The model branches on {text}{place}, which a file cannot test. Compare "
                    "sizes by plain arithmetic, or give every batch the same size."
                ) from None


def _term(expression: Any, axes: Mapping[Any, Axis]) -> Term:
    if expression.is_Symbol:
        return axes[expression]
    if expression.is_Number:
        return int(expression) if expression.is_Integer else float(expression)
    kind, operands = type(expression).__name__, [_term(each, axes) for each in expression.args]
    if kind in _OPPOSITES:
        return "Not", (_OPPOSITES[kind], *operands)
    return _BY_CLASS[kind], *operands
