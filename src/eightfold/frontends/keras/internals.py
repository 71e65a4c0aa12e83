"""Wraps every private Keras API that Eightfold needs.

No other module imports `keras.src`, touches a private attribute of a Keras object, or depends on
the version of Keras, except `keras2/internals.py` and `keras2/sources.py`, which do the same for
`tf_keras`. The functions here that read a model's structure take the models of both.
"""

import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from copy import deepcopy
from pathlib import Path
from typing import Any

import keras
from keras.src import backend
from keras.src.backend.common import AutocastScope, dtypes, global_state
from keras.src.backend.common.masking import get_keras_mask, set_keras_mask
from keras.src.backend.common.stateless_scope import get_stateless_scope
from keras.src.backend.common.variables import Variable
from keras.src.models.functional import Functional
from keras.src.ops.node import Node
from keras.src.ops.symbolic_arguments import SymbolicArguments
from keras.src.saving.serialization_lib import SafeModeScope
from keras.src.utils import naming, python_utils
from keras.src.utils.tracking import Tracker

from eightfold.frontends.keras.keras2 import sources

__all__ = ["Functional", "get_keras_mask", "set_keras_mask"]

STATEFUL_PARTS = (
    *(keras.Operation, keras.Metric, keras.random.SeedGenerator, keras.KerasTensor),
    *(Node, SymbolicArguments, Tracker),
)
"""The types that make up a model, and that a copy must not share with the original."""

_COMPILED_PARTS = ("_compile_loss", "_compile_metrics", "_loss_tracker")
_RUN_TIME_STATE: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(("train_function", "test_function", "predict_function"), lambda: None),
    **dict.fromkeys(("history", "loss", "_jax_state", "_compile_config"), lambda: None),
    **dict.fromkeys(("_outbound_nodes", "_losses", "_losses_override"), list),
    "_loss_ids": set,
    "compiled": bool,
}
# TensorFlow's tracking attributes, by full name: keras-hub's own share the `_self_` prefix.
_TRACKABLE_STATE = {
    f"_self_{name}"
    for name in (
        *("setattr_tracking", "update_uid", "name_based_restores", "saveable_object_factories"),
        *("unconditional_checkpoint_dependencies", "unconditional_dependency_names"),
        *("unconditional_deferred_dependencies",),
    )
}
_DEFERRED_BUILDS = "serialization_deferred_build_state"  # Keras has this key since 3.16.
_LIBRARIES = "eightfold jax jaxlib keras numpy optree tensorflow tf_keras torch".split()
_FLOAT32 = keras.DTypePolicy("float32")
_patch_lock = threading.RLock()


def children_of(operation: Any) -> list[Any]:
    """An operation's direct sublayers and operations, in an order that survives saving."""
    if isinstance(operation, Functional):
        return [op for op in operation.operations if not isinstance(op, keras.layers.InputLayer)]
    if isinstance(operation, keras.Model):
        return list(operation.layers)
    if isinstance(operation, keras.Layer) or sources.is_keras2(operation):
        layers = operation._flatten_layers(include_self=False, recursive=False)
        return [layer for layer in layers if type(layer).__name__ != "InputLayer"]
    return []


def graph_of(model: Any) -> Any:
    """The Functional model that holds the inputs and outputs, if there is one."""
    if sources.is_keras2(source := model and sources.source_of(model)):
        return source if sources.is_functional(source) else None
    if isinstance(model, keras.Sequential):
        return model._functional
    return model if isinstance(model, Functional) else None


def calls_of(functional: Any) -> list[tuple[Any, list[Any], list[Any]]]:
    """The graph's calls in the order in which they run: each operation, its inputs and outputs."""
    by_depth = functional._nodes_by_depth
    nodes = (node for depth in sorted(by_depth, reverse=True) for node in by_depth[depth])
    if sources.is_keras2(functional):
        return [sources.call_of(node) for node in nodes]
    return [(node.operation, node.input_tensors, node.outputs) for node in nodes]


def is_built_in(part: Any) -> bool:
    """Whether a class or a function is Keras's own."""
    return bool(part.__module__.startswith(("keras.", "tf_keras.")))


def has_built_in_call(layer: Any) -> bool:
    return is_built_in(type(layer).call)


def computes_layers(module: str) -> bool:
    """Whether a Keras module holds layers' computations, rather than call dispatch."""
    plumbing = ("keras.src.layers.layer", "keras.src.layers.input_spec")
    computing = ("keras.src.layers.", "keras.src.applications.", "keras.src.ops.image")
    return module.startswith(computing) and module not in plumbing


def is_of_a_library(definition: Any) -> bool:
    """Whether a class or a function comes from Python, a framework or us, and not from the user."""
    package = str(definition.__module__).partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


