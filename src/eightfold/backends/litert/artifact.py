"""A .tflite file as an `Artifact`."""

import importlib.metadata
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.backends.base import ARRAY_SUFFIXES, Artifact, Kernels
from eightfold.backends.litert import rules
from eightfold.backends.litert.custom import with_tail
from eightfold.backends.litert.envelope import with_true_metadata
from eightfold.backends.litert.firmware import arena_bytes, write_array
from eightfold.backends.litert.interpreter import (
    LiteRtSession,
    MicroSession,
    ample_arena,
    has_micro,
    litert,
)
from eightfold.backends.litert.metadata import describing, turned_ends
from eightfold.backends.litert.model import LAYERS, Envelope, Model, Operator, Tensor
from eightfold.backends.litert.serializing import serialize
from eightfold.files import PathLike, atomic_write
from eightfold.graph.editing import name_of
from eightfold.graph.session import Run
from eightfold.plan import METADATA_KEY, Plan

MICRO_MARK = ", for litert-micro"
"""Ends the description of a file for microcontrollers, which has no plan to name its target."""


@dataclass(frozen=True, eq=False)
class LiteRtArtifact(Artifact):
    """A .tflite model (`lite`), together with the equivalent ONNX model (`qdq`).

    `qdq` and `session` keep the source's layout, even if the file's inputs and outputs are NHWC.
    `given` holds the bytes of a file that was read, or that has other signatures too.
    `content` is what runs here, which lacks any custom operators that `to_bytes` carries.
    """

    lite: Model
    qdq: ir.Model
    given: bytes | None = None

    @cached_property
    def content(self) -> bytes:
        if self.given or self.plan is None:
            return self.given or serialize(self.lite)
        return file_of([self])

    def to_bytes(self) -> bytes:
        return (
            file_of([replace(self, given=None)], True) if self.lite.envelope.tail else self.content
        )

    def save(self, path: PathLike) -> None:
        self.backend.check_suffix(path)
        with atomic_write(path) as temporary:
            temporary.write_bytes(self.to_bytes())

    def with_plan(self, plan: Plan) -> Artifact:
        qdq = self.qdq.clone()
        qdq.metadata_props[METADATA_KEY] = plan.relabelled(qdq.metadata_props[METADATA_KEY])
        return replace(self, plan=plan, qdq=qdq, given=None)

    def size(self) -> int:
        return len(self.to_bytes())

    def as_qdq(self) -> ir.Model:
        return self.qdq

    def runtime(self) -> str:
        litert()
        return f"LiteRT {importlib.metadata.version('ai-edge-litert')}"

    def turned_ends(self) -> tuple[list[str], list[str]]:
        return turned_ends(self.lite)

    def session(self, threads: int = 0, lean: bool = False) -> Run:
        return self._wrap_in_source_layout(LiteRtSession(self.content, self.lite, threads))

    def _wrap_in_source_layout(self, session: Run) -> Run:
        (inputs, outputs), names = self.turned_ends(), list(self.lite.outputs)
        # Another tool's ONNX file may have uint8 inputs and outputs, where the .tflite has int8.
        graph = self.qdq.graph
        io_tensors = {**self.lite.inputs, **self.lite.outputs}
        unsigned = {
            value.name
            for value in (*graph.inputs, *graph.outputs)
            if value.dtype == ir.DataType.UINT8 and io_tensors[name_of(value)].dtype == np.int8
        }

        def run(feeds: Mapping[str, Array]) -> list[Array]:
            moved = {name: np.moveaxis(feeds[name], 1, -1) for name in inputs}
            feeds = {**feeds, **moved}
            signed = {k: (x ^ 128).view(np.int8) for k, x in feeds.items() if k in unsigned}
            named = zip(names, session(feeds | signed), strict=True)
            results = {k: x.view(np.uint8) ^ 128 if k in unsigned else x for k, x in named}
            return [np.moveaxis(x, -1, 1) if k in outputs else x for k, x in results.items()]

        return run if inputs or outputs or unsigned else session

    def kernels(self) -> Kernels:
        operators = [each for part in self.lite.with_subgraphs() for each in part.operators]
        producers = {tensor: each for each in operators for tensor in each.outputs}

        def is_stored(tensor: Tensor | None) -> bool:
            producer = producers.get(tensor) if tensor else None
            if producer and producer.kind == "DEQUANTIZE" and is_stored(producer.inputs[0]):
                return True
            return tensor is not None and tensor.data is not None

        def reads_codes(each: Operator) -> bool:
            producer = producers.get(each.inputs[0]) if each.inputs and each.inputs[0] else None
            return bool(
                producer
                and producer.kind == "DEQUANTIZE"
                and each.kind not in (*LAYERS, "QUANTIZE")
            )

        layers = [each for each in operators if each.kind in LAYERS]
        floats = [each for each in layers if (w := each.input(1)) and w.dtype.kind == "f"]
        names = [x.name for x in floats if "CONV" in x.kind or any(map(is_stored, x.inputs[:2]))]
        return Kernels(
            len(layers) - len(floats),
            tuple(names),
            len(floats) - len(names),
            Counter(each.kind for each in operators),
            tuple(each.name for each in operators if reads_codes(each)),
        )

    def undelegated(self) -> dict[str, str]:
        # LiteRT shows the partitions of a file's first subgraph only.
        content = serialize(self.lite) if self.lite.envelope.graph_index else self.content
        positions = LiteRtSession(content, self.lite, threads=1).undelegated()
        return {each.name: each.kind for each in map(self.lite.operators.__getitem__, positions)}

    def may_saturate(self) -> bool:
        return False

    def violations(self) -> tuple[str, ...]:
        return rules.violations(self.lite, self.backend.target.integers_only)


