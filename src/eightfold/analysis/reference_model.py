"""The float twin of a quantized file: the same graph, with every rounding undone."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from eightfold.analysis.layer_map import LayerMap, QuantizedLayer
from eightfold.analysis.pairing import PairedConstant, alias
from eightfold.graph.editing import Editor, name_of, values_by_name
from eightfold.graph.qdq.pairs import QdqPair, looked_up


class ReferenceModel:
    """A copy of the file to undo roundings in. Call `finish` after the last edit."""

    def __init__(self, layer_map: LayerMap) -> None:
        self.model = layer_map.model.clone()
        self.editor = Editor(self.model.graph)
        self._values = values_by_name(self.model.graph)
        self._nodes = {node.name: node for node in self.model.graph}
        self.constants: dict[PairedConstant, ir.Value] = {}
        for layer in layer_map.layers:
            self._restore_constants(layer)
        for source, bounds in layer_map.clamps.items():
            limits = [self.editor.constant("limit", np.float32(limit)) for limit in bounds]
            self._replace(source, self.editor.add("Clip", [self[source], *limits], "clamp"))

    def __getitem__(self, value: ir.Value) -> ir.Value:
        """What stands for one of the file's values."""
        return self._values[name_of(value)]

    def node(self, node: ir.Node) -> ir.Node:
        return self._nodes[node.name]

    def reroute(self, pair: QdqPair, value: ir.Value) -> None:
        """Have the readers of a range read `value` instead."""
        for result in pair.results:
            self._replace(result, value)

    def finish(self) -> ir.Model:
        self.editor.finish()
        return self.model

    def _restore_constants(self, layer: QuantizedLayer) -> None:
        for constant in layer.constants:
            exact = alias(constant.exact) if constant.exact else constant.stored.values()
            value = self.editor.constant(f"{constant.node.name}/exact", exact)
            self.node(constant.node).replace_input_with(constant.index, value)
            self.constants[constant] = value
        if table := looked_up(layer.nodes[0]):
            rows = self.node(layer.nodes[0]).outputs[0]
            rows.type = None
            self._replace(table[1], rows)

    def _replace(self, original: ir.Value, new: ir.Value) -> None:
        old, producer = self[original], new.producer()
        if old.is_graph_output():
            new = self.editor.add("Identity", [new], f"{old.name}/exact")
        self.editor.reroute(old, new, [use for use in old.uses() if use.node is not producer])
        self._values[name_of(original)] = new


def reference_model(layer_map: LayerMap) -> ReferenceModel:
    reference = ReferenceModel(layer_map)
    for pair in layer_map.pairs:
        reference.reroute(pair, reference[pair.source])
    return reference
