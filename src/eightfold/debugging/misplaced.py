"""Sends a call that was written for TFLite's debugger to the class that takes it."""

import functools
from collections.abc import Callable
from typing import ParamSpec

from eightfold.errors import ModelError, listing

_TFLITES_KEYWORDS = (
    *("converter", "quant_debug_model_path", "quant_debug_model_content"),
    *("float_model_path", "float_model_content"),
)

Arguments = ParamSpec("Arguments")


class MisplacedCallError(ModelError, TypeError):
    """A call written for TFLite's debugger. Also a `TypeError`, as for any unknown keyword."""


def pointing_to_tf_lite(init: Callable[Arguments, None]) -> Callable[Arguments, None]:
    """Wrap a constructor so that TFLite's arguments raise an error naming the compat class."""

    @functools.wraps(init)
    def checking(*args: Arguments.args, **kwargs: Arguments.kwargs) -> None:
        given = listing(name for name in kwargs if name in _TFLITES_KEYWORDS)
        models = (*args[1:2], kwargs.get("float_model"))
        if given or any(hasattr(model, "representative_dataset") for model in models):
            raise MisplacedCallError(
                f"eightfold.QuantizationDebugger takes the float model itself, not "
                f"{given or 'a converter'}. For TFLite's own arguments, write: "
                "from eightfold.compat.tf_lite import QuantizationDebugger"
            )
        init(*args, **kwargs)

    return checking
