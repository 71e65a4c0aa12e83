"""Says why a call could not be traced, and what the user can do about it."""

import re
import traceback
from itertools import pairwise
from typing import Any

import keras

from eightfold.errors import ModelError
from eightfold.frontends.keras import internals
from eightfold.frontends.keras.tensor import Tensor, Untraceable

RANDOMNESS = "it draws random numbers at inference, and they reach an output of the model"
TENSORFLOW = "it calls TensorFlow directly"
FAILS_IN_KERAS = "fails in Keras itself"
STRINGS = "it computes with string tensors"

_REGISTER = (
    "say how it exports:\n\n"
    "    @eightfold.register_lowering({name})\n"
    "    def lower(layer, x):\n"
    '        return keras.ops.tanh(x)  # or x.onnx("Tanh"): whatever the layer computes'
)
_SHAPED_BY_VALUES = ("argwhere", "bincount", "nonzero", "unique")
_CONTROL_FLOW = "Python control flow depends on the values of a tensor"
_NUMPY = "it takes a tensor's values into NumPy or Python"
# Patterns in the errors that libraries raise on a traced tensor, and the reason for each.
_SYMPTOMS = {
    r"as a Python `bool`|Iterating over a symbolic": _CONTROL_FLOW,
    r"attribute '(numpy|item|tolist)'|ufunc|to a numpy array|(int|float)\(\) argument": _NUMPY,
    r"be Tensor, not|expected Tensor as|invalid combination of arg": "it calls PyTorch directly",
    r"valid JAX type|as an abstract array|requires ndarray or scalar": "it calls JAX directly",
    r"passed to TensorFlow|Attempt to convert a value \(<traced": TENSORFLOW,
}
# Advice by pattern. The first pattern that matches the failure's reason applies.
_REMEDIES = {
    "random numbers": (
        "A file computes the same on every run. Draw only under `if training:`, pass the noise in "
        "as an input, or export a model that leaves that output out."
    ),
    "string tensors": (
        "A file takes and gives numbers only. Do that step outside, and export the rest of the "
        "model."
    ),
    "^Keras's own code": (
        "This is a gap in Eightfold, not a fault of your model. Run that layer outside the model, "
        "use another, or " + _REGISTER
    ),
    "dynamic size,": (
        "The file would be right at one size only. Keep the size in keras.ops and plain "
        "arithmetic, or fix it in the model's keras.Input."
    ),
    "control flow": (
        "A trace would keep one branch only. Compute both and choose with keras.ops.where, or "
        "decide by a setting of the layer."
    ),
    r"(shape|size).* depends on the (values|data)": (
        "Shapes may follow only from the shapes of the inputs. Keep the full size and mask with "
        "keras.ops.where, take a fixed number with keras.ops.top_k, or do that step outside the "
        "model."
    ),
    TENSORFLOW: (
        "Such code exports on TensorFlow's backend only. Set KERAS_BACKEND=tensorflow before "
        "importing Keras, or write it in keras.ops."
    ),
    "directly|NumPy|tensor's own": (
        "The trace cannot see into that. Write the same in keras.ops, or " + _REGISTER
    ),
    "": "Write its `call` in the keras.ops that have lowerings, or " + _REGISTER,
}


def remedy_for(operation: Any, reason: str) -> str:
    remedy = next(text for pattern, text in _REMEDIES.items() if re.search(pattern, reason))
    return remedy.format(name=type(operation).__name__)


def without_lowering(name: str) -> str:
    if name == "convert_to_numpy":
        return _NUMPY
    if name in _SHAPED_BY_VALUES:
        return f"the shape of its {name!r} depends on the values of a tensor"
    return f"there is no lowering for the operation {name!r}"


def is_text(x: Any) -> bool:
    dtype = getattr(x, "dtype", None)
    return getattr(dtype, "name", None) == "string" or getattr(dtype, "kind", "f") in "OSU"


