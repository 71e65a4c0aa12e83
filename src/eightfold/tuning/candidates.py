"""Makes the quantized model for any config from one calibration, and ranks its layers."""

import json
import tempfile
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

from eightfold import stages
from eightfold.analysis.debug_session import DebugSession
from eightfold.analysis.layer_statistics import CustomMetrics
from eightfold.analysis.remedies import Finding
from eightfold.calibration.collect import Calibration, Watchlist, collect
from eightfold.data import Batch, Dataset, InputSpec, Source
from eightfold.graph.float_graph import FloatGraph
from eightfold.graph.session import Session
from eightfold.placement.place import NothingToQuantizeError
from eightfold.quant_config import QuantConfig
from eightfold.result import QuantizedModel

_RANKING_SAMPLES = 16
_RUNS = 3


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
        self._inputs, self._calibration = (
            calibration.inputs,
            Calibration(self._interruptible(calibration)),
        )
        draft = stages.decide(source, config)
        self._folded, sites = draft.graph, draft.plan.sites
        # A layer in float can give a range of its own to a site that had only shared one.
        self._seen = {s.tensor for s in sites if s.kind != "weight" and s.scale is None}
        watch = Watchlist.for_plan(draft.plan, moments=True, thorough=True)
        watch = replace(watch, tensors=self._seen, histograms=self._seen)
        self._statistics = collect(draft.graph, Calibration(calibration), watch)
        # Ranking on calibration samples leaves the held-out ones to judge choices they never saw.
        rows = (row for batch in calibration for row in calibration.rows_of(batch))
        self._rows = list(islice(rows, _RANKING_SAMPLES))

    def quantizes_weights(self, config: QuantConfig) -> bool:
        try:
            return any(s.kind == "weight" for s in stages.decide(self._source, config).plan.sites)
        except NothingToQuantizeError:
            return False

    def build(self, config: QuantConfig) -> QuantizedModel:
        draft = stages.decide(self._source, config)
        is_seen = self._seen.issuperset(Watchlist.for_plan(draft.plan, moments=False).tensors)
        statistics = self._statistics if is_seen else stages.observe(draft, self._calibration)
        draft = stages.run_effort(replace(draft, statistics=statistics), self._calibration)
        return QuantizedModel(stages.write(draft), config, self._source.model)

    def rank(self, model: QuantizedModel) -> list[Finding]:
        self._checkpoint()
        rows = self._interruptible(Dataset([x.feeds for x in self._rows], self._inputs))
        session = DebugSession(
            self._source, model.artifact, rows.source, model.config, model.source
        )
        return session.rank(session.measure(CustomMetrics()), self._checkpoint)

    def costs(self) -> Counter[str]:
        return float_costs(self._folded, self._rows[0])

    def _interruptible(self, dataset: Dataset) -> Dataset:
        def read(inputs: Sequence[InputSpec] | None) -> Iterator[Any]:
            for item in dataset.source.read(inputs):
                self._checkpoint()
                yield item

        return Dataset(Source(read, dataset.source.length), dataset.inputs)


def float_costs(graph: FloatGraph, batch: Batch) -> Counter[str]:
    """The microseconds that each layer takes on `batch`, by the path that rules know it by."""
    with tempfile.TemporaryDirectory(prefix="eightfold-") as folder:
        session = Session(graph.model, threads=1, profile=Path(folder, "profile"))
        for _ in range(_RUNS):
            session(batch.feeds)
        # The runtime writes node names into its JSON unescaped.
        lines = session.end_profile().splitlines()
    times: dict[str, list[int]] = defaultdict(list)
    for line in lines:
        try:
            event = json.loads(line.rstrip(","))
        except ValueError:
            continue
        times[event["name"].removesuffix("_kernel_time")].append(event["dur"])
    costs: Counter[str] = Counter()
    for name, chain in graph.scopes.items():
        if chain and name in times:
            costs[chain[-1].path] += min(times[name])
    return costs
