"""The states of stateful recurrent layers, which the file takes as inputs and gives as outputs."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import keras

from eightfold.frontends.keras import internals
from eightfold.frontends.keras.calls import walk
from eightfold.frontends.keras.keras2 import sources
from eightfold.frontends.keras.tensor import builder_of
from eightfold.graph.editing import Names

OUTPUT_SUFFIX = "_out"


def states_of(model: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the input name, layer and variable of each stateful RNN's state."""
    names = Names()
    for _, layer in walk(model):
        if isinstance(layer, keras.layers.RNN) and layer.stateful and layer.states:
            variables = keras.tree.flatten(layer.states)
            letters = "hc" if len(variables) <= 2 else range(len(variables))
            for letter, variable in zip(letters, variables, strict=False):
                yield names.fresh(f"{sources.users_name(layer)}_state_{letter}"), layer, variable


def with_states(
    model: Any, given: Mapping[str, Any], call: Callable[[], Any]
) -> tuple[Any, dict[str, Any]]:
    """Run `call` from the `given` RNN states; return its result and the new states."""
    states = list(states_of(model))
    if not builder_of(*given.values()):
        with internals.stateless_scope() as scope:
            for name, _, variable in states:
                variable.assign(given[name])
            outputs = call()
        return outputs, {name + OUTPUT_SUFFIX: scope.get_current_value(x) for name, _, x in states}
    # While tracing, the RNN lowering reads and replaces `states`, on the model's copy.
    own = {layer: layer.states for _, layer, _ in states}
    try:
        for layer in own:
            vars(layer)["states"] = [given[name] for name, x, _ in states if x is layer]
        outputs = call()
        new = [tensor for layer in own for tensor in layer.states]
    finally:
        for layer, variables in own.items():
            vars(layer)["states"] = variables
    return outputs, {name + OUTPUT_SUFFIX: x for (name, *_), x in zip(states, new, strict=True)}