def is_plain_object(item: Any) -> bool:
    """Whether `item` is an instance of a user's class, with its state in its attributes."""
    is_users = hasattr(item, "__dict__") and not is_of_a_library(type(item))
    return isinstance(item, types.SimpleNamespace) or (is_users and not isinstance(item, type))


def may_change_in_a_call(item: Any) -> bool:
    return (
        isinstance(item, keras.Layer | Tracker) or sources.is_keras2(item) or is_plain_object(item)
    )


def layers_in(model: Any) -> list[Any]:
    return list(model._flatten_layers())


def is_torch_module(item: Any) -> bool:
    return keras.backend.backend() == "torch" and isinstance(item, sys.modules["torch"].nn.Module)


def copy_torch_module(module: Any, variables: list[Any], copy_of: Callable[[Any], Any]) -> Any:
    """Deep-copy a wrapped PyTorch module, using the copies of its Keras variables."""
    own = {id(parameter) for parameter in module.parameters()}
    copies = {id(x._value): copy_of(x)._value for x in variables if id(x._value) in own}
    return deepcopy(module, copies)


def active_stateless_scope() -> Any:
    return get_stateless_scope()


def stateless_scope() -> Any:
    """The active StatelessScope, or else a new one, to capture assignments to variables."""
    scope = get_stateless_scope()
    return keras.StatelessScope() if scope is None else nullcontext(scope)


def is_exported(function: Any) -> bool:
    """Whether a function belongs to Keras's public API."""
    return hasattr(function, "_api_export_path")


def unpickler() -> Any:
    return keras.Model._unpickle_model


def is_torch_optimizer(config: Any) -> bool:
    return isinstance(config, dict) and ".backend.torch." in str(config.get("module"))


def copy_tracker(container: Any, clone: Any, copy: Callable[[Any], Any]) -> None:
    """Give a copied list or dict the copy of the Keras tracker that the original reports to."""
    if hasattr(container, "tracker"):
        clone.tracker = copy(container.tracker)


def declared_inputs(functional: Any) -> Any:
    if sources.is_keras2(functional):
        return sources.declared_inputs(functional)
    return functional._inputs_struct


def built_shapes(model: Any) -> Any:
    """The input shapes that a subclassed model was built for, if it takes one argument."""
    if sources.is_twin(model):
        return sources.built_shapes(sources.source_of(model))
    shapes = list((model._build_shapes_dict or {}).values())
    return shapes[0] if len(shapes) == 1 else None


def input_name(tensor: Any) -> str:
    return sources.users_name(tensor._keras_history.operation)


def training_flag() -> bool | None:
    """The `training` flag of the call in progress, even if `call` has no such argument."""
    context = global_state.get_global_attribute("current_call_ctx")
    return None if context is None else context.get_value("training")


def accept_as_length(cls: type) -> None:
    """Let Keras accept the int-like `cls` in a shape. Older versions look it up in a table."""
    dtypes.PYTHON_DTYPES_MAP.setdefault(cls, dtypes.PYTHON_DTYPES_MAP[int])


def load_model(path: Path, custom_objects: Any, compile: bool, safe_mode: bool) -> Any:
    """Load a model. Before 3.11.3, an `.h5` file obeys `safe_mode` only through the scope."""
    with SafeModeScope(safe_mode) if path.suffix in (".h5", ".hdf5") else nullcontext():
        return keras.saving.load_model(path, custom_objects, compile=compile, safe_mode=safe_mode)


def function_from_bytecode(stored: Any, namespace: Mapping[str, Any]) -> Any:
    """The function of a saved Lambda layer, with `namespace` as its globals."""
    return python_utils.func_load(stored, globs=namespace)


def snake_case(class_name: str) -> str:
    return str(naming.to_snake_case(class_name))


def own_weights(layer: Any) -> list[Any]:
    """The variables that a layer has itself, without those of its sublayers."""
    return [*layer._trainable_variables, *layer._non_trainable_variables]


def share_storage(variable: Any, tensorflow_variable: Any) -> None:
    """Make a variable of the TensorFlow backend read and write an existing `tf.Variable`."""
    variable._value = tensorflow_variable


def set_trainable_flag(layer: Any, trainable: bool) -> None:
    """Set a layer's flag alone, where Keras's setter would change its variables too."""
    vars(layer)["_trainable"] = trainable


@contextmanager
def variables_checked(check: Callable[[tuple[int, ...]], None]) -> Iterator[None]:
    """Pass the shape of each variable that this thread makes to `check`, before it takes memory."""
    thread = threading.get_ident()

    def validate(variable: Any, shape: Any) -> Any:
        shape = original(variable, shape)
        if threading.get_ident() == thread:
            check(shape)
        return shape

    with _patch_lock:
        original, Variable._validate_shape = Variable._validate_shape, validate
        try:
            yield
        finally:
            Variable._validate_shape = original


