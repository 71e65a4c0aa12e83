"""Makes the artifact for any config from one calibration, and ranks and costs its layers."""

import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from eightfold import stages
from eightfold.analysis.debug_session import DebugSession
from eightfold.analysis.findings import Finding
from eightfold.analysis.layer_statistics import CustomMetrics
from eightfold.analysis.remedies import IN_INTEGERS, Remedy
from eightfold.backends.base import Artifact
from eightfold.calibration.collect import Calibration, Collected, Watchlist
from eightfold.config.settings import Settings
from eightfold.data import Batch, Source
from eightfold.errors import EightfoldWarning
from eightfold.graph.editing import name_of, operand
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.session import Session
from eightfold.graph.weights import Weights
from eightfold.passes import Draft
from eightfold.placement.place import NothingToQuantizeError
from eightfold.quant_config import QuantConfig
from eightfold.statistics import Statistics


class Candidates:
    """`saved` statistics stand in for the data. `checkpoint` may raise to stop the work.

    With `thorough`, the first pass over the data gathers all that any later config can need.
    """

    remedies: tuple[Remedy, ...] = IN_INTEGERS
    """Those that repair may try before it keeps a layer in float."""
    is_final = True
    """Whether the file ships as it is, with no training to mend it."""

    def __init__(
        self,
        source: FloatGraph,
        calibration: Calibration,
        saved: Statistics | None = None,
        thorough: bool = False,
        checkpoint: Callable[[], None] = lambda: None,
    ) -> None:
        self.source, self.calibration, self.checkpoint = source, calibration, checkpoint
        self._saved, self._thorough = saved, thorough
        self._seen: tuple[Draft, Watchlist, Collected] | None = None
        # The config that was last asked about is usually built next. Its copy shows any change.
        self._asked: tuple[Settings, Draft] | None = None

    def build(self, config: Settings) -> Artifact:
        """The same bytes as `stages.quantize_graph` gives."""
        return stages.write(self.run_passes(self.observed(config), self.calibration))

    def build_trial(self, config: Settings, effort: str | None = None) -> Artifact | None:
        """The config's file as it would be without the held-out samples, if they change it.

        A lower `effort` runs its passes on the config's own graph, which needs no new statistics.
        """
        draft = self._decided(config)
        if self._saved or (fitted := self._collected_for(draft).fitted) is None:
            return None
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", EightfoldWarning)  # The real file has given its own.
            draft = replace(draft, statistics=fitted, config=config.replace(effort=effort))
            return stages.write(self.run_passes(draft, self.calibration.without_held_out()))

    def run_passes(self, draft: Draft, calibration: Calibration) -> Draft:
        return stages.run_effort(draft, calibration)

    def to_repair(self, culprits: list[Finding]) -> list[Finding]:
        return culprits

    def decide(self, config: Settings) -> Draft:
        return stages.decide(self.source, config)

    def observed(self, config: Settings) -> Draft:
        """The config's draft, with its statistics."""
        draft = self._decided(config)
        return replace(draft, statistics=self._saved or self._collected_for(draft).whole)

    def quantizes_weights(self, config: Settings) -> bool:
        try:
            draft = self._decided(config)
        except NothingToQuantizeError:
            return False
        return any(site.kind == "weight" for site in draft.plan.sites)

    def rank(self, artifact: Artifact, config: QuantConfig, rows: Sequence[Batch]) -> list[Finding]:
        self.checkpoint()
        data = Source.of([row.feeds for row in rows])
        session = DebugSession(self.source, artifact, data, config, self.source.model)
        return session.rank(session.measure(CustomMetrics()), self.checkpoint)

    def _decided(self, config: Settings) -> Draft:
        if self._asked is None or self._asked[1].config is not config or self._asked[0] != config:
            self._asked = config.replace(), self.decide(config)
        return self._asked[1]

    def _collected_for(self, draft: Draft) -> Collected:
        if self._seen and self._seen[0] is draft:
            return self._seen[2]
        watch = stages.watchlist(draft, self._thorough)
        if self._seen:
            before, watched, collected = self._seen
            if before.graph.folds.keys() == draft.graph.folds.keys() and watched.covers(watch):
                return collected
        self._seen = draft, watch, stages.observe(draft, self.calibration, watch)
        return self._seen[2]


class Costs:
    """What it costs to run each layer in float, counted in multiplications on one batch."""

    def __init__(self, graph: FloatGraph, batch: Batch) -> None:
        graph = graph.flat()
        layers = [x for node in graph.graph if (x := Weights.of(node)) and node.op_type != "Gather"]
        # A transposed convolution multiplies each input by its weights, and the others each output.
        tensors = [
            name_of(operand(x.node) if x.node.op_type == "ConvTranspose" else x.node.outputs[0])
            for x in layers
        ]
        values = Session(graph.model, tensors, lean=True)(batch.feeds) if layers else []
        self.by_layer: Counter[str] = Counter()
        for weights, value in zip(layers, values, strict=True):
            channels = weights.shape[0 if weights.node.op_type == "ConvTranspose" else weights.axis]
            for scope in graph.scopes.get(name_of(weights.node), ())[-1:]:
                self.by_layer[scope.path] += value.size * math.prod(weights.shape) // channels

    def of(self, layers: Iterable[str]) -> float:
        """Even the lightest layer in float costs a conversion on each side."""
        toll = self.by_layer.total() / max(len(self.by_layer), 1) / 4
        return sum(self.by_layer[layer] + toll for layer in layers) + 1e-9

    def by_harm_for_cost(self, findings: Iterable[Finding]) -> list[Finding]:
        """The findings in the order in which float layers buy the most accuracy."""
        return sorted(findings, key=lambda finding: -finding.score / self.of(finding.float_layers))
