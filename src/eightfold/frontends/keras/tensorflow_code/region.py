"""Constant-folds a few ops of a TensorFlow graph, or converts them with tf2onnx."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import keras
import numpy as np
import onnx
import onnx_ir as ir
import tensorflow as tf

from eightfold.errors import listing
from eightfold.frontends.keras.tensor import (
    LARGEST_SETTING,
    OPSET,
    Builder,
    Tensor,
    Untraceable,
    as_array,
    symbolic_shape,
)
from eightfold.frontends.keras.tensorflow_code import sizes
from eightfold.frontends.keras.tensorflow_code.groups import Group, is_plain
from eightfold.frontends.saved_model import convert_function, foreign_operators

_RANDOM = ("Random", "Multinomial", "TruncatedNormal")


class Region:
    """The TensorFlow ops that compute `tensor`, runnable apart from the rest of their graph."""

    def __init__(
        self, tensor: Any, group: Group, values: Mapping[str, Any], builder: Builder
    ) -> None:
        self._tensor, self._values, self._builder = tensor, values, builder
        self._operations = group.operations
        self._inputs = list({x.name: x for x in group.inputs}.values())
        self._outputs = [x for x in tensor.op.outputs if x is tensor or is_plain(x)]
        self._types = sorted({op.type for op in self._operations})

    @cached_property
    def _varying(self) -> list[Any]:
        return [x for x in self._inputs if sizes.varies(self._values[x.name])]

    @property
    def is_constant(self) -> bool:
        return not self._varying and not self._has_random_ops

    @property
    def _has_random_ops(self) -> bool:
        """Whether the ops draw random numbers. A fixed stateless draw counts as a constant."""
        draws = [name for name in self._types if any(word in name for word in _RANDOM)]
        return any(self._varying or not name.startswith("Stateless") for name in draws)

    def computed(self) -> dict[str, Any]:
        self._refuse_unsupported_values()
        return {x.name: y for x, y in zip(self._outputs, self._run(0), strict=True)}

    def with_known_values(self, results: dict[str, Any]) -> dict[str, Any]:
        """Attach values to small results computed only from sizes, for use in later shapes."""
        new = {name: x for name, x in results.items() if isinstance(x, Tensor) and not x.known}
        is_small = all(
            np.prod(x.shape_at(i)) <= LARGEST_SETTING for x in new.values() for i in (0, 1)
        )
        if not new or not is_small or self._has_random_ops or len(results) != len(self._outputs):
            return results
        given = (self._values.get(x.name) for x in self._inputs)
        if any(x is None or (isinstance(x, Tensor) and not x.known) for x in given):
            return results
        for x, first, second in zip(self._outputs, self._run(0), self._run(1), strict=True):
            if x.name in new and new[x.name].is_plain:
                results[x.name] = new[x.name].knowing(as_array(first), as_array(second))
        return results

    def converted(self) -> dict[str, Tensor]:
        """Add the nodes that tf2onnx makes of the operations, and return their results."""
        self._refuse_unsupported_values()
        first, second = self._run(0), self._run(1)
        shapes = [(a.shape, b.shape) for a, b in zip(first, second, strict=True)]
        if self._has_random_ops:
            results = [self._builder.draw(a, b) for a, b in zip(first, second, strict=True)]
        elif any(a.shape != b.shape for a, b in zip(first, self._run(0, zeros=True), strict=True)):
            raise Untraceable(f"the shape of its {self._names} depends on the values of a tensor")
        else:
            results = []
            for value, array, pair in zip(self._splice_tf2onnx_nodes(), first, shapes, strict=True):
                value.dtype = ir.DataType.from_numpy(array.dtype)
                value.shape = symbolic_shape(*pair)
                results.append(keras.ops.cast(Tensor(self._builder, value, pair), array.dtype.name))
        return {x.name: result for x, result in zip(self._outputs, results, strict=True)}

    @property
    def _names(self) -> str:
        return listing(self._types)

    def _refuse_unsupported_values(self) -> None:
        if any("PyFunc" in name for name in self._types):
            raise Untraceable("it hands a tensor to Python or NumPy, through a py_function")
        if any(x.dtype == tf.string for op in self._operations for x in op.outputs):
            raise Untraceable("it computes with string tensors")
        if not is_plain(self._tensor):
            raise Untraceable(f"it passes on a tensor of the type {self._tensor.dtype.name}")

    def _call(self, *varying: Any) -> list[Any]:
        """Import the ops into the default graph, fed by `varying` and the constant inputs."""
        given = {x.name: y for x, y in zip(self._varying, varying, strict=True)}
        for x in self._inputs:
            if x.name not in given:
                given[x.name] = _to_tf_constant(self._values[x.name], x.dtype)
        definition = tf.compat.v1.GraphDef()
        definition.versions.CopyFrom(self._tensor.graph.graph_def_versions)
        renamed = {x.name: f"given_{index}" for index, x in enumerate(self._inputs)}
        for x in self._inputs:
            node = definition.node.add(name=renamed[x.name], op="Placeholder")
            node.attr["dtype"].type = x.dtype.as_datatype_enum
        for op in self._operations:
            node = definition.node.add()
            node.CopyFrom(op.node_def)
            node.input[:] = [renamed.get(x.name, x.name) for x in op.inputs]
            node.attr.pop("_class", None)  # Colocation refers to ops outside this region.
            if any(x.HasField("func") or x.list.func for x in node.attr.values()):
                definition.library.CopyFrom(op.graph.as_graph_def().library)
        inputs = {renamed[name]: x for name, x in given.items()}
        return list(tf.import_graph_def(definition, inputs, [x.name for x in self._outputs]))

    @cached_property
    def _function(self) -> Any:
        return tf.function(self._call, input_signature=self._specs, autograph=False)

    @property
    def _specs(self) -> list[Any]:
        stand_ins = (self._values[x.name] for x in self._varying)
        shapes = (symbolic_shape(*(_sample(x, i).shape for i in (0, 1))) for x in stand_ins)
        return [
            tf.TensorSpec([n if isinstance(n, int) else None for n in shape], x.dtype, f"given{i}")
            for i, (x, shape) in enumerate(zip(self._varying, shapes, strict=True))
        ]

    def _run(self, sample: int, zeros: bool = False) -> list[Any]:
        arrays = [
            _sample(self._values[x.name], sample, zeros).astype(x.dtype.as_numpy_dtype)
            for x in self._varying
        ]
        return [np.asarray(y) for y in self._function.get_concrete_function()(*arrays)]

    def _splice_tf2onnx_nodes(self) -> list[ir.Value]:
        """Move tf2onnx's nodes into the trace. Returns their outputs."""
        failure = f"tf2onnx cannot convert TensorFlow's {self._names}"
        proto = convert_function(self._function, self._specs, OPSET, Untraceable(failure))
        model = ir.from_proto(onnx.shape_inference.infer_shapes(proto))
        if foreign := foreign_operators(model):
            raise Untraceable(f"tf2onnx cannot convert TensorFlow's {listing(foreign)}")
        graph = model.graph
        for inner in graph.inputs:
            x = self._varying[int(str(inner.name).removeprefix("given"))]
            given = self._values[x.name]
            given = sizes.as_tensor(given, x.dtype.name) if sizes.are_sizes(given) else given
            if given.dtype != x.dtype.name:
                given = given.onnx("Cast", to=inner.dtype)
            if given.dtype == "float32" and any(graph.subgraphs()):
                # ONNX Runtime aborts if a body reads a transposed or reshaped quantized tensor.
                given = given.onnx("Sum")
            inner.replace_all_uses_with(given.plain().value)
        _assign_unique_names(graph, f"tf{len(self._builder.nodes)}")
        for inner in graph.initializers.values():
            assert inner.const_value is not None
            inner.replace_all_uses_with(self._builder.stored(inner.const_value.numpy()).value)
        nodes, outputs = list(graph), list(graph.outputs)
        graph.outputs.clear()
        graph.remove(nodes)
        self._builder.nodes += nodes
        return outputs


