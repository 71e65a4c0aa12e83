"""Wraps every private API of `tf_keras` and TensorFlow's checkpoints that Eightfold needs."""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import tensorflow as tf
import tf_keras
from tf_keras.protobuf import saved_metadata_pb2
from tf_keras.src.engine import base_layer_utils, keras_tensor, node
from tf_keras.src.mixed_precision import autocast_variable
from tf_keras.src.saving.legacy.saved_model import json_utils

COPIED_PARTS = (tf.Module, node.Node, keras_tensor.KerasTensor)
"""The types that make up a model, and that a copy must not share with the original."""
OPTIMIZERS = (tf_keras.optimizers.Optimizer, tf_keras.optimizers.legacy.Optimizer)
IN_FLOAT32 = {
    "_dtype_policy": tf_keras.mixed_precision.Policy("float32"),
    "_compute_dtype_object": tf.float32,
}
"""The attributes that make a layer compute in float32."""

_TRACKING = tf.__internal__.tracking
_RUN_TIME_STATE: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(("train_function", "test_function", "predict_function"), lambda: None),
    **dict.fromkeys(("train_tf_function", "compiled_loss", "compiled_metrics"), lambda: None),
    **dict.fromkeys(("history", "_compile_config", "_steps_per_execution"), lambda: None),
    **dict.fromkeys(("_checkpoint", "_compiled_trainable_state", "_training_state"), lambda: None),
    "_is_compiled": bool,
    "_outbound_nodes_value": list,
    "_thread_local": threading.local,
    "_metrics_lock": threading.Lock,
}


def is_being_called(layer: Any) -> bool:
    """Whether this thread is inside the `__call__` of `layer`, and of none of its sublayers."""
    return base_layer_utils.call_context().layer is layer


def is_training() -> bool:
    flag = base_layer_utils.call_context().training
    return not tf.is_tensor(flag) and bool(flag)


def with_autograph(layer: Any, call: Any) -> Any:
    """`call`, with Python's control flow converted wherever Keras would convert the layer's."""
    if tf.executing_eagerly() or not layer._should_use_autograph():
        return call
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(call, autograph.control_status_ctx())


def argument_names(layer: Any) -> list[str]:
    return list(layer._call_spec.arg_names)


def forget_losses(model: Any) -> None:
    """Drop the losses of the last call, which may be tensors of a graph that is gone."""
    model._clear_losses()


def own_variables(layer: Any) -> list[Any]:
    own = (*layer._trainable_weights, *layer._non_trainable_weights)
    return [variable for variable in own if isinstance(variable, tf.Variable)]


def in_full_precision(variable: Any) -> Any:
    """The variable without the wrapper that casts it under mixed precision."""
    return (
        variable._variable if isinstance(variable, autocast_variable.AutoCastVariable) else variable
    )


def build_shapes(layer: Any) -> list[Any]:
    """The shapes that a layer was built for, one for each argument of its twin's `build`."""
    if isinstance(layer, tf_keras.layers.MultiHeadAttention):
        return [tuple(x) for x in (layer._query_shape, layer._value_shape, layer._key_shape)]
    shape = (layer.get_build_config() or {}).get("input_shape")
    if isinstance(layer, tf_keras.layers.RNN) and isinstance(shape, list):
        return shape[:1]  # The others are the shapes of its initial state.
    return [shape]


def add_weight(model: Any, name: str, variable: Any, is_listed: bool) -> None:
    """Have a model save a variable. If it `is_listed`, it is among the model's `weights`."""
    model._track_trackable(variable, name, overwrite=True)
    if is_listed:
        owner = model._trainable_weights if variable.trainable else model._non_trainable_weights
        owner.append(variable)


@contextmanager
def weights_hidden(model: Any, prefix: str) -> Iterator[None]:
    """Have the model list none of its own weights whose names start with `prefix`."""
    before = {name: vars(model)[name] for name in ("_trainable_weights", "_non_trainable_weights")}
    for name, weights in before.items():
        vars(model)[name] = [weight for weight in weights if not weight.name.startswith(prefix)]
    try:
        yield
    finally:
        vars(model).update(before)


def metadata_of_root(serialized: bytes) -> str:
    """The JSON that a SavedModel's `keras_metadata.pb` holds of the whole model."""
    nodes = saved_metadata_pb2.SavedMetadata.FromString(serialized).nodes
    return str(next(each.metadata for each in nodes if each.node_path == "root"))


def with_tuples(text: str) -> Any:
    """A config from JSON, as `from_config` takes it."""
    return json_utils.decode(text)


def copy_variable(variable: Any, copy: Callable[[Any], Any]) -> Any:
    if (inner := in_full_precision(variable)) is not variable:
        return autocast_variable.create_autocast_variable(copy(inner))
    kept = ("trainable", "constraint", "synchronization", "aggregation")
    options = {name: getattr(variable, name) for name in kept}
    return tf.Variable(variable.numpy(), name=variable.name.rpartition(":")[0], **options)


def is_tracked_container(item: Any) -> bool:
    return isinstance(item, _TRACKING.Trackable) and isinstance(item, list | tuple | dict)


def tracked(container: Any) -> Any:
    return _TRACKING.wrap(container)


def state_to_copy(state: dict[str, Any]) -> dict[str, Any]:
    """A part's attributes as they were before it was compiled and run."""
    state = state | {name: _RUN_TIME_STATE[name]() for name in state.keys() & _RUN_TIME_STATE}
    return {name: x for name, x in state.items() if name != "_obj_reference_counts_dict"}


def saved_children(part: Any) -> dict[str, Any]:
    """The objects that a checkpoint saves with `part`, by name."""
    return dict(vars(part).get("_self_unconditional_dependency_names", {}))


def relink(part: Any, clone: Any, copy: Callable[[Any], Any]) -> None:
    """Redo in a finished copy all that Keras and TensorFlow key by an object's identity."""
    for name, child in saved_children(part).items():
        if copy(child) is not None:
            clone._track_trackable(copy(child), name, overwrite=True)
    for child, count in vars(part).get("_obj_reference_counts_dict", {}).items():
        if isinstance(child, _TRACKING.Trackable):
            clone._obj_reference_counts[copy(child)] = count
    if isinstance(clone, node.Node):
        ids = [str(id(tensor)) for tensor in clone._keras_inputs]
        positions = [position for _, position in clone._keras_inputs_ids_and_indices]
        clone._keras_inputs_ids_and_indices = list(zip(ids, positions, strict=True))
        clone.flat_input_ids = ids
        clone.flat_output_ids = [str(id(tensor)) for tensor in tf.nest.flatten(clone.outputs)]
    elif isinstance(clone, tf_keras.Model):
        strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
        checkpoint = tf.train.Checkpoint(root=weakref.ref(clone))
        vars(clone).update(_checkpoint=checkpoint, _distribution_strategy=strategy)
        clone._reset_compile_cache()
        if clone._is_graph_network:
            _TRACKING.no_automatic_dependency_tracking(type(clone)._compute_tensor_usage_count)(
                clone
            )


class OpaqueInSavedModels:
    """Keeps `load_model` from rebuilding a Functional model from its layers, and so in float.

    Where the model's own class is unknown, it then loads the saved TensorFlow graph.
    """

    @property
    def _tracking_metadata(self) -> str:
        metadata = json_utils.decode(super()._tracking_metadata)  # type: ignore[misc]
        return str(json_utils.Encoder().encode(metadata | {"is_graph_network": False}))
