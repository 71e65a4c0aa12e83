"""`Framework`: all that tracing and training need of PyTorch or Paddle."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.frontends.eager.conditions import Condition

if TYPE_CHECKING:
    from eightfold.frontends.eager.signature import Signature

RECORD = "eightfold.record"
"""The metadata key in which an exported node holds the number of the call or step that made it."""
USE_CONVERT = (
    "A model that simulates quantization would export as slow float arithmetic. Write its INT8 "
    "file with eightfold.convert(model).save(path), and keep checkpoints as state dicts."
)

Forward = Callable[[Mapping[str, Any]], dict[str, Any]]
"""From a model's input tensors to its outputs, both by name."""
Exported = tuple[ir.Model, list[Condition]]
"""A graph, and what its export took for granted of the inputs' sizes."""


@dataclass(frozen=True)
class Operation:
    """A function that quantizers can surround. The numbers are positions among its arguments.

    Attributes:
        parameters: The names of its first arguments, which a call may give as keywords.
        inputs: Its activations. `None` stands for all the items of its first argument.
        axis: The axis of its weights that runs along the output channels.
    """

    kind: str
    parameters: tuple[str, ...]
    inputs: tuple[int, ...] | None = (0,)
    weight: int | None = None
    bias: int | None = None
    axis: int = 0

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[list[Any], Any]:
        """The arguments with `parameters` by position, and the other keywords."""
        named = [kwargs.get(name) for name in self.parameters[len(args) :]]
        return [*args, *named], {k: x for k, x in kwargs.items() if k not in self.parameters}

    def operands(self, args: Sequence[Any]) -> list[Any]:
        return list(args[0]) if self.inputs is None else [args[at] for at in self.inputs]

    def with_operands(self, args: Sequence[Any], operands: list[Any]) -> list[Any]:
        new = {0: operands} if self.inputs is None else dict(zip(self.inputs, operands))  # noqa: B905
        return [new.get(at, each) for at, each in enumerate(args)]


NORMALIZATION = "batch_norm"
"""The kind whose arguments start with the input, the mean, the variance, the gain, the shift,
whether it trains, the momentum and epsilon."""


class Listener(Protocol):
    """Runs the operations that a framework has intercepted.

    Attributes:
        opens_gates: Whether SiLU and hard-swish come as their gate and its product.
        freezes_statistics: Whether batch normalization must use its running statistics.
    """

    opens_gates: bool
    freezes_statistics: bool

    def step(
        self,
        operation: Operation,
        args: list[Any],
        function: Callable[..., Any],
        out_of_place: Callable[..., Any] | None = None,
    ) -> Any:
        """`function(*args)`. If that overwrites its first argument, `out_of_place` does not."""


class Framework(ABC):
    """An adapter. It holds no state, and decides nothing about quantization.

    Attributes:
        name: For messages.
        xp: Its functions under NumPy's names, and `stop_gradient`, `extremes`, `as_float`,
            `cast_like` and `unstack`.
    """

    name: str
    module_type: type
    xp: Any

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()

    def opened(self, model: Any) -> Any:
        """The user's own module, out of any wrapper; or an error."""
        return model

    @abstractmethod
    def modules(self, model: Any) -> list[tuple[str, Any]]:
        """Every module with its path, from the model itself on. A shared one comes for each."""

    def aliases(self, module: Any) -> tuple[str, ...]:
        return ()

    def member(self, module: Any, name: str) -> Any:
        """A child or a tensor, by one part of a path."""
        return getattr(module, name)

    @abstractmethod
    def tensors(self, model: Any) -> dict[str, Any]:
        """The parameters and buffers by path."""

    def copying(self) -> AbstractContextManager[Any]:
        """Tensors that are copied within this can be trained."""
        return nullcontext()

    @abstractmethod
    def keeping(self, tensors: Sequence[Any]) -> AbstractContextManager[Any]:
        """Whatever is done to these tensors within this is undone."""

    @abstractmethod
    def evaluating(self, model: Any) -> AbstractContextManager[Any]:
        """Put the model into evaluation mode and float32, and compute in full precision.

        Only the framework's own settings are put back. A `Loan` does that for the model.
        """

    @abstractmethod
    def replace_forward(self, module: Any, wrapper: Any, shown: inspect.Signature) -> None:
        """On this instance alone. Trainers read its signature, and a deep copy must get its own."""

    @abstractmethod
    def is_tensor(self, item: object) -> bool: ...

    @abstractmethod
    def is_trained(self, tensor: Any) -> bool: ...

    @abstractmethod
    def tensor(self, array: Array, beside: Any) -> Any:
        """A tensor on the device of the tensor `beside`, if there is one."""

    @abstractmethod
    def place_of(self, tensor: Any) -> Any:
        """Its device, as a key."""

    @abstractmethod
    def assign(self, tensor: Any, value: Any) -> None:
        """Write into a parameter or a buffer, out of autograd's sight."""

    @abstractmethod
    def keep(self, model: Any, name: str, array: Array, trains: bool) -> None:
        """Give the model that buffer or parameter. One that it has stays the same object."""

    @abstractmethod
    def before_loading(self, model: Any, hook: Callable[[Any, Mapping[str, Any]], None]) -> None:
        """Call `hook` with the model and its part of any state dict that it is about to load."""

    def guard(self, model: Any, name: str, array_of: Callable[[Any], Array]) -> None:  # noqa: B027
        """State dicts get `array_of(model)` for that buffer, whatever has been written into it."""

    @abstractmethod
    def no_grad(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def keeping_random_state(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def intercepting(self, listener: Listener) -> AbstractContextManager[Any]:
        """Within this, the operations that this thread runs go through `listener`."""

    @abstractmethod
    def labelling(self, record: int, path: str) -> AbstractContextManager[Any]:
        """During `export`, the nodes that are made within this get `record` as their `RECORD`.

        `path` is that of the module, for errors.
        """

    @abstractmethod
    def export(self, model: Any, forward: Forward, signature: Signature) -> Exported:
        """Run `forward`, which calls `model`, once. The graph's ends have its names."""

    @abstractmethod
    def fake_quantize(self, x: Any, scale: Any, lowest: Any, highest: Any) -> Any:
        """Round to whole steps within those limits, in float32. The gradient passes as it is."""

    def overwrite(self, tensor: Any, value: Any) -> Any:
        """End an operation in place, as autograd needs it."""
        return value

    def refuse_export(self) -> None:  # noqa: B027
        """Raise if the framework's own exporter is at work, which would write no integer kernel."""

    def has_replicas(self) -> bool:
        return False

    def from_first_replica(self, item: Any) -> Any:
        return item

    def largest_of_replicas(self, tensor: Any) -> Any:
        return tensor

    def is_recomputing(self) -> bool:
        """Whether gradient checkpointing is running a block again."""
        return False