def is_saving_as_h5() -> bool:
    return bool(global_state.get_global_attribute("use_legacy_config"))


def compute_in_float32(layer: Any) -> None:
    if isinstance(layer, keras.Layer) and layer.compute_dtype in ("float16", "bfloat16"):
        vars(layer)["_dtype_policy"] = _FLOAT32


def full_precision() -> Any:
    """A scope in which variables read as they are stored, whatever the layer's policy."""
    return AutocastScope(None)


def stand_in_for(layer: Any, attributes: Mapping[str, Any], cls: type | None = None) -> Any:
    """A shallow clone of `layer` with some attributes replaced, to run its `call` on."""
    clone: Any = object.__new__(cls or type(layer))
    vars(clone).update(vars(layer) | attributes)
    return clone


def attributes_of(layer: Any) -> dict[str, Any]:
    """A layer's attributes, including the sublayers that PyTorch keeps in `_modules`."""
    return {**vars(layer).get("_modules", {}), **vars(layer)}


def weight_at(layer: Any, path: str) -> Any:
    """The variable at a dotted attribute path; with LoRA, the merged float32 weights."""
    *parents, name = path.split(".")
    holder = functools.reduce(getattr, parents, layer)
    if not _has_lora(holder, name):
        return vars(holder)[name]
    with full_precision():
        return getattr(stand_in_for(holder, {"_dtype_policy": _FLOAT32}), name.lstrip("_"))


def with_weights(layer: Any, weights: Mapping[str, Any]) -> dict[str, Any]:
    """The attribute overrides that make a clone of `layer` use `weights`, keyed by path."""
    attributes: dict[str, Any] = {}
    for path, tensor in weights.items():
        name, _, rest = path.partition(".")
        if rest:
            inner = attributes.get(name, getattr(layer, name))
            tensor = stand_in_for(inner, with_weights(inner, {rest: tensor}))
        elif _has_lora(layer, name):
            attributes["lora_enabled"] = False
            if layer.compute_dtype != "float32":
                tensor = keras.ops.cast(tensor, layer.compute_dtype)
        attributes[name] = tensor
    return attributes


def _has_lora(layer: Any, name: str) -> bool:
    return name in ("_kernel", "_embeddings") and bool(vars(layer).get("lora_enabled"))


def without_sublayer(model: Any, attribute: str, cls: type) -> Any:
    """A shallow clone of `model`, of class `cls`, that does not list one of its sublayers."""
    sublayer = getattr(model, attribute)
    return stand_in_for(model, {"_layers": [x for x in model._layers if x is not sublayer]}, cls)


def attach_sublayer(model: Any, attribute: str, layer: Any) -> None:
    """Give a built model one more sublayer."""
    was_locked = model._tracker.locked
    model._tracker.unlock()
    setattr(model, attribute, layer)
    model._tracker.locked = was_locked
    if not any(known is layer for known in model._layers):  # Sequential keeps a list of its own.
        vars(model)["_layers"] = [*model._layers, layer]


def deserialize_and_build(config: Any, custom_objects: Any) -> Any:
    """Deserialize and build at once. Inside a `from_config`, Keras would defer the build."""
    outer = global_state.get_global_attribute(_DEFERRED_BUILDS)
    global_state.set_global_attribute(_DEFERRED_BUILDS, None)
    try:
        return keras.saving.deserialize_keras_object(config, custom_objects)
    finally:
        global_state.set_global_attribute(_DEFERRED_BUILDS, outer)


def redirect_attention(clone: Any, attend: Callable[..., Any]) -> None:
    """Route a cloned attention layer's core through `attend(scale, own, arguments)`.

    `own` is the layer's own core with no scaling, or `None` where that is one fused operation.
    Its first argument is a function that it applies to the probabilities.
    """
    method = type(clone)._compute_attention
    scale_name = next(name for name in vars(clone) if name.startswith("_inverse_sqrt_"))

    def compute(*args: Any, **kwargs: Any) -> Any:
        bound = inspect.signature(method).bind(clone, *args, **kwargs).arguments
        arguments = {name: value for name, value in bound.items() if name != "self"}
        is_fused = len(arguments["query"].shape) == 4 and not (
            clone.dropout
            or arguments.get("return_attention_scores")
            or getattr(clone, "_return_attention_scores", False)
        )

        def own(tap: Callable[[Any], Any], **given: Any) -> Any:
            def softmax(*args: Any, **kwargs: Any) -> Any:
                return tap(clone._masked_softmax(*args, **kwargs))

            unscaled = stand_in_for(clone, {scale_name: 1.0, "_masked_softmax": softmax})
            return method(unscaled, **given)

        return attend(getattr(clone, scale_name), None if is_fused else own, arguments)

    if is_built_in(method):
        vars(clone)["_compute_attention"] = compute