def fails_in_keras(what: str, inputs: list[Tensor], cause: Exception) -> str:
    shapes = " or ".join(dict.fromkeys(str([x.shape_at(i) for x in inputs]) for i in (0, 1)))
    return _keras_failure_message(what, shapes, cause)


def refused_inputs(model: Any, shapes: Any, cause: Exception) -> ModelError:
    """The error for a model that rejected its inputs before its `call` ran."""
    message = _keras_failure_message(f"model {model.name!r}", shapes, cause)
    if isinstance(cause, TypeError) and "argument" in str(cause):
        message = (
            f"Cannot call the model {model.name!r}: {first_line(cause)}. Its `call` must take all "
            "its inputs as one tensor, list or dict, as `fit` passes them."
        )
    error = ModelError(message)
    error.__cause__ = cause
    return error


def _keras_failure_message(what: str, shapes: Any, cause: Exception) -> str:
    return (
        f"The {what} {FAILS_IN_KERAS} on inputs of shape {shapes} ({type(cause).__name__}: "
        f"{first_line(cause)[:300]}). Check that the model runs on your data. If it takes only "
        "certain sizes, declare them in its keras.Input."
    )


def reason_for(operation: Any, cause: BaseException) -> str:
    """Why code that runs on real tensors raised `cause` in the trace."""
    line = first_line(cause)
    said = f"{type(cause).__name__}: {line[:200]}"
    if _has_only_built_in_code(operation):
        detail = line if isinstance(cause, Untraceable) else said
        return f"Keras's own code for it cannot be traced ({detail})"
    if isinstance(cause, Untraceable):
        return line
    on_tensorflow = keras.backend.backend() == "tensorflow"
    for pattern, reason in _SYMPTOMS.items():
        if re.search(pattern, str(cause)) and not (on_tensorflow and reason == TENSORFLOW):
            return reason
    if isinstance(cause, AttributeError) and isinstance(cause.obj, Tensor):
        return f"it uses the backend tensor's own `.{cause.name}`"
    modules = _traceback_modules(cause)
    if any(re.match(r"eightfold\..*\.(lowering\.|reading|region)", name) for name in modules):
        return f"a lowering fails on its arguments ({said})"
    if on_tensorflow:
        return f"its code fails in a TensorFlow graph, where a dynamic size is None ({said})"
    return f"its code needs real tensors ({said})"


def first_line(cause: BaseException) -> str:
    """The first line of an error's own message, which Keras puts in bold when it wraps one."""
    text = str(cause)
    if "\x1b[1m" in text:
        text = text.partition("\x1b[1m")[2].partition("\x1b[0m")[0]
    return re.sub(r"\x1b\[\d+m", "", text).strip().partition("\n")[0].rstrip(".")


def _has_only_built_in_code(operation: Any) -> bool:
    functions = (vars(operation).get(name) for name in ("activation", "recurrent_activation"))
    return (
        internals.has_built_in_call(operation)
        and not isinstance(operation, keras.layers.Lambda | keras.Model)
        and all(str(getattr(f, "__module__", "")).startswith("keras.") for f in functions if f)
    )


def is_lowering_bug(cause: BaseException) -> bool:
    """Whether our lowering of a Keras op or layer crashed, rather than refusing on purpose."""
    if isinstance(cause, Untraceable) or "a traced tensor" in str(cause):
        return False
    # Python operators do not count: `x != None` has no lowering, but TensorFlow's tensors allow it.
    callers = (f"{__package__}.tracer", f"{__package__}.registry")
    calls = pairwise(_traceback_modules(cause))
    return any(a in callers and b.startswith(f"{__package__}.lowering.") for a, b in calls)


def _traceback_modules(cause: BaseException) -> list[str]:
    frames = traceback.walk_tb(cause.__traceback__)
    return [frame.f_globals.get("__name__", "") for frame, _ in frames]