def _assign_unique_names(graph: ir.Graph, stem: str) -> None:
    """Give tf2onnx's nodes, values and subgraphs stable names, unique across conversions."""
    bodies, nodes = list(graph.subgraphs()), list(graph.all_nodes())
    values = [x for body in bodies for x in (*body.inputs, *body.initializers.values())]
    values += [x for node in nodes for x in node.outputs]
    parts: list[Any] = [*bodies, *nodes, *values]
    for index, part in enumerate(parts):
        part.name = f"{stem}_{index}"
    for value in values:
        if value.shape is not None:
            value.shape = ir.Shape([n if isinstance(n, int) else None for n in value.shape])


def _to_tf_constant(value: Any, dtype: Any) -> Any:
    if dtype != tf.resource:
        with tf.init_scope():
            array = np.asarray(value)
        return tf.constant(array, dtype)
    variable = value.value if isinstance(value, keras.Variable) else value
    if not isinstance(variable, tf.Variable):
        raise Untraceable("it reads one of TensorFlow's lookup tables or other resources")
    variable.read_value()  # Reading registers the variable, so that tf2onnx can freeze it.
    return tf.compat.v1.get_default_graph().capture(variable.handle)


def _sample(value: Any, sample: int, zeros: bool = False) -> Any:
    """Test values for a traced tensor at one sample size. Integers are 0 or 1, a safe index."""
    if not isinstance(value, Tensor):
        return sizes.at(value, sample)
    if value.known and value.is_plain:
        return np.asarray(value.known[sample])
    shape = value.shape_at(sample)
    drawn = np.asarray(np.random.default_rng(0).uniform(0.5, 1.5, shape))
    return np.zeros(shape) if zeros else drawn.astype(value.dtype)
