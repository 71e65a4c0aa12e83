"""`Framework`: all that tracing and training need of PyTorch or Paddle."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self
from weakref import WeakValueDictionary

import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.frontends.eager.conditions import Condition

if TYPE_CHECKING:
    from eightfold.frontends.eager.signature import Signature

RECORD = "eightfold.record"
"""The metadata key that holds the number of the call or op that made an exported node."""
USE_CONVERT = (
    "A model that simulates quantization would export as slow float arithmetic. Write its INT8 "
    "file with eightfold.convert(model).save(path), and keep checkpoints as state dicts."
)

Forward = Callable[[Mapping[str, Any]], dict[str, Any]]
"""A forward pass: a function from input tensors to output tensors, both by name."""
Exported = tuple[ir.Model, list[Condition]]
"""An exported graph, and the conditions on input sizes that the exporter assumed."""


@dataclass(frozen=True)
class Operation:
    """A framework function that quantizers can wrap. Its integer fields are argument positions.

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
        """Turn keywords in `parameters` into positional arguments; return `(args, kwargs)`."""
        named = [kwargs.get(name) for name in self.parameters[len(args) :]]
        return [*args, *named], {k: x for k, x in kwargs.items() if k not in self.parameters}

    def operands(self, args: Sequence[Any]) -> list[Any]:
        return list(args[0]) if self.inputs is None else [args[at] for at in self.inputs]

    def with_operands(self, args: Sequence[Any], operands: list[Any]) -> list[Any]:
        new = {0: operands} if self.inputs is None else dict(zip(self.inputs, operands))  # noqa: B905
        return [new.get(at, each) for at, each in enumerate(args)]


NORMALIZATION = "batch_norm"
"""The op kind of batch normalization. Its arguments start with the input, mean, variance, gamma,
beta, training flag, momentum and epsilon."""
ATTENTION = "attention"
"""The op kind of fused attention. Its function takes simulated `products` by their roles."""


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
        """Run an intercepted op. For an in-place `function`, `out_of_place` is its pure form."""


class KnownById:
    """An object that can be found by its `id`, as a compiler passes on nothing but constants."""

    instances: ClassVar[WeakValueDictionary[int, KnownById]] = WeakValueDictionary()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        instance = super().__new__(cls)
        cls.instances[id(instance)] = instance
        return instance


