"""The reference model, a quantized file without its quantizers, and probes that compare the two."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.evaluate.layer_map import LayerMap, QuantizedLayer
from eightfold.evaluate.pairing import PairedConstant, alias
from eightfold.graph.editing import Editor, name_of, values_by_name
from eightfold.graph.qdq.pairs import QdqPair, looked_up


class ReferenceModel:
    """A copy of the quantized file to remove quantizers from. Call `finish` after the last edit."""

    def __init__(self, layer_map: LayerMap) -> None:
        self.model = layer_map.model.clone()
        self.editor = Editor(self.model.graph)
        self._values = values_by_name(self.model.graph)
        self._nodes = {node.name: node for node in self.model.graph}
        self.constants: dict[PairedConstant, ir.Value] = {}
        for layer in layer_map.layers:
            self._restore_float_constants(layer)
        for source, bounds in layer_map.clamps.items():
            limits = [self.editor.constant("limit", np.float32(limit)) for limit in bounds]
            self._replace(source, self.editor.add("Clip", [self[source], *limits], "clamp"))

    def __getitem__(self, value: ir.Value) -> ir.Value:
        """The reference model's value that corresponds to a value of the quantized file."""
        return self._values[name_of(value)]

    def node(self, node: ir.Node) -> ir.Node:
        return self._nodes[node.name]

    def reroute(self, pair: QdqPair, value: ir.Value) -> None:
        """Have the consumers of a Q/DQ pair read `value` instead."""
        for result in pair.results:
            self._replace(result, value)

    def finish(self) -> ir.Model:
        self.editor.finish()
        return self.model

    def _restore_float_constants(self, layer: QuantizedLayer) -> None:
        for constant in layer.constants:
            exact = alias(constant.exact) if constant.exact else constant.stored.values()
            value = self.editor.constant(f"{constant.node.name}/exact", exact)
            self.node(constant.node).replace_input_with(constant.index, value)
            self.constants[constant] = value
        if table := looked_up(layer.nodes[0]):
            rows = self.node(layer.nodes[0]).outputs[0]
            rows.type = rows.shape = None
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


@dataclass(frozen=True)
class LayerProbe:
    """The names of three views of a layer's result.

    Attributes:
        actual: The file's own: codes, if the layer has an output quantizer.
        alone: The layer in float, on the inputs that the file gives it.
        exact: The float model's.
    """

    actual: str
    alone: str
    exact: str


class Probes:
    """The instrumented model, and the names under which it gives each probe.

    Attributes:
        model: The file, with the float computations beside it and every probe as an output.
        pairs: For each Q/DQ pair, the tensor that holds the values that it is given.
        exact_outputs: The reference model's outputs.
    """

    def __init__(self, layer_map: LayerMap) -> None:
        self._layer_map, self._reference = layer_map, reference_model(layer_map)
        self.model = layer_map.model.clone()
        self._values = values_by_name(self.model.graph)
        self.outputs = [name_of(value) for value in self.model.graph.outputs]
        self._editor = Editor(self.model.graph)
        self._inputs = dict(
            zip(self._reference.model.graph.inputs, self.model.graph.inputs, strict=True)
        )
        self.exact_outputs = [name_of(v) for v in self._adopt(self._reference.finish().graph)]
        self.layers = {layer: self._add_layer_probe(layer) for layer in layer_map.layers}
        self.pairs = dict(self._qdq_pair_probe_names())
        self._expose_probes_as_outputs()

    def read(self, values: list[Array]) -> Mapping[str, Array]:
        return dict(zip(map(name_of, self.model.graph.outputs), values, strict=True))

    def _adopt(self, reference: ir.Graph) -> list[ir.Value]:
        """Move the reference model's nodes in beside the file's, and return its outputs."""
        graph, outputs = self.model.graph, [self._inputs.get(v, v) for v in reference.outputs]
        reference.outputs.clear()
        for theirs, ours in self._inputs.items():
            theirs.replace_all_uses_with(ours)
        for name in list(reference.initializers):
            value = reference.initializers.pop(name)
            value.name = self._editor.value_names.fresh(name)
            graph.register_initializer(value)
        # Drop dynamic shapes: lengths may differ, and the runtime shares buffers by axis name.
        for node in reference.all_nodes():
            for value in node.outputs:
                if value.shape is not None and not value.shape.is_static():
                    value.shape = None
        for node in list(reference):
            reference.remove(node)
            node.name = self._editor.node_names.fresh(f"{node.name}/exact")
            for value in node.outputs:
                value.name = value.name and self._editor.value_names.fresh(f"{value.name}/exact")
            graph.append(node)
        return outputs

    def _add_layer_probe(self, layer: QuantizedLayer) -> LayerProbe:
        actual = layer.output.codes if layer.output else layer.result
        exact = self._reference[layer.result]
        return LayerProbe(name_of(actual), name_of(self._alone(layer)), name_of(exact))

    def _alone(self, layer: QuantizedLayer) -> ir.Value:
        exact = {(c.node, c.index): self._reference.constants[c] for c in layer.constants}
        result = None
        for node in layer.nodes:
            inputs = [
                exact.get((node, index)) or (value and self._input(value, layer, result))
                for index, value in enumerate(node.inputs)
            ]
            copy = self._editor.node(node.op_type, inputs, f"{node.name}/alone", len(node.outputs))
            copy.domain, result = node.domain, copy.outputs[0]
            copy.attributes.update(node.attributes)
        if layer.result in self._layer_map.clamps:
            clamp = self._reference[layer.result].producer()
            assert clamp is not None
            result = self._editor.add("Clip", [result, *clamp.inputs[1:]], f"{layer.name}/alone")
        assert result is not None
        return result

    def _input(self, value: ir.Value, layer: QuantizedLayer, previous: ir.Value | None) -> ir.Value:
        """The input for a layer's float copy: unrounded, unless it is another layer's output."""
        pair = self._layer_map.pair_of.get(value)
        source = pair.source if pair else value
        producer = self._layer_map.layer_of.get(source.producer())
        if producer is layer and previous:
            return previous
        return self._values[name_of(value if producer and producer.output is pair else source)]

    def _qdq_pair_probe_names(self) -> Iterator[tuple[QdqPair, str]]:
        for pair in self._layer_map.pairs:
            producer = self._layer_map.layer_of.get(pair.source.producer())
            if pair.qparams:
                # Exposing the tensor before a layer's Q would stop the runtime fusing that layer.
                is_fused = producer and producer.output
                alone = producer and self.layers[producer].alone
                yield pair, alone if alone and is_fused else name_of(pair.source)

    def _expose_probes_as_outputs(self) -> None:
        graph = self.model.graph
        views = (name for probe in self.layers.values() for name in vars(probe).values())
        values = values_by_name(graph)
        for name in dict.fromkeys([*self.exact_outputs, *views, *self.pairs.values()]):
            if not values[name].is_graph_output():
                graph.outputs.append(values[name])
        self._editor.finish()
