"""`QuantizedModel`: what `quantize` and `convert` return."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from eightfold.analysis.measure import measure
from eightfold.analysis.verification import Verification
from eightfold.arithmetic import Array
from eightfold.backends.integer_io import IntegerIO
from eightfold.config import QuantConfig
from eightfold.data import Dataset, to_numpy
from eightfold.files import PathLike, check_writable
from eightfold.graph.session import UNFUSED, Session
from eightfold.graph.storage import SOURCE_FILES, inputs_of, to_proto, write_onnx
from eightfold.placement.targets import target_named
from eightfold.plan import Plan


class QuantizedModel:
    """An INT8 ONNX model, with the `plan` and the `config` that made it."""

    def __init__(self, model: ir.Model, plan: Plan, config: QuantConfig, source: ir.Model) -> None:
        self.plan, self.config = plan, config
        self._model, self._float_model = model, source

    @property
    def model(self) -> onnx.ModelProto:
        """A fresh copy of the ONNX model."""
        return to_proto(self._model)

    def save(self, path: PathLike) -> None:
        """Write the file. If that fails, an older file at `path` stays whole."""
        check_writable(path, *self._float_model.meta.get(SOURCE_FILES, ()))
        write_onnx(self._model, path)

    def predict(self, batch: Any) -> list[Array]:
        """Run one batch in ONNX Runtime: an array, a dict by name, or a sequence in input order.

        With `integer_io`, float inputs are quantized and clipped, and the outputs are codes.
        """
        io, specs = IntegerIO(self._model), inputs_of(self._model)
        if io.inputs:
            parts = batch.values() if isinstance(batch, Mapping) else batch
            arrays = [batch] if hasattr(batch, "shape") else parts
            if any(to_numpy(array).dtype.kind == "f" for array in arrays):
                specs = io.as_floats(specs)
        dataset = Dataset([batch] if len(specs) == 1 else lambda: iter([batch]), specs)
        results, samples = [], 0
        for part in dataset:
            results.append(self._session.run(io.encode(part.feeds)))
            samples += part.size
        if dataset.fixed_batch_size in (None, samples):
            return results[0]
        return [np.concatenate(parts)[:samples] for parts in zip(*results, strict=True)]

    def verify(self, data: Any) -> Verification:
        """Measure this model against the float model that it came from."""
        return measure(self._float_model, self._model, data, target_named(self.plan.target))

    @cached_property
    def _session(self) -> Session:
        is_native = target_named(self.plan.target).engine == "onnxruntime"
        # Fused, another runtime's file could saturate this one's kernels.
        return Session(self._model, settings=None if is_native else UNFUSED)

    def __repr__(self) -> str:
        integer = sum(layer.status == "integer" for layer in self.plan.layers)
        return f"<{type(self).__name__} for {self.plan.target}: {integer} integer layers>"
