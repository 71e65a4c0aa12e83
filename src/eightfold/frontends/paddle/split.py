"""Cuts a saved model in two, so that the part before an operator with no ONNX form can quantize.

    python -m eightfold.frontends.paddle.split MODEL FOLDER [LAYER]

FOLDER gets the saved models `front` and `rest`. Each input of `rest` is the output of `front`, or
the input of the whole model, that has the same name.
"""

import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from eightfold.errors import EightfoldError, ModelError, listing
from eightfold.frontends.paddle import import_paddle
from eightfold.frontends.paddle.lowering import CannotLower, kind_of, operators_of
from eightfold.frontends.paddle.saved import model_prefix_of
from eightfold.frontends.paddle.saved_program import PROGRAM, WEIGHTS, SavedProgram, with_suffix


def split(model: Path, folder: Path, layer: str | None = None) -> None:
    """Cut before `layer`, or else before the first operator that has no ONNX form."""
    paddle, prefix = import_paddle(), model_prefix_of(model.absolute())
    front, rest = SavedProgram(prefix), SavedProgram(prefix)
    position = _position_of_cut(front, layer)
    if not (crossing := _crossing(front, position)):
        raise ModelError(f"{front.file} computes nothing before that step.")
    folder.mkdir(parents=True, exist_ok=True)
    with front.static_mode(), paddle.static.program_guard(front.program):
        for op in reversed(operators_of(front.program)[position:]):
            op.erase()
        for at, (name, value) in enumerate(crossing.items()):
            paddle._pir_ops.fetch(value, name, at).persistable = True  # noqa: SLF001
        _save(front, folder / "front", position)
    with rest.static_mode(), paddle.static.program_guard(rest.program):
        first = operators_of(rest.program)[0]
        for name, value in _crossing(rest, position).items():
            given = paddle.static.data(name, value.shape, value.dtype)
            given.get_defining_op().move_before(first)
            value.replace_all_uses_with(given)
        _save(rest, folder / "rest", position + len(crossing))


def _position_of_cut(saved: SavedProgram, layer: str | None) -> int:
    if layer is not None:
        inside = [at for at, path in enumerate(saved.paths) if f"/{layer.strip('/')}/" in path]
        if not inside:
            names = listing(dict.fromkeys(x.strip("/") for x in saved.paths if x != "/"))
            raise ModelError(f"{saved.file} has no layer {layer!r}. It has {names}.")
        return inside[0]
    try:
        saved.lowered(saved.inputs, saved.outputs)
    except ModelError as error:
        if isinstance(error.__cause__, CannotLower):
            return error.__cause__.position
        raise
    raise ModelError(f"Every operator of {saved.file} has an ONNX form. Name the layer to cut at.")


def _reads(op: Any) -> Iterator[Any]:
    """The values that an operator reads, also in its branches and in its loop's body."""
    yield from (x for x in op.operands_source() if x.initialized())
    for block in op.blocks():
        for inner in block.ops:
            yield from _reads(inner)


def _crossing(saved: SavedProgram, position: int) -> Mapping[str, Any]:
    """The tensors that are computed from the inputs before `position`, and read from there on."""
    ops, inputs = operators_of(saved.program), {x.hash() for x in saved.inputs.values()}
    computed: dict[int, Any] = {}
    for op in ops[:position]:
        if any(x.hash() in computed or x.hash() in inputs for x in _reads(op)):
            written = op.operands_source()[1:] if kind_of(op) == "assign_out_" else []
            computed |= {x.hash(): x for x in (*op.results(), *written)}
    waiting, found = [x for op in ops[position:] for x in _reads(op)], set()
    for x in waiting:
        if x.hash() in computed and x.is_dense_tensor_type():
            found.add(x.hash())
        elif x.hash() in computed:  # A list of tensors is made again from what it was made of.
            waiting += _reads(x.get_defining_op())
    return {f"cut_{at}": x for at, x in enumerate(x for k, x in computed.items() if k in found)}


def _save(saved: SavedProgram, prefix: Path, position: int) -> None:
    """Save the program, without the operators before `position` that nothing needs."""
    paddle, block = import_paddle(), saved.program.global_block()
    parameters = [op for op in block.ops if op.name() == "builtin.parameter"]
    for op in reversed(parameters + operators_of(saved.program)[:position]):
        is_write = kind_of(op) == "assign_out_" and len(op.operand_source(1).all_used_ops()) > 1
        if not is_write and all(x.use_empty() for x in op.results()):
            op.erase()
    paddle.base.core.serialize_pir_program(saved.program, str(with_suffix(prefix, PROGRAM)))
    kept = [op for op in block.ops if op.name() == "builtin.parameter" and op.result(0).persistable]
    if names := sorted(op.attrs()["parameter_name"] for op in kept):
        tensors = [paddle.static.global_scope().find_var(name).get_tensor() for name in names]
        file = str(with_suffix(prefix, WEIGHTS))
        paddle.base.core.save_combine_func(tensors, names, file, True, False, False)


if __name__ == "__main__":
    if len(sys.argv) not in (3, 4):
        sys.exit(__doc__)
    try:
        split(Path(sys.argv[1]), Path(sys.argv[2]), *sys.argv[3:])
    except (EightfoldError, OSError) as error:
        sys.exit(str(error))
