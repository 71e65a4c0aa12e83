"""Records a forward pass: each module call, and the ops that run inside it."""

from __future__ import annotations

import inspect
import sys
import traceback
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, Protocol

from eightfold.errors import EightfoldError, ModelError
from eightfold.frontends.eager.framework import NORMALIZATION, Framework, Operation

FOLLOWER = "_eightfold_follower"
_OWN_FORWARD = "_eightfold_own_forward"
_FRAMEWORKS = ("eightfold", "paddle", "torch", "contextlib")


class Follower(Protocol):
    def call(self, path: str, module: Any, forward: Any, args: Any, kwargs: Any) -> Any: ...


def follow(framework: Framework, model: Any, follower: Follower) -> None:
    """Send each module's `forward` through `follower`, in place of any earlier one.

    Hooks would not do, since they miss Ctrl-C.
    """
    for path, module in first_paths(framework, model).items():
        follow_module(framework, module, path, follower)


def follow_module(framework: Framework, module: Any, path: str, follower: Follower) -> None:
    own = vars(module).setdefault(_OWN_FORWARD, vars(module).get("forward"))
    wrapper = partial(_followed, follower, path, module, own)
    framework.replace_forward(module, wrapper, inspect.signature(forward_of(module)))
    vars(module)[FOLLOWER] = follower


def unfollow(framework: Framework, model: Any) -> None:
    for _, module in framework.modules(model):
        if _OWN_FORWARD in vars(module):
            own, _ = vars(module).pop(_OWN_FORWARD), vars(module).pop("forward", None)
            vars(module).update({"forward": own} if own else {})
            vars(module).pop(FOLLOWER, None)


def forward_of(module: Any) -> Callable[..., Any]:
    own = vars(module).get(_OWN_FORWARD, vars(module).get("forward"))
    return _plain(module, own)


def _plain(module: Any, own: Any) -> Callable[..., Any]:
    """The module's original `forward`, unwrapped from Paddle's `to_static` if need be."""
    function: Callable[..., Any] = own or partial(type(module).forward, module)
    return getattr(function, "dygraph_function", function)


def _followed(
    follower: Follower, path: str, module: Any, own: Any, /, *args: Any, **kw: Any
) -> Any:
    return follower.call(path, module, _plain(module, own), args, kw)


WRAPPER_CODE = _followed.__code__


def first_paths(framework: Framework, model: Any) -> dict[str, Any]:
    """The modules by path. A shared module appears only under its first path."""
    firsts: dict[int, tuple[str, Any]] = {}
    for path, module in framework.modules(model):
        firsts.setdefault(id(module), (path, module))
    return dict(firsts.values())


@dataclass(eq=False)
class Record:
    """One recorded module call or op of a forward pass.

    Attributes:
        name: The module's path, or the operation's kind.
        ordinal: How many of that name came before it in its parent.
        key: The same in any pass that runs this call or op, whatever else it runs.
    """

    number: int
    parent: Call | None
    name: str
    ordinal: int
    key: tuple[Any, ...]

    def calls(self) -> list[Call]:
        """The module calls that enclose this record, outermost first."""
        return [*self.parent.calls(), self.parent] if self.parent else []


@dataclass(eq=False)
class Call(Record):
    arguments: Sequence[Any] = ()
    counts: Counter[Any] = field(default_factory=Counter)


@dataclass(eq=False)
class Step(Record):
    """One recorded call of an op, such as a convolution or an addition.

    Attributes:
        slots: For each operand that is a tensor, its position among the arguments of the calls
            that were given that very tensor.
        stored: The paths of those arguments that are parameters or buffers, by position.
    """

    operation: Operation
    slots: dict[int, dict[Call, int]]
    stored: dict[int, str]
    weight_shape: tuple[int | None, ...]
    epsilon: float


