"""What the simulator needs to know while `torch.compile` traces it, in place of running it."""

from collections.abc import Iterator
from typing import Any

import torch

from eightfold.frontends.eager.framework import KnownById
from eightfold.frontends.eager.routes import StackEntry


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def really_run(owner: int, method: str, *args: Any) -> Any:
    return getattr(KnownById.instances[owner], method)(*args)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_exporting() -> bool:
    """Whether `torch.export` is running. PyTorch 2.11 says so of any code that it compiles."""
    return bool(torch.compiler.is_exporting())


def traced_stack() -> Iterator[StackEntry]:
    from torch._dynamo.symbolic_convert import InstructionTranslator

    frame = InstructionTranslator.current_tx().output.current_tx
    while frame is not None:
        positions = frame.current_instruction.positions or (None,) * 4
        yield frame.f_code, frame.f_globals.get("__name__", ""), tuple(positions)
        frame = getattr(frame, "parent", None)