class Framework(ABC):
    """A stateless adapter for PyTorch or Paddle, which decides nothing about quantization.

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

    def advice_for(self, given: Any) -> str:
        """What to pass in place of an object of this framework that is no module."""
        if self.is_tensor(given):
            return "That looks like data: check the order of the arguments."
        return "Pass the model itself, built and with its weights loaded."

    def opened(self, model: Any) -> Any:
        """Unwrap the user's module from parallel or compiled wrappers. Raise if unsupported."""
        return model

    @abstractmethod
    def modules(self, model: Any) -> list[tuple[str, Any]]:
        """Every `(path, module)`, starting with the root. A shared module appears per path."""

    def aliases(self, module: Any) -> tuple[str, ...]:
        return ()

    def member(self, module: Any, name: str) -> Any:
        """The module's child module or tensor called `name`."""
        return getattr(module, name)

    def child(self, module: Any, name: str) -> Any:
        """The module's child called `name`, or `None`."""
        return getattr(module, name, None)

    def layer_in(self, module: Any) -> Any:
        """The layer inside a trainer's wrapper, such as an adapter; or else the module itself."""
        return module

    def merge_in_training(self, module: Any) -> bool:
        """Have an adapter call its layer with merged weights. Returns whether it is an adapter."""
        return False

    def merged(self, model: Any) -> AbstractContextManager[Any]:
        """A context in which each wrapper gives way to its layer, with any adapter merged in."""
        return nullcontext()

    @abstractmethod
    def tensors(self, model: Any) -> dict[str, Any]:
        """The parameters and buffers by path."""

    def copying(self) -> AbstractContextManager[Any]:
        """A context in which copied tensors are trainable."""
        return nullcontext()

    def caching_weights(self) -> AbstractContextManager[Any]:
        """A context in which parametrized weights are computed once, and are then constants."""
        return nullcontext()

    @abstractmethod
    def keeping(self, tensors: Sequence[Any]) -> AbstractContextManager[Any]:
        """A context that undoes any change made to these tensors inside it."""

    @abstractmethod
    def evaluating(self, model: Any) -> AbstractContextManager[Any]:
        """Put the model into evaluation mode and float32, and compute in full precision.

        Only the framework's own settings are put back. A `Loan` does that for the model.
        """

    @abstractmethod
    def replace_forward(self, module: Any, wrapper: Any, shown: inspect.Signature) -> None:
        """Replace this instance's `forward`, deep-copy safe, showing trainers `shown`."""

    @abstractmethod
    def is_tensor(self, item: object) -> bool: ...

    @abstractmethod
    def is_trained(self, tensor: Any) -> bool: ...

    @abstractmethod
    def tensor(self, array: Array, beside: Any) -> Any:
        """Convert an array to a tensor on the device of `beside`, if that is a tensor."""

    @abstractmethod
    def place_of(self, tensor: Any) -> Any:
        """The tensor's device, as a comparable key."""

    @abstractmethod
    def assign(self, tensor: Any, value: Any) -> None:
        """Overwrite a parameter or a buffer in place, without autograd recording it."""

    @abstractmethod
    def keep(self, model: Any, name: str, array: Array, trains: bool) -> None:
        """Set a buffer or parameter on the model. An existing one keeps its identity."""

    @abstractmethod
    def before_loading(self, model: Any, hook: Callable[[Any, Mapping[str, Any]], None]) -> None:
        """Call `hook` with the model and its part of any state dict that it is about to load."""

    def guard(self, model: Any, name: str, array_of: Callable[[Any], Array]) -> None:  # noqa: B027
        """Make state dicts hold `array_of(model)` for buffer `name`, whatever it contains."""

    @abstractmethod
    def records_gradients(self) -> bool: ...

    @abstractmethod
    def no_grad(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def keeping_random_state(self) -> AbstractContextManager[Any]: ...

    @abstractmethod
    def intercepting(self, listener: Listener) -> AbstractContextManager[Any]:
        """A context that routes this thread's ops through `listener`."""

    @abstractmethod
    def labelling(self, record: int, path: str) -> AbstractContextManager[Any]:
        """A context that tags the nodes exported inside it with `record`, under `RECORD`.

        `path` is that of the module, for errors.
        """

    @abstractmethod
    def export(self, model: Any, forward: Forward, signature: Signature) -> Exported:
        """Trace `forward` once into an ONNX graph with the same input and output names."""

    @abstractmethod
    def fake_quantize(self, x: Any, scale: Any, lowest: Any, highest: Any) -> Any:
        """Fake-quantize in float32, with a straight-through gradient except where it clips."""

    def fuses_relu(self, x: Any) -> bool:
        """Whether `fake_quantize_relu` is faster on `x` than a ReLU and then its quantizer."""
        return False

    def fake_quantize_relu(self, x: Any, scale: Any, highest: Any) -> Any:
        """Fake-quantize the ReLU of `x`. Only a framework that `fuses_relu` needs this."""
        raise NotImplementedError

    def overwrite(self, tensor: Any, value: Any) -> Any:
        """Write `value` as the result of an in-place op on `tensor`, as autograd needs."""
        return value

    def refuse_export(self) -> None:  # noqa: B027
        """Raise during the framework's own export, which would write no integer kernels."""

    def has_replicas(self, model: Any) -> bool:
        """Whether this forward pass is one of several that a distributed trainer runs together."""
        return False

    def from_first_replica(self, item: Any) -> Any:
        return item

    def largest_of_replicas(self, tensor: Any) -> Any:
        return tensor

    def whole(self, tensor: Any) -> Any:
        """A parameter with all its shards."""
        return tensor

    def watch_gradient(self, tensor: Any, seen: Callable[[], None]) -> None:
        """Call `seen` whenever the parameter gets a gradient."""
        tensor.register_hook(lambda _: seen())

    def is_compiling(self) -> bool:
        """Whether a compiler is tracing this code, and not running it."""
        return False

    def while_compiling(self, owner: KnownById, method: str, *args: Any) -> Any:
        """Really run a method in the midst of a compiler's trace. Its result is a constant."""
        return getattr(owner, method)(*args)

    def compiled_stack(self) -> Iterable[Any]:
        """The frames that the compiler is tracing, as `routes.running_stack` gives real ones."""
        return ()

    def is_recomputing(self) -> bool:
        """Whether gradient checkpointing is running a block again."""
        return False
