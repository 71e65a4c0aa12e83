"""`QuantizedModel`: what `quantize` and `convert` return."""

import copy
import math
import warnings
from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from types import MappingProxyType
from typing import Any, TypeVar

import numpy as np
import onnx
import onnx_ir as ir

from eightfold.arithmetic import Array
from eightfold.backends import backend_named
from eightfold.backends.base import Artifact
from eightfold.data import Source, is_structure, to_numpy
from eightfold.errors import EightfoldWarning, ModelError, listing
from eightfold.evaluate.check import Check, size_warnings
from eightfold.evaluate.prediction import Evaluate, predict_as_stored
from eightfold.evaluate.summary import Verification, overall
from eightfold.evaluate.verdicts import worst_of
from eightfold.evaluate.verification import measure
from eightfold.files import PathLike, check_writable
from eightfold.frontends.base import UsersModel
from eightfold.frontends.huggingface.folder import FOLDER, MODEL, names_a_file
from eightfold.frontends.signatures import data_for_each, data_for_one, within
from eightfold.graph.inputs import inputs_of
from eightfold.graph.qdq.reader import IntegerIO
from eightfold.graph.session import Run
from eightfold.graph.storage import SOURCE_FILES, to_proto
from eightfold.plan import Plan
from eightfold.progress import step
from eightfold.quant_config import QuantConfig

Result = TypeVar("Result", bound="QuantizedModel")


class QuantizedModel:
    """An INT8 model, with the `plan` and the `config` that made it, and its `check`.

    Attributes:
        signatures: For a .tflite file that has several, the result for each, by its key.
        parts: For a model that generates, the result for each of its graphs, by its name.
    """

    parts: Mapping[str, "QuantizedModel"] = MappingProxyType({})
    signatures: Mapping[str, "QuantizedModel"] = MappingProxyType({})

    def __init__(
        self,
        artifact: Artifact,
        config: QuantConfig,
        source: ir.Model,
        check: Check,
        users: UsersModel | None = None,
    ) -> None:
        assert artifact.plan is not None
        self.artifact, self.source = artifact, source
        self.plan, self.config = artifact.plan, config
        self.check = replace(check, warnings=(*check.warnings, *users.notes)) if users else check
        self._users = users

    @property
    def model(self) -> onnx.ModelProto:
        """A fresh copy of the ONNX model. For LiteRT, it is the same function as Q/DQ."""
        if self.signatures:
            raise ModelError(
                f"An ONNX model has one graph, but this file has the signatures "
                f"{listing(self.signatures)}. Take `result.signatures[key].model`."
            )
        return to_proto(self.artifact.as_qdq())

    @step("Saving")
    def save(self, path: PathLike) -> None:
        """Write the file, or a Hugging Face model's folder. If that fails, an older one stays."""
        folder = self.source.meta.get(FOLDER)
        if folder and not names_a_file(path):
            folder.save(path, {key: x.artifact for key, x in (self.parts or {MODEL: self}).items()})
            return
        if folder and self.parts:
            folder.check(path)
        check_writable(path, *self.source.meta.get(SOURCE_FILES, ()))
        self.artifact.save(path)

    def predict(self, batch: Any) -> list[Array]:
        """Run one batch in the target's runtime: an array, a dict by name, or a sequence in order.

        With `integer_io`, float inputs are quantized and clipped, and the outputs are codes. With
        `channels_last`, the outputs are laid out as the file's, and the inputs as either's.
        A file with several signatures takes `{key: batch}`.
        """
        if self.signatures:
            key, batch = data_for_one(self.signatures, batch)
            return self.signatures[key].predict(batch)
        io, specs = IntegerIO(self.artifact.as_qdq()), inputs_of(self.artifact.as_qdq())
        if self._users:
            # Wrap the batch, or a list of arrays would be read as batches and a text as a path.
            data = [batch] if is_structure(batch) or isinstance(batch, str) else batch
            batch = batch if (adapted := self._users.adapted(data)) is data else adapted
        if io.inputs and not isinstance(batch, Source):
            parts = batch.values() if isinstance(batch, Mapping) else batch
            arrays = [batch] if hasattr(batch, "shape") else parts
            if any(to_numpy(array).dtype.kind == "f" for array in arrays):
                specs = [
                    replace(x, dtype=np.dtype("f")) if x.name in io.inputs else x for x in specs
                ]

        def run(feeds: Mapping[str, Array]) -> list[Array]:
            outputs = self._session(io.encode(feeds))
            return outputs if self.config.integer_io else io.decode(outputs)

        return predict_as_stored(run, specs, batch, self.artifact)

    def verify(self, data: Any, *, evaluate: Evaluate | None = None) -> Verification:
        """Measure this model against the float model that it came from."""
        if self.signatures and evaluate:
            key, data = data_for_one(self.signatures, data)
            return self.signatures[key].verify(data, evaluate=evaluate)
        if self.signatures:
            constant = [key for key, x in self.signatures.items() if not x.source.graph.inputs]
            found = {}
            for key, samples in data_for_each(self.signatures, data, constant).items():
                with within(key):
                    found[key] = self.signatures[key].verify(samples)
            return overall(found)
        if self._users is None:
            return measure(self.source, self.artifact, data, evaluate)
        data, own = self._users.adapted(data), self._users.reference()
        return measure(self.source, self.artifact, data, evaluate, own)

    @cached_property
    def _session(self) -> Run:
        return self.artifact.session_or_simulation()

    def __getstate__(self) -> dict[str, Any]:
        """The state to pickle, without the user's model or the runtime session."""
        return {name: x for name, x in vars(self).items() if name != "_session"} | {"_users": None}

    def __repr__(self) -> str:
        integer = sum(layer.status == "integer" for layer in self.plan.layers)
        return f"<{type(self).__name__} for {self.plan.target}: {integer} integer layers>"


def joined(parts: Mapping[str, QuantizedModel], config: QuantConfig) -> QuantizedModel:
    """Join the signatures' results into one .tflite file, with the worst one's check figures."""
    files = backend_named(config.target).join([part.artifact for part in parts.values()])
    for part, file in zip(parts.values(), files, strict=True):
        part.artifact = file
    verdict = worst_of(part.check.verdict for part in parts.values())
    worst = min(
        (part for part in parts.values() if part.plan.sites),
        key=lambda x: (
            x.check.verdict != verdict,
            math.inf if x.check.sqnr is None else x.check.sqnr,
        ),
    )
    repairs, warned = (
        [
            f"In the signature {key!r}: {x}"
            for key, part in parts.items()
            for x in getattr(part.check, name)
        ]
        for name in ("repairs", "warnings")
    )
    warned += size_warnings(worst.artifact, worst.source)
    whole = copy.copy(worst)
    whole.signatures, whole.config = dict(parts), config
    whole.check = replace(worst.check, repairs=(*repairs,), warnings=(*warned,))
    whole.plan = Plan(
        worst.plan.target,
        tuple(site for part in parts.values() for site in part.plan.sites),
        tuple(layer for part in parts.values() for layer in part.plan.layers),
    )
    return whole


def announced(result: Result, stacklevel: int = 3) -> Result:
    """Issue the warnings of a result's check, for the caller of a public function."""
    for warning in result.check.warnings:
        warnings.warn(warning, EightfoldWarning, stacklevel=stacklevel)
    return result
