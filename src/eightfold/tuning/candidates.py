"""Makes the quantized model for any config from one calibration, and ranks its layers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any

from eightfold import stages
from eightfold.calibration.collect import Watchlist, collect
from eightfold.config import QuantConfig
from eightfold.data import Dataset, InputSpec, Source
from eightfold.debugging.findings import Finding
from eightfold.debugging.options import QuantizationDebugOptions
from eightfold.debugging.subject import Subject
from eightfold.errors import ConfigError
from eightfold.graph.float_graph import FloatGraph
from eightfold.result import QuantizedModel
from eightfold.tuning.costs import float_costs

_RANKING_SAMPLES = 16


class Candidates:
    """`checkpoint` is called before each batch, and may raise to stop the work."""

    def __init__(
        self,
        source: FloatGraph,
        config: QuantConfig,
        calibration: Dataset,
        checkpoint: Callable[[], None],
    ) -> None:
        self._source, self._checkpoint = source, checkpoint
        self._calibration = self._interruptible(calibration)
        draft = stages.decide(source, config)
        self._folded, sites = draft.graph, draft.plan.sites
        # A layer in float can give a range of its own to a site that had only shared one.
        self._seen = {s.tensor for s in sites if s.kind != "weight" and s.rule != "constant"}
        watch = Watchlist.for_plan(draft.plan, moments=True, thorough=True)
        watch = replace(watch, tensors=self._seen, histograms=self._seen)
        self._statistics = collect(draft.graph, calibration, watch)
        # Ranking on calibration samples leaves the held-out ones to judge choices they never saw.
        rows = (row for batch in calibration for row in calibration.rows_of(batch))
        self._rows = list(islice(rows, _RANKING_SAMPLES))

    def quantizes_weights(self, config: QuantConfig) -> bool:
        try:
            return any(s.kind == "weight" for s in stages.decide(self._source, config).plan.sites)
        except ConfigError:
            return False

    def build(self, config: QuantConfig) -> QuantizedModel:
        draft = stages.decide(self._source, config)
        is_seen = self._seen.issuperset(Watchlist.for_plan(draft.plan, moments=False).tensors)
        statistics = self._statistics if is_seen else stages.observe(draft, self._calibration)
        return stages.finish(stages.calibrate(draft, statistics, self._calibration))

    def rank(self, model: QuantizedModel) -> list[Finding]:
        self._checkpoint()
        rows = self._interruptible(Dataset([x.feeds for x in self._rows], self._calibration.inputs))
        subject = Subject.of(self._source, model, rows.source)
        return subject.rank(subject.survey(QuantizationDebugOptions()), self._checkpoint)

    def costs(self) -> Counter[str]:
        return float_costs(self._folded, self._rows[0])

    def _interruptible(self, dataset: Dataset) -> Dataset:
        def read(inputs: Sequence[InputSpec] | None) -> Iterator[Any]:
            for item in dataset.source.read(inputs):
                self._checkpoint()
                yield item

        return Dataset(Source(read, dataset.source.length), dataset.inputs)
