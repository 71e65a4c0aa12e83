"""`Check`: what running a result showed, and where the runtime departs from its plan."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

import onnx_ir as ir

from eightfold.backends.base import LAYER_OPERATORS, Artifact, has_weights
from eightfold.errors import MissingExtraError, ModelError, listing
from eightfold.evaluate.checker import CannotRunError, Checker, Measured
from eightfold.evaluate.generation import Generation
from eightfold.evaluate.verdicts import Verdict, worst_of
from eightfold.graph.editing import name_of
from eightfold.graph.storage import CARRIED, HAD_LOOPS, weight_bytes
from eightfold.graph.weights import RECURRENT, Weights
from eightfold.placement.operators import OPERATORS, Role

_UNFUSED = "the runtime did not fuse it with its Q/DQ"
_DATA_MOVEMENT_OPS = {name for name, operator in OPERATORS.items() if operator.role is Role.PASSES}


@dataclass(frozen=True)
class Check:
    """The accuracy check of a quantized model, from running it on calibration data.

    Attributes:
        sqnr: In dB against the user's own model. `None` without data, or if the outputs cannot be
            compared.
        samples: How many samples that figure comes from.
        repairs: A sentence for each change that repair made. The result's config holds them.
        warnings: What the user should know before shipping the file.
        verdict: "good", "lossy" or "ruined". `None` without data, or if no output can be judged.
        held_out: Whether those samples were kept out of the calibration that they judged.
        generation: For a model that generates, the figures of real generation with its cache.
    """

    sqnr: float | None = None
    samples: int = 0
    repairs: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    verdict: Verdict | None = None
    held_out: bool = False
    generation: Generation | None = None


@dataclass(frozen=True)
class Evidence:
    """Measurements of the final file on calibration data, and of a `trial` on held-out data."""

    shipped: Measured
    trial: Measured | None = None

    @property
    def verdict(self) -> Verdict | None:
        return worst_of(each.judgement.verdict for each in (self.shipped, self.trial) if each)

    @property
    def worst(self) -> Measured:
        is_shipped = self.trial is None or self.shipped.judgement.verdict == self.verdict
        return self.trial if self.trial and not is_shipped else self.shipped

    def warning(self) -> str:
        which = " held out of calibration" if self.worst is self.trial else ""
        samples = f"{self.worst.samples} sample{'s' if self.worst.samples > 1 else ''}"
        return self.worst.judgement.warning(f"on {samples}{which}")


def checked(
    artifact: Artifact,
    checker: Checker,
    evidence: Evidence,
    advice: str,
    repairs: tuple[str, ...] = (),
) -> tuple[Artifact, Check]:
    """The artifact as it ships, and its check. `advice` ends the warning of a poor file."""
    artifact, warnings = reconciled(artifact)
    if evidence.worst.judgement.is_poor:
        warnings.append(f"{evidence.warning()} {advice}")
    if not artifact.is_timed and (on_cpu := artifact.on_cpu()) is None:
        warnings.append(artifact.caveat)
    elif not artifact.is_timed:
        warnings += fallback_warnings(on_cpu)
    if carried := checker.source.meta.get(CARRIED):
        warnings.append(
            f"The custom operators {listing(carried)}, and all that follows them, stay as they are "
            "and were not run. The check and `predict` end at their inputs, so score the file in "
            "your app."
        )
    warnings += [*size_warnings(artifact, checker.source), *checker.notes]
    shown = evidence.trial or evidence.shipped
    held_out = evidence.trial is not None
    return artifact, Check(
        shown.sqnr, shown.samples, repairs, (*warnings,), evidence.verdict, held_out
    )


def measure_or_refuse(artifact: Artifact, checker: Checker) -> Measured:
    """Measure a file that repair may not change, and raise a `ModelError` if it cannot run."""
    try:
        return checker.measure(artifact)
    except CannotRunError as error:
        raise refusal(error, failing_node(checker.source.graph, error)) from error


def reconciled(artifact: Artifact) -> tuple[Artifact, list[str]]:
    """The artifact with a plan that says what its runtime really does, and a warning of changes."""
    plan = artifact.plan
    assert plan is not None
    try:
        kernels = artifact.kernels()
    except (MissingExtraError, ModelError):  # `Checker.measure` has reported both errors.
        return artifact, []
    in_float = {*kernels.float_layers, *kernels.dequantized}
    unfused = {x.name: x for x in plan.layers if x.status == "integer" and x.name in in_float}
    if not unfused:
        return artifact, []
    layers = (
        replace(x, status="partial", reason=_UNFUSED) if x.name in unfused else x
        for x in plan.layers
    )
    artifact = artifact.with_plan(replace(plan, layers=tuple(layers)))
    # Data-movement operators cost about the same in float, so they need no warning.
    costly = [name for name, x in unfused.items() if x.op_type not in _DATA_MOVEMENT_OPS]
    warning = (
        f"{artifact.runtime()} runs {listing(costly)} in float, though planned in integers: it "
        "has no integer kernel for the layer as its own optimizations leave it. The file may be "
        "no faster than float. Export the model with a dynamic batch axis if it has none, or "
        "keep those layers in float with a rule."
    )
    return artifact, [warning] if costly else []


def fallback_warnings(on_cpu: Mapping[str, str] | None) -> list[str]:
    """A warning if an NPU leaves any nodes to the CPU."""
    if not on_cpu:
        return []
    costly = {name: kind for name, kind in on_cpu.items() if not kind.endswith("uantizeLinear")}
    names = listing(f"{name} ({kind})" for name, kind in (costly or on_cpu).items())
    return [
        f"{len(on_cpu)} nodes fall back from the NPU to the CPU, which splits the model and slows "
        f"it down: {names}. The NPU lacks a kernel for their settings, so export the model "
        "without them."
    ]


def size_warnings(artifact: Artifact, source: ir.Model) -> list[str]:
    """A warning if the file is no smaller than its source."""
    if weight_bytes(source) > 2 * weight_bytes(artifact.as_qdq()) + (1 << 20):
        return []  # The weights alone prove the file smaller, and an exact size costs a copy.
    size, before = artifact.size(), artifact.backend.read(source).size()
    if size < before:
        return []
    assert artifact.plan is not None
    warning = f"The file is no smaller than its source ({size:,} bytes against {before:,}), since"
    recurrent = [name_of(node) for node in source.graph if node.op_type in RECURRENT]
    if recurrent and not any(x.op_type in RECURRENT for x in artifact.plan.layers):
        return [
            f"{warning} the recurrent layers are unrolled, with operators and scales for every "
            f"step: {listing(recurrent)}. For a smaller file, export one step, with the state as "
            "inputs and outputs."
        ]
    if source.meta.get(HAD_LOOPS):
        return [
            f"{warning} the source's loops are unrolled, with operators and scales for every step. "
            "For a smaller file, quantize the original model, or one step of it."
        ]
    nodes = artifact.as_qdq().graph.all_nodes()
    layers = {x.name for x in nodes if x.op_type in LAYER_OPERATORS and has_weights(x)}
    tables = {node.name for node in source.graph if Weights.of(node)}
    floats = (x for x in artifact.plan.layers if x.status == "float")
    heavy = [x.name for x in floats if x.name in layers or x.name in tables]
    if artifact.plan.is_trained and not heavy:
        return []  # A tiny QAT model's source is our own export, which the user never had.
    cause = (
        f"the weights of {listing(heavy)} stay float (`inspect` says why)"
        if heavy
        else "its scales and Q/DQ nodes outweigh what so few weights save"
    )
    return [
        f"{warning} {cause}. Ship the float model, unless `verify` shows that this one is faster."
    ]


def failing_node(graph: ir.Graph, error: CannotRunError) -> ir.Node | None:
    """The node that a runtime's error quotes. Fusion adds to a node's name, but keeps its start."""
    quoted = [word for _, word in re.findall(r"""(['"(])(.+?)['")]""", str(error))]
    named = (
        node
        for node in graph
        if any(re.match(rf"{re.escape(name_of(node))}($|[/_])", word) for word in quoted)
    )
    return max(named, key=lambda node: len(name_of(node)), default=None)


def refusal(error: CannotRunError, failing: ir.Node | None) -> ModelError:
    where = f" at the node {failing.name!r}" if failing else ""
    return ModelError(
        f"The quantized model fails{where}, though the float model runs. {error}\n"
        "Keep the layers around that node in float, with a rule or with --exclude."
    )
