"""Copies a twin together with its Keras 2 model, object by object."""

import types
from typing import Any

import keras
import tensorflow as tf

from eightfold.frontends.keras import internals
from eightfold.frontends.keras.copying import Copier
from eightfold.frontends.keras.keras2 import internals as keras2, sources
from eightfold.frontends.keras.keras2.twins import Origin


class TwinCopier(Copier):
    """A twin that shares its weights also shares its Keras 2 model."""

    def __init__(self, model: Any, share_weights: bool) -> None:
        super().__init__(model, share_weights)
        source = sources.source_of(model)
        self._parts |= {id(part) for part in (*internals.layers_in(source), *source.weights)}

    def _make_copy(self, item: Any) -> Any:
        if isinstance(item, (tf.Variable, *keras2.COPIED_PARTS)):
            if self._share_weights:
                return item
            if isinstance(item, tf.Variable):
                return keras2.copy_variable(item, self.copy)
            return self._defer(item, object.__new__(type(item)))
        if isinstance(item, keras2.OPTIMIZERS):
            return None
        if keras2.is_tracked_container(item):
            return keras2.tracked(self._copy_container(item))
        return super()._make_copy(item)

    def _state_of(self, item: Any) -> dict[str, Any]:
        state = super()._state_of(item)
        if isinstance(item, Origin) and not (self._share_weights or item.instance_call):
            # A class's `call` may refer to the original model, through a global or a closure.
            if self.reaches_model(call := type(item.layer).call):
                state["instance_call"] = types.MethodType(call, item.layer)
        elif isinstance(item, keras2.COPIED_PARTS):
            self.copy(keras2.saved_children(item))
            return keras2.state_to_copy(state)
        return state

    def _link(self, item: Any, clone: Any) -> None:
        super()._link(item, clone)
        if clone is not item and isinstance(item, keras2.COPIED_PARTS):
            keras2.relink(item, clone, self._copy_of)
        elif isinstance(item, keras.Variable) and id(item.value) in self._copies:
            internals.share_storage(clone, self._copy_of(item.value))

    def _copy_of(self, item: Any) -> Any:
        return self._copies.get(id(item), (item, item))[1]