def compiled_parts(operation: Any) -> list[Any]:
    """The losses and metrics that `compile` added to a model, which a copy omits."""
    return [part for name in _COMPILED_PARTS if (part := vars(operation).get(name)) is not None]


def state_to_copy(part: Any) -> dict[str, Any]:
    """The attributes of a model's part, as they were before it was compiled and run."""
    state = {name: value for name, value in vars(part).items() if name not in _TRACKABLE_STATE}
    if isinstance(part, keras.Operation):
        is_model = isinstance(part, keras.Model)
        for name in state.keys() & _RUN_TIME_STATE.keys():
            if is_model or name.startswith("_"):
                state[name] = _RUN_TIME_STATE[name]()
        state.pop("_torch_params", None)
        if "_modules" in state:
            state["_modules"] = {k: v for k, v in state["_modules"].items() if k != "_torch_params"}
    return state


def remap_object_ids(clone: Any, new_id: Callable[[int], int]) -> None:
    """Update the object ids in a copied Keras tracker or graph to those of the copies."""
    if isinstance(clone, Tracker):
        clone.stored_ids = {kind: set(map(new_id, ids)) for kind, ids in clone.stored_ids.items()}
    elif isinstance(clone, keras.Function):
        keys = (key.partition("_") for key in clone._nodes)
        vars(clone)["_nodes"] = {f"{new_id(int(old))}_{rest}" for old, _, rest in keys}


def register_with_backend(clone: Any, original: Any) -> None:
    """Register a copied layer's variables and sublayers with TensorFlow or PyTorch."""
    if keras.backend.backend() == "torch" and clone.built:
        clone._track_variables()
    for name in vars(original).get("_self_unconditional_dependency_names", ()):
        if vars(clone).get(name) is not None:
            super(keras.Layer, clone).__setattr__(name, vars(clone)[name])


def unwrapped(container: Any) -> Any:
    """A list, tuple or dict without the wrapper that TensorFlow puts around a layer's."""
    if type(container).__name__ == "ListWrapper":
        return unwrapped(container._storage)
    return getattr(container, "__wrapped__", container)


def copy_variable(variable: Any) -> Any:
    options = {
        name: getattr(variable, name) for name in ("dtype", "trainable", "aggregation", "name")
    }
    value = keras.ops.convert_to_numpy(variable).copy()
    clone = keras.Variable(value, shape=variable.shape, autocast=variable._autocast, **options)
    clone._path, clone._overwrite_with_gradient = variable.path, variable.overwrite_with_gradient
    clone.regularizer, clone.constraint = variable.regularizer, variable.constraint
    return clone


@contextmanager
def backend_redirected(redirect: Callable[[str, Any, Any, Any], Any]) -> Iterator[None]:
    """Send this thread's backend operations to `redirect(name, original, args, kwargs)`.

    Built-in layers call the backend directly, and so does `keras.ops`, so no operation is missed.
    """
    thread = threading.get_ident()

    def redirected(name: str, original: Any) -> Any:
        @functools.wraps(original)
        def call(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() != thread:
                return original(*args, **kwargs)
            return redirect(name, original, args, kwargs)

        return call

    with _patch_lock:
        originals = list(_backend_functions())
        try:
            for owner, attribute, name, _ in originals:
                patch = redirected(name, getattr(owner, attribute))
                setattr(owner, attribute, staticmethod(patch) if attribute == "call_fn" else patch)
            yield
        finally:
            for owner, attribute, _, function in originals:
                setattr(owner, attribute, function)


def _backend_functions() -> Iterator[tuple[Any, str, str, Any]]:
    """Each place that holds a backend operation: owner, attribute, the operation's name, value."""
    groups = ("core", "numpy", "nn", "math", "image", "linalg")
    package, names = f"keras.src.backend.{keras.backend.backend()}", {}
    # Before 3.16 the operations are in the backend's package, and re-exported by `backend`.
    roots = [backend.ops] if hasattr(backend, "ops") else [backend, sys.modules[package]]
    for module in (*roots, backend.random, *(getattr(roots[0], group) for group in groups)):
        for name, function in vars(module).items():
            is_public = inspect.isfunction(function) and not name.startswith("_")
            if is_public and function.__module__.startswith(package):
                names[function] = name
                yield module, name, name, function
    classes = [keras.Operation]
    for cls in classes:  # Some operation classes keep their own reference to the function.
        classes += [subclass for subclass in cls.__subclasses__() if subclass is not keras.Layer]
        if "call_fn" in vars(cls) and cls.call_fn in names:
            yield cls, "call_fn", names[cls.call_fn], vars(cls)["call_fn"]
    variable = next(cls for cls in keras.Variable.__mro__ if "__getitem__" in vars(cls))
    yield variable, "__getitem__", "__getitem__", variable.__getitem__