class Recorder:
    """Records the module calls and ops of one forward pass."""

    freezes_statistics = False

    def __init__(self, framework: Framework, model: Any, opens_gates: bool) -> None:
        self.records: list[Record] = []
        self.opens_gates, self._framework, self._model = opens_gates, framework, model
        self._stack: list[Call] = []
        self._paths: dict[int, str] = {}
        follow(framework, model, self)

    def call(self, path: str, module: Any, forward: Any, args: Any, kwargs: Any) -> Any:
        call = Call(*self._next(path), [*args, *kwargs.values()])
        self.records.append(call)
        with ExitStack() as stack:
            if not self._stack:  # Look up weights only now: an exporter swaps in fake tensors.
                tensors = self._framework.tensors(self._model).items()
                self._paths = {id(tensor): name for name, tensor in reversed(tensors)}
                stack.enter_context(self._framework.intercepting(self))
            self._stack.append(call)
            stack.callback(self._stack.pop)
            stack.callback(setattr, call, "arguments", ())
            stack.enter_context(self._framework.labelling(call.number, path))
            return forward(*args, **kwargs)

    def step(self, operation: Operation, args: list[Any], function: Any, *_: Any) -> Any:
        slots = {
            slot: {c: at for c in self._stack for at, given in enumerate(c.arguments) if given is x}
            for slot, x in enumerate(operation.operands(args))
            if self._framework.is_tensor(x)
        }
        stored = {at: self._paths[id(x)] for at, x in enumerate(args) if id(x) in self._paths}
        sizes = () if operation.weight is None else getattr(args[operation.weight], "shape", ())
        shape = tuple(size if isinstance(size, int) else None for size in sizes)
        epsilon = args[7] if operation.kind == NORMALIZATION else 0
        step = Step(*self._next(f"/{operation.kind}"), operation, slots, stored, shape, epsilon)
        self.records.append(step)
        with self._framework.labelling(step.number, self._stack[-1].name):
            return function(*args)

    def _next(self, name: str) -> tuple[int, Call | None, str, int, tuple[Any, ...]]:
        if not self._stack:
            return len(self.records), None, name, 0, ()
        parent, place = self._stack[-1], (name, *_users_lines())
        parent.counts.update([name, place])
        key = (parent.key, place, parent.counts[place])
        return len(self.records), parent, name, parent.counts[name] - 1, key


def _users_lines() -> list[tuple[str, int]]:
    """The file and line of each user stack frame within the innermost module call."""
    frame: FrameType | None = sys._getframe()  # noqa: SLF001
    lines, wrappers = list[tuple[str, int]](), 0
    while frame and not (frame.f_code is _followed.__code__ and (lines or wrappers)):
        # Stop at the enclosing module's wrapper. A module call first passes its own wrapper.
        wrappers += frame.f_code in (_followed.__code__, Recorder.step.__code__)
        if _is_users(frame):
            lines.append((frame.f_code.co_filename, frame.f_lineno))
        frame = frame.f_back
    return lines


def _is_users(frame: FrameType) -> bool:
    return is_users_module(str(frame.f_globals.get("__name__")))


def is_users_module(name: str) -> bool:
    return name.partition(".")[0] not in _FRAMEWORKS


def users_line(frames: Iterable[tuple[FrameType, int]]) -> str:
    """Describe the innermost line of user code in a stack that is given outermost first."""
    # Libraries that the framework itself calls, such as SymPy, are not the user's code.
    is_inside, users, caller = False, [], None
    for frame, number in frames:
        is_forward = frame.f_code.co_name == "forward" or caller is Recorder.call.__code__
        is_inside, caller = _is_users(frame) and (is_inside or is_forward), frame.f_code
        if is_inside:
            users.append((frame, number))
    lines = traceback.StackSummary.extract(iter(users[-1:]))
    return "".join(f" at {x.filename}, line {x.lineno}, `{x.line}`" for x in lines)


def failure(what: str, cause: BaseException, remedy: str) -> BaseException:
    if isinstance(cause, EightfoldError):
        return cause
    where = users_line(traceback.walk_tb(cause.__traceback__))
    lines = [x.strip() for x in str(cause).splitlines() if x.strip()] or [type(cause).__name__]
    text = " ".join(lines[:2]) if lines[0].endswith(":") else lines[0]
    return ModelError(f"{what}{where}: {text[:300].rstrip('. ')}. {remedy}")


def run(framework: Framework, model: Any, signature: Any, feeds: Mapping[str, Any]) -> Any:
    """Run the module on NumPy feeds without gradients, and return its outputs by name."""
    beside = next(iter(framework.tensors(model).values()), None)
    tensors = {name: framework.tensor(array, beside) for name, array in feeds.items()}
    try:
        with framework.no_grad():
            return signature.call(model, tensors, framework.is_tensor)
    except Exception as cause:  # The user's code may raise anything.
        shapes = {name: array.shape for name, array in feeds.items()}
        remedy = "Each item of the data must be a batch that `forward` takes."
        remedy += _advice_for_images(feeds)
        if _OWN_FORWARD in vars(model) and "HigherOrderOp" in type(cause).__name__:
            remedy = "Training cannot follow torch.cond. Use `quantize`, or train with torch.where."
        raise failure(f"The model fails on inputs of shape {shapes}", cause, remedy) from cause


def _advice_for_images(feeds: Mapping[str, Any]) -> str:
    """The likely reason why a module, which declares no shapes or types, fails on its images."""
    images = next((array for array in feeds.values() if array.ndim == 4), None)
    if images is None:
        return ""
    advice = ""
    if images.shape[-1] in (1, 3) and images.shape[1] not in (1, 3):
        advice += " It looks like NHWC data: for an NCHW model, use np.moveaxis(x, -1, 1)."
    if images.dtype.name == "uint8":
        advice += " The pixels are uint8: preprocess them as in training, such as x / 255."
    return advice or " For photos of the wrong size, use ef.PhotoFolder(path, resize=(h, w))."
