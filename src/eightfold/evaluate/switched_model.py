"""The model that sensitivity analysis runs, in which any quantizers can be turned on."""

from collections.abc import Callable, Iterable
from functools import partial

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.data import Batch
from eightfold.evaluate.layer_map import LayerMap
from eightfold.evaluate.pairing import PairedConstant
from eightfold.evaluate.reference_model import ReferenceModel
from eightfold.graph.editing import name_of
from eightfold.graph.qdq.pairs import QdqPair
from eightfold.graph.session import Session

# An If skips disabled quantizers, but each If slows as the graph grows, so past this use Where.
_MOST_BRANCHES = 256

Quantizer = PairedConstant | QdqPair


class SwitchedModel:
    """The reference model with a switch on each quantizer, so that one session can try them all.

    A switch is an input with a default: a Q/DQ pair's flag, or the float weights themselves.
    """

    def __init__(self, layer_map: LayerMap) -> None:
        self._reference = reference = ReferenceModel(layer_map)
        switches: dict[Quantizer, ir.Value] = {
            c: v for c, v in reference.constants.items() if c.exact
        }
        owned = {pair for layer in layer_map.layers for pair in layer.pairs}
        self._branches = len(owned) <= _MOST_BRANCHES
        for pair in layer_map.pairs:
            value = reference[pair.source]
            if pair in owned:
                switches[pair] = reference.editor.constant("is_quantized", np.array(False))
                value = self._switch(value, pair, switches[pair])
            reference.reroute(pair, value)
        model = reference.finish()
        self._names = {key: name_of(v) for key, v in switches.items() if v.uses()}
        model.graph.inputs.extend(switches[key] for key in self._names)
        model.ir_version = max(model.ir_version, 4)  # Older files cannot override a default.
        self._session = Session(model, lean=True)

    def with_only(self, quantizers: Iterable[Quantizer]) -> Callable[[Batch], list[Array]]:
        """A function that runs the model with only these quantizers enabled."""
        feeds = {
            self._names[each]: each.stored.values()
            if isinstance(each, PairedConstant)
            else np.array(True)
            for each in quantizers
            if each in self._names
        }
        return partial(self._run, feeds)

    def _run(self, switches: dict[str, Array], batch: Batch) -> list[Array]:
        return self._session(batch.feeds | switches)

    def _switch(self, value: ir.Value, pair: QdqPair, flag: ir.Value) -> ir.Value:
        editor, nodes = self._reference.editor, list[ir.Node]()

        def op(op_type: str, *inputs: ir.Value | float, count: int = 1) -> ir.Node:
            operands = [
                x if isinstance(x, ir.Value) else editor.constant("qparams", np.float32(x))
                for x in inputs
            ]
            nodes.append(editor.node(op_type, operands, "switched", count))
            return nodes[-1]

        def branch() -> ir.Graph:
            result = nodes[-1].outputs[0]
            result.dtype = ir.DataType.FLOAT
            editor.graph.remove(nodes)
            graph = ir.Graph([], [result], nodes=nodes, name=name_of(result))
            nodes.clear()
            return graph

        if qparams := pair.qparams:
            # Round by plain arithmetic, so that the runtime cannot fuse it as it would Q/DQ.
            clipped = op("Clip", value, qparams.low, qparams.high).outputs[0]
            steps = op("Round", op("Div", clipped, qparams.scale).outputs[0]).outputs[0]
            op("Mul", steps, qparams.scale)
        else:
            op("DequantizeLinear", *op("DynamicQuantizeLinear", value, count=3).outputs)
        if not self._branches:
            return editor.add("Where", [flag, nodes[-1].outputs[0], value], "switch")
        rounded = branch()
        op("Identity", value)
        return editor.add("If", [flag], "switch", then_branch=rounded, else_branch=branch())
