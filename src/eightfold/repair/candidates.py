"""Makes the artifact for any config from one calibration, and ranks and costs its layers."""

import math
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from eightfold import stages
from eightfold.analysis.debug_session import DebugSession
from eightfold.analysis.findings import Finding
from eightfold.analysis.layer_statistics import CustomMetrics
from eightfold.analysis.remedies import IN_INTEGERS, Remedy
from eightfold.backends.base import Artifact
from eightfold.calibration.collect import Calibration, Watchlist
from eightfold.config.settings import Settings
from eightfold.data import Batch, Source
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
        self._seen: tuple[Draft, Watchlist] | None = None
        self._asked: Draft | None = None  # The config that is asked about is usually built next.

    def build(self, config: Settings) -> Artifact:
        """The same bytes as `stages.quantize_graph` gives."""
        return stages.write(stages.run_effort(self.observed(config), self.calibration))

    def to_repair(self, culprits: list[Finding]) -> list[Finding]:
        return culprits

    def decide(self, config: Settings) -> Draft:
        return stages.decide(self.source, config)

    def observed(self, config: Settings) -> Draft:
        """The config's draft, with its statistics."""
        asked, self._asked = self._asked, None
        draft = asked if asked and asked.config is config else self.decide(config)
        return replace(draft, statistics=self._saved or self._statistics_for(draft))

    def quantizes_weights(self, config: Settings) -> bool:
        try:
            self._asked = self.decide(config)
        except NothingToQuantizeError:
            return False
        return any(site.kind == "weight" for site in self._asked.plan.sites)

    def rank(self, artifact: Artifact, config: QuantConfig, rows: Sequence[Batch]) -> list[Finding]:
        self.checkpoint()
        data = Source.of([row.feeds for row in rows])
        session = DebugSession(self.source, artifact, data, config, self.source.model)
        return session.rank(session.measure(CustomMetrics()), self.checkpoint)

    def _statistics_for(self, draft: Draft) -> Statistics:
        watch = stages.watchlist(draft, self._thorough)
        if self._seen:
            before, watched = self._seen
            if before.graph.folds.keys() == draft.graph.folds.keys() and watched.covers(watch):
                return before.statistics
        statistics = stages.observe(draft, self.calibration, watch)
        self._seen = replace(draft, statistics=statistics), watch
        return statistics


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
