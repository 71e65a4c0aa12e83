"""Recognizes the layers of Keras 2 and their twins, and reads a Keras 2 model's structure.

The whole front end asks these questions of any model, so this module must not import TensorFlow.
"""

import sys
from typing import Any

import keras

ORIGIN = "_origin"
"""The attribute in which the twin of a Keras 2 layer keeps that layer."""
SLASH = "_-_"
"""Stands for a slash in the name of a Keras 2 layer, since Keras 3 refuses slashes."""


def users_name(operation: Any) -> str:
    return str(operation.name).replace(SLASH, "/")


def is_keras2(item: Any) -> bool:
    """Whether `item` is a layer or a model of `tf_keras`."""
    tf_keras = sys.modules.get("tf_keras")
    return tf_keras is not None and isinstance(item, tf_keras.layers.Layer)


def is_twin(operation: Any) -> bool:
    return ORIGIN in vars(operation)


def source_of(operation: Any) -> Any:
    """The Keras 2 layer that `operation` is the twin of, or else `operation` itself."""
    return vars(operation)[ORIGIN].layer if is_twin(operation) else operation


def twin_behind(model: Any) -> Any:
    """The twin that holds a Keras 2 QAT model's quantizers, or else `model` itself."""
    return model._hook.twin if hasattr(model, "_hook") else model


class CallbackOfKeras2:
    """The methods that Keras 2 needs of a callback with no work to do for each batch."""

    def _implements_train_batch_hooks(self) -> bool:
        return False

    _implements_test_batch_hooks = _implements_predict_batch_hooks = _implements_train_batch_hooks


def is_functional(model: Any) -> bool:
    return bool(getattr(model, "_is_graph_network", False))


def call_of(node: Any) -> tuple[Any, list[Any], list[Any]]:
    """The layer of a Functional model's node, its inputs and its outputs."""
    return node.layer, node.keras_inputs, keras.tree.flatten(node.outputs)


def declared_inputs(functional: Any) -> Any:
    """A Functional model's inputs, in their own structure, as tensors of Keras 3."""
    # A Sequential model without an Input has only noted the batch size of its first call.
    has_own_batch = getattr(functional, "_has_explicit_input_shape", True)

    def declared(tensor: Any) -> Any:
        shape = (tensor.shape[0] if has_own_batch else None, *tensor.shape[1:])
        name = tensor._keras_history.layer.name.replace("/", SLASH)
        return keras.Input(batch_shape=shape, dtype=tensor.dtype.name, name=name)

    return keras.tree.map_structure(declared, functional._nested_inputs)


def built_shapes(model: Any) -> Any:
    """The input shapes that a subclassed model was built for, if it takes one argument."""
    specs, _ = model.save_spec() or ([None], None)
    shapes = keras.tree.map_structure(lambda x: x and x.shape.rank and tuple(x.shape), specs)
    return shapes[0] if len(shapes) == 1 else None