def file_of(signatures: Sequence[LiteRtArtifact], with_tails: bool = False) -> bytes:
    """Serialize signatures into one .tflite file. Those read from a file keep their metadata."""
    models = [
        x.lite
        if x.given or not x.plan
        else replace(x.lite, metadata=x.lite.metadata | describing(x.lite, x.qdq))
        for x in signatures
    ]
    return serialize(*with_true_metadata([*map(with_tail, models)] if with_tails else models))


class MicroArtifact(LiteRtArtifact):
    caveat = (
        "No microcontroller was run. The latency is that of portable kernels on this CPU, and says "
        "little of yours."
    )

    def runtime(self) -> str:
        if has_micro():
            return f"tflite-micro {importlib.metadata.version('tflite-micro')}"
        return f"{super().runtime()} without XNNPACK, as tflite-micro is not installed"

    def session(self, threads: int = 0, lean: bool = False) -> Run:
        # A float reference may have operators and shapes that microcontrollers do not.
        if has_micro() and any(x.quantization for x in self.lite.tensors()):
            return self._wrap_in_source_layout(MicroSession(self.content, self.lite))
        return self._wrap_in_source_layout(LiteRtSession(self.content, self.lite, 1, xnnpack=False))

    def undelegated(self) -> dict[str, str]:
        return {}

    @cached_property
    def content(self) -> bytes:
        """The file, without the plan and the graph, which would take 5 to 14 kB of flash."""
        if self.given:
            return self.given
        envelope = self.lite.envelope
        marked = replace(envelope, description=envelope.description + MICRO_MARK)
        return serialize(*with_true_metadata([replace(self.lite, envelope=marked)]), is_bare=True)

    @cached_property
    def bare(self) -> bytes:
        """The file as a C++ array holds it, with no metadata, packed files or inner names."""
        ends = {*self.lite.inputs.values(), *self.lite.outputs.values()}
        nameless = {x: x if x in ends else replace(x, name="") for x in self.lite.tensors()}
        operators = [
            replace(
                x,
                inputs=[y and nameless[y] for y in x.inputs],
                outputs=[nameless[y] for y in x.outputs],
            )
            for x in self.lite.operators
        ]
        lite = replace(self.lite, operators=operators, metadata={}, envelope=Envelope())
        return serialize(lite, is_bare=True)

    def save(self, path: PathLike) -> None:
        if Path(path).suffix.lower() in ARRAY_SUFFIXES:
            write_array(path, self.bare, self.lite)
        else:
            super().save(path)

    def firmware(self) -> dict[str, int]:
        arena = has_micro() and arena_bytes(self.bare, ample_arena(self.bare, self.lite))
        return {"flash": len(self.bare)} | ({"arena": arena} if arena else {})
