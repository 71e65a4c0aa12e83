"""Checks that the QAT copy of a model reads none of the original's variables."""

import importlib
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import keras

from eightfold.errors import ModelError
from eightfold.frontends.keras.calls import walk
from eightfold.frontends.keras.checking import has_own_code
from eightfold.frontends.keras.copying import reaches
from eightfold.frontends.keras.keras2 import sources
from eightfold.frontends.keras.precision import uncompiled
from eightfold.frontends.keras.reference import untouched
from eightfold.frontends.keras.signature import Signature

_STEPS = ("train_step", "test_step", "predict_step", "compute_loss")


def refuse_shared_variables(clone: Any, model: Any, signature: Signature) -> None:
    """Raise if `clone` still uses the original's variables, as through a class attribute."""
    for cls in type(sources.source_of(model)).__mro__:
        for step in _STEPS:
            if reaches(vars(cls).get(step), model):
                raise ModelError(
                    f"The `{step}` of {model.name!r} reaches the model through a global or "
                    "enclosing variable, so a copy would train the original. Use `self`."
                )
    if not has_own_code(model):
        return
    feeds = signature.random_feeds(next(signature.sample_sizes())[0])
    with untouched(model), untouched(clone), uncompiled(), _VariableReadRecorder(model) as reads:
        for training in (False, True):
            # The trace reports a model that cannot run.
            with suppress(Exception), reads.watching_tensorflow():
                signature.call(clone, feeds, training)
    if reads.found:
        variable, layer = reads.found
        raise ModelError(
            f"The layer {layer!r} reaches the variable {variable.path!r} in a way that a copy "
            "cannot follow, so training would use the original model's. Keep the layer or variable "
            "that it needs in an attribute, set in its `__init__`."
        )


class _VariableReadRecorder(keras.StatelessScope):
    """Records the first read of one of the model's variables, and the reading layer's name."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self._name, self._layers = model.name, {id(layer) for _, layer in walk(model)}
        self._weights = {id(weight) for weight in model.weights}
        self._by_storage = {id(x.value): x for x in model.weights if sources.is_twin(model)}
        self.found: tuple[Any, str] | None = None

    @contextmanager
    def watching_tensorflow(self) -> Iterator[None]:
        """Also record the reads of a Keras 2 model, whose layers know nothing of this scope."""
        if not self._by_storage:
            yield
            return
        with importlib.import_module("tensorflow").GradientTape() as tape:
            yield
        for variable in tape.watched_variables():
            if id(variable) in self._by_storage:
                self.found = self.found or (self._by_storage[id(variable)], self._name)

    def get_current_value(self, variable: Any) -> Any:
        if id(variable) in self._weights and self.found is None:
            callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
            copies = (
                x for x in callers if isinstance(x, keras.Layer) and id(x) not in self._layers
            )
            self.found = variable, next((layer.name for layer in copies), self._name)
        return super().get_current_value(variable)
