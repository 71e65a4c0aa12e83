"""Finds the shapes of untraceable tensors, and whether the model's outputs depend on them."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any

import keras
import onnx_ir as ir

from eightfold.frontends.keras.tensor import Size, Tensor, builder_of


def tensors_in(structure: Any) -> list[Tensor]:
    return [x for x in keras.tree.flatten(structure) if isinstance(x, Tensor)]


def run_for_real(function: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """Call `function` at both sample sizes, with real ones in place of each traced tensor."""

    def at(sample: int) -> Any:
        def real(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x.samples[sample] if isinstance(x, Size) else x
            if x.known and x.is_plain:
                return keras.ops.convert_to_tensor(x.known[sample])
            return keras.ops.ones(x.shape_at(sample), x.dtype)

        real_args, real_kwargs = keras.tree.map_structure(real, (args, kwargs))
        with keras.StatelessScope():
            return function(*real_args, **real_kwargs)

    return at(0), at(1)


def is_draw(name: str, function: Any, args: Any, kwargs: Any) -> bool:
    """Whether a backend call gives random numbers. A fixed seed and shape give a constant."""
    if not hasattr(keras.random, name) or not function.__module__.endswith(".random"):
        return False
    seed = inspect.signature(function).bind(*args, **kwargs).arguments.get("seed")
    return not isinstance(seed, int) or builder_of(args, kwargs) is not None


def sources_of(structure: Any, opaque: Iterable[Any]) -> set[ir.Value]:
    """Every value that the tensors in `structure` are computed from, through opaque calls too."""
    behind = {x.value: call.inputs for call in opaque for x in call.outputs}
    found, waiting = set(), [x.value for x in tensors_in(structure)]
    while waiting:
        if (value := waiting.pop()) not in found:
            found.add(value)
            waiting += [x.value for x in behind.get(value, ())]
            if node := value.producer():
                waiting += _values_read_by_node(node)
    return found


def _values_read_by_node(node: ir.Node) -> list[ir.Value]:
    bodies = (a.as_graph() for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH)
    nodes = [node, *(inner for body in bodies for inner in body.all_nodes())]
    return [x for each in nodes for x in each.inputs if x is not None]
