"""Carries custom operators through, by cutting a model in two before them.

Nothing here can run a custom operator, so what follows one cannot be calibrated. That *tail* stays
as it is. The *head* is quantized and checked like any model, with the tail's inputs as outputs.
"""

from dataclasses import replace

from eightfold.backends.litert.model import Model, Operator, Tensor
from eightfold.backends.litert.schema import schema

# TensorFlow's own operators need its runtime, and a debugger's probes belong in no result.
_NOT_CARRIED = ("Flex", "NumericVerify", "builtin ")


def is_custom(operator: Operator) -> bool:
    is_builtin = hasattr(schema().BuiltinOperator, operator.kind)
    return not (is_builtin or operator.kind.startswith(_NOT_CARRIED))


def head_of(model: Model) -> Model:
    """The model up to its custom operators, with the rest as its envelope's `tail`."""
    late: set[Tensor | None] = set()
    constants: set[Tensor | None] = {None, *(x for x in model.tensors() if x.data is not None)}
    for each in model.operators:
        if is_custom(each) or not late.isdisjoint(each.inputs):
            late.update(each.outputs)
        elif constants.issuperset(each.inputs):
            constants.update(each.outputs)
    read = dict.fromkeys(
        x for each in model.operators if late & {*each.outputs} for x in each.inputs
    )
    cut = [x for x in read if x and x not in late and x not in constants]
    outputs = {name: x for name, x in model.outputs.items() if x not in late}
    ends = {x: name for name, x in (*outputs.items(), *model.inputs.items())}
    outputs |= {x.name: x for x in cut if x not in ends}
    if not (late and outputs):
        return model
    tail = Model(
        {ends.get(x, x.name): x for x in cut},
        model.outputs,
        [
            x
            for x in model.operators
            if late & {*x.outputs} or constants & read.keys() & {*x.outputs}
        ],
        envelope=model.envelope,
    )
    early = [x for x in model.operators if late.isdisjoint(x.outputs)]
    wanted = {*outputs.values(), *(x for each in early for x in each.inputs)}
    return replace(
        model,
        outputs=outputs,
        operators=[x for x in early if not wanted.isdisjoint(x.outputs)],
        envelope=replace(model.envelope, listed=None, tail=tail),
    )


def with_tail(head: Model) -> Model:
    """The whole model again, with the tail reading this head's tensors of the same names."""
    if (tail := head.envelope.tail) is None:
        return head
    ends = head.inputs | head.outputs
    own: dict[Tensor | None, Tensor] = {x: ends[name] for name, x in tail.inputs.items()}
    operators = [
        replace(each, inputs=[own.get(x, x) for x in each.inputs]) for each in tail.operators
    ]
    return replace(
        head,
        outputs={name: head.outputs.get(name, x) for name, x in tail.outputs.items()},
        operators=[*head.operators, *operators],
        envelope=replace(head.envelope, listed=tail.envelope.listed, tail=None),
    )
