"""The float twin with a switch on every rounding, so that one session can try them in turn."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.data import Batch
from eightfold.debugging.anatomy import Anatomy
from eightfold.debugging.pairing import Constant
from eightfold.debugging.roundings import Range
from eightfold.debugging.twin import Twin, open_session
from eightfold.graph.editing import name_of

Rounding = Constant | Range


class Switchboard:
    """Each switch is an input with a default: a range's flag, or the float weights themselves."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._twin = twin = Twin(anatomy)
        switches: dict[Rounding, ir.Value] = {c: v for c, v in twin.constants.items() if c.exact}
        owned = {rounding for layer in anatomy.layers for rounding in layer.ranges}
        for rounding in anatomy.ranges:
            value = twin[rounding.source]
            if rounding in owned:
                switches[rounding] = twin.editor.constant("is_rounded", np.array(False))
                value = self._switched(value, rounding, switches[rounding])
            twin.reroute(rounding, value)
        model = twin.finish()
        self._names = {key: name_of(v) for key, v in switches.items() if v.uses()}
        model.graph.inputs.extend(switches[key] for key in self._names)
        model.ir_version = max(model.ir_version, 4)  # Older files cannot override a default.
        self._session = open_session(model)

    def rounding(self, roundings: Iterable[Rounding]) -> Callable[[Batch], list[Array]]:
        """The model with only these roundings."""
        feeds = {
            self._names[each]: each.stored.values()
            if isinstance(each, Constant)
            else np.array(True)
            for each in roundings
            if each in self._names
        }
        return partial(self._run, feeds)

    def _run(self, switches: dict[str, Array], batch: Batch) -> list[Array]:
        return self._session.run(batch.feeds | switches)

    def _switched(self, value: ir.Value, rounding: Range, flag: ir.Value) -> ir.Value:
        editor, nodes = self._twin.editor, list[ir.Node]()

        def step(op_type: str, *inputs: ir.Value | float, count: int = 1) -> ir.Node:
            operands = [
                x if isinstance(x, ir.Value) else editor.constant("grid", np.float32(x))
                for x in inputs
            ]
            nodes.append(editor.node(op_type, operands, "switched", count))
            editor.graph.remove(nodes[-1])
            return nodes[-1]

        def branch() -> ir.Graph:
            result = nodes[-1].outputs[0]
            result.dtype = ir.DataType.FLOAT
            graph = ir.Graph([], [result], nodes=nodes, name=name_of(result))
            nodes.clear()
            return graph

        if grid := rounding.grid:
            # Plain arithmetic, which the runtime cannot mistake for something to fuse.
            clipped = step("Clip", value, grid.low, grid.high).outputs[0]
            steps = step("Round", step("Div", clipped, grid.scale).outputs[0]).outputs[0]
            step("Mul", steps, grid.scale)
        else:
            step("DequantizeLinear", *step("DynamicQuantizeLinear", value, count=3).outputs)
        rounded = branch()
        step("Identity", value)
        return editor.add("If", [flag], "switch", then_branch=rounded, else_branch=branch())
