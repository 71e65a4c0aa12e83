"""The size budget: each layer gets 4 or 8 bits, by the harm that each byte takes away.

The harms of layers add up, so this is a knapsack, as in HAWQ-V3 (Yao et al., 2021). It is filled
greedily: from the smallest file, always take the step that removes the most harm for each byte.
`evaluate/rounding_harm.py` measures the harm, and high effort rounds the weights with GPTQ.
"""

from __future__ import annotations

import heapq
import logging
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from eightfold import arithmetic
from eightfold.algorithms.qparams import block_qparams, has_half_scales
from eightfold.algorithms.tied_weights import ShareTables
from eightfold.arithmetic import Array
from eightfold.backends.base import Artifact
from eightfold.config.resolution import Resolver
from eightfold.errors import ConfigError
from eightfold.evaluate.check import reconciled
from eightfold.evaluate.rounding_harm import rounding_harms
from eightfold.files import scratch_folder
from eightfold.graph.storage import source_bytes
from eightfold.graph.weights import Weights, slabs, weight_sites
from eightfold.passes import Draft
from eightfold.pipeline import Pipeline
from eightfold.plan import Origin, Site
from eightfold.progress import step
from eightfold.quant_config import QuantConfig
from eightfold.quanters import AUTO, Auto
from eightfold.recipe import PLAIN, THOROUGH

_log = logging.getLogger(__name__)

_BLOCK_SIZES = (128, 64, 32)
_SAMPLED_ROWS = 256
# What the accuracy passes may add to a file for each layer: a Mul and its entries in the plan, and
# for each input channel a float32 factor and its record. A file that is still too large is redone.
_BYTES_PER_LAYER, _BYTES_PER_INPUT = 512, 7


@dataclass(frozen=True)
class Sized:
    """One graph's file, with the config that makes it again, and its measured bytes."""

    config: QuantConfig
    artifact: Artifact
    size: int


@dataclass(frozen=True)
class _Option:
    """A way to store a unit: its quanter (`None` as configured), bytes and squared error."""

    quanter: Auto | None
    size: int
    noise: float


@dataclass(frozen=True, eq=False)
class _Unit:
    """Layers that must have one format, since they share weights or a name.

    Attributes:
        options: From the smallest to the 8 bits of the config.
    """

    layers: list[tuple[Weights, Site]]
    options: list[_Option]


_Picks = dict[_Unit, int]
"""The index of each unit's option."""


@step("Choosing widths")
def within_size(
    sources: Sequence[tuple[Pipeline, QuantConfig]],
    max_bytes: int,
    float_bytes: int | None = None,
) -> list[Sized]:
    """The most accurate files found, one for each pipeline, that together fit in `max_bytes`.

    Args:
        float_bytes: What an error gives sizes as a share of. By default, the sources' bytes.

    Raises:
        ConfigError: If no files are that small. It gives the smallest share that can be met.
    """
    graphs = [_Graph(pipeline, config) for pipeline, config in sources]
    units = [unit for graph in graphs for unit in graph.units]
    smallest = dict.fromkeys(units, 0)
    floor = sum(graph.build(smallest, PLAIN.effort).size for graph in graphs)
    if floor > max_bytes:
        whole = float_bytes or sum(source_bytes(each.source.model) for each, _ in sources)
        target = sources[0][1].target
        raise ConfigError(_too_small(max_bytes / whole, floor / whole, bool(units), target))
    spare = max_bytes - floor - sum(graph.allowance for graph in graphs)
    gains = dict.fromkeys(units, 1.0)
    if 0 < spare < sum(unit.options[-1].size - unit.options[0].size for unit in units):
        gains = {unit: gain for graph in graphs for unit, gain in graph.gains().items()}
    effort, retries = THOROUGH.effort, 0
    while True:
        picks = _filled(gains, spare)
        files = [graph.build(picks, effort) for graph in graphs]
        if (excess := sum(file.size for file in files) - max_bytes) <= 0:
            return files
        _log.info("The file is %d bytes too large, so more layers get 4 bits.", excess)
        spent = sum(unit.options[at].size - unit.options[0].size for unit, at in picks.items())
        spare, retries = spent - (excess << retries), retries + 1
        if not spent:
            _log.warning(
                "The size budget leaves no room for the accuracy passes. Raise it a little."
            )
            effort = PLAIN.effort  # That file was measured above, and fits.


def file_bytes(artifact: Artifact) -> int:
    """The bytes that saving really writes, which for a large model `size` only estimates."""
    with scratch_folder() as folder:
        artifact.save(Path(folder, f"model{artifact.backend.suffix}"))
        return sum(path.stat().st_size for path in Path(folder).iterdir())


def _too_small(wanted: float, least: float, has_four_bits: bool, target: str) -> str:
    why = "with 4 bits in every layer that can have them"
    if not has_four_bits:
        why = f"since the target {target!r}, with this config, stores no layer smaller in 4 bits"
    return (
        f"No file is as small as {wanted:.3g} of the float model. The smallest max_size that can "
        f"be met is {math.ceil(least * 1000) / 1000:g}, {why}."
    )


def _filled(gains: dict[_Unit, float], spare: int) -> _Picks:
    """Spend `spare` bytes. `gains` has each unit's harm for a unit of squared error."""
    units, picks = list(gains), dict.fromkeys(gains, 0)

    def steps(number: int) -> Iterator[tuple[float, int, int, int]]:
        unit = units[number]
        now = unit.options[start := picks[unit]]
        for end, option in enumerate(unit.options[start + 1 :], start + 1):
            worth = gains[unit] * (now.noise - option.noise) / (option.size - now.size)
            yield -worth, number, start, end

    waiting = sorted(step for number in range(len(units)) for step in steps(number))
    while waiting:
        _, number, start, end = heapq.heappop(waiting)
        unit = units[number]
        cost = unit.options[end].size - unit.options[start].size
        if picks[unit] == start and cost <= spare:
            picks[unit], spare = end, spare - cost
            for option in steps(number):
                heapq.heappush(waiting, option)
    return picks


class _Graph:
    """One graph's units, and the file for any choice among their options.

    Attributes:
        allowance: The bytes to keep back for what the accuracy passes add.
    """

    def __init__(self, pipeline: Pipeline, config: QuantConfig) -> None:
        # Repair would leave layers in float, whatever that does to the size.
        self._pipeline, self._config = pipeline, config.replace(repair=False)
        self._draft = draft = pipeline.placed(self._config)
        layers = list(weight_sites(draft.graph.graph, draft.plan))
        self.allowance = sum(
            _BYTES_PER_LAYER + _BYTES_PER_INPUT * weights.input_channels for weights, _ in layers
        )
        groups = filter(self._is_open, self._sharing_a_format(layers))
        units = (_Unit(group, self._options(group)) for group in groups)
        self.units = [unit for unit in units if len(unit.options) > 1]

    def build(self, picks: _Picks, effort: str) -> Sized:
        config, scopes = self._config.replace(effort=effort), self._draft.graph.scopes
        resolver = Resolver(self._config, scopes)
        quanters = {
            self._path(site): quanter
            for unit in self.units
            if (quanter := unit.options[picks[unit]].quanter)
            for _, site in unit.layers
        }
        sites = {self._path(x): x for x in self._draft.plan.sites if x.kind == "weight"}
        for path, site in sites.items():
            setting = resolver(site.layer).setting
            source = self._draft.plan.site_for((site.layer, 0), None)
            if source and source.format.is_per_token:  # A rule does not get that by default.
                setting = replace(setting, activation=source.quanter)
            if quanter := quanters.get(path):
                # The kernel for blocks takes floats, and rounds them block by block as it runs.
                activation = None if quanter.block_size else setting.activation
                config.add_layer_config(path, activation, quanter)
            elif any(scope.path in quanters for scope in scopes.get(site.layer, ())):
                # It would otherwise inherit the rule of the block around it.
                config.add_layer_config(path, setting.activation, setting.weight)
        artifact = self._pipeline.build(config)
        # The check will note in the file's plan any layer that the runtime leaves in float.
        return Sized(config, artifact, file_bytes(reconciled(artifact)[0]))

    def gains(self) -> dict[_Unit, float]:
        """Each unit's harm at the output for a unit of squared error, in its best 4-bit format."""
        probed = {unit: unit.options[-2] for unit in self.units}
        rounding: dict[Weights, Callable[[], Array]] = {}
        for unit, option in probed.items():
            for weights, _ in unit.layers:
                rounding[weights] = _Rounding(weights, option.quanter, self._draft).of_all
        layers = [[weights for weights, _ in unit.layers] for unit in self.units]
        harms = rounding_harms(self._draft.graph, self._pipeline.calibration, layers, rounding)
        return {
            unit: harm / max(probed[unit].noise, 1e-30)
            for unit, harm in zip(self.units, harms, strict=True)
        }

    def _path(self, site: Site) -> str:
        """The name by which a rule picks a site's layer. Empty if there is none."""
        scopes = self._draft.graph.scopes.get(site.layer)
        return scopes[-1].path if scopes else ""

    def _sharing_a_format(
        self, layers: list[tuple[Weights, Site]]
    ) -> list[list[tuple[Weights, Site]]]:
        heads = {table.layer: head.tensor for table, head, _ in ShareTables().ties(self._draft)}
        groups: list[tuple[set[tuple[str, str]], list[tuple[Weights, Site]]]] = []
        for weights, site in layers:
            keys = {("layer", self._path(site)), ("weights", heads.get(site.layer, site.tensor))}
            members = [(weights, site)]
            for group in [group for group in groups if group[0] & keys]:
                groups.remove(group)
                keys, members = keys | group[0], group[1] + members
            groups.append((keys, members))
        return [members for _, members in groups]

    def _is_open(self, layers: list[tuple[Weights, Site]]) -> bool:
        """Whether rules can name the layers, and the user has not chosen their weights' format."""
        return all(
            self._path(site)
            and site.format.bits > 4
            and (site.origin is Origin.GLOBAL or site.quanter == AUTO)
            for _, site in layers
        )

    def _options(self, layers: list[tuple[Weights, Site]]) -> list[_Option]:
        target = self._draft.target
        quanters = [
            Auto(bits=4, block_size=size)
            for size in _BLOCK_SIZES
            if all(target.takes_blocks(weights, size) for weights, _ in layers)
        ]
        if self._config.integer_io:  # Blocks would take the layers at the ends out of integers.
            quanters = []
        if not quanters and target.packs_weights:
            quanters = [Auto(bits=4)]
        # A tied table, or a second reader of some weights, adds no bytes.
        tied = len(layers) > 1 and {x.layer for x, _, _ in ShareTables().ties(self._draft)}
        stored = {x.value: x for x, site in layers if site.layer not in (tied or ())}.values()
        options: list[_Option] = []
        for quanter in (*quanters, None):
            parts = [_Rounding(weights, quanter, self._draft) for weights in stored]
            option = _Option(quanter, sum(x.size() for x in parts), sum(x.noise() for x in parts))
            options = [*(each for each in options if each.size < option.size), option]
        return options


class _Rounding:
    """One layer's weights, rounded to the nearest codes of a quanter, or else of 8 bits."""

    def __init__(self, weights: Weights, quanter: Auto | None, draft: Draft) -> None:
        self._weights, self._format = weights, draft.target.weight_format(quanter or AUTO, "size")
        site = Site("weight", "", self._format, "")
        self._scale_bytes = 2 if has_half_scales(site, draft) else 4

    def size(self) -> int:
        """The bytes of the codes, the scales and the zero points."""
        format, count = self._format, math.prod(self._weights.shape)
        channels, per_code = self._weights.shape[self._weights.axis], 0.5 if format.is_packed else 1
        if not format.block_size:
            return math.ceil(count * per_code + channels * (self._scale_bytes + 1))
        blocks = channels * math.ceil(count / channels / format.block_size)
        per_block = self._scale_bytes + (0 if format.symmetric else per_code)
        return math.ceil(count * per_code + blocks * per_block)

    def noise(self) -> float:
        """The squared error as a share of the weights' energy, on a sample of the rows."""
        rows = self._weights.rows()
        rows = np.ascontiguousarray(rows[:: math.ceil(len(rows) / _SAMPLED_ROWS)])
        error = self._rounded(rows) - rows
        return float(np.square(error).sum() / (np.square(rows).sum() + 1e-30))

    def of_all(self) -> Array:
        return self._weights.from_rows(self._rounded(self._weights.rows()))

    def _rounded(self, rows: Array) -> Array:
        format, inputs = self._format, rows.shape[1]
        rounded = np.empty_like(rows)
        for part in slabs(rows):
            some = rows[part]
            if size := format.block_size:
                found = block_qparams(some, format, np.ones(inputs), [1], half=False)
                scale, zero_point = (np.repeat(x, size, axis=0)[:inputs].T for x in found)
            else:
                ends = some.min(axis=1, keepdims=True), some.max(axis=1, keepdims=True)
                scale, zero_point = arithmetic.qparams(*ends, format)
            rounded[part] = arithmetic.fake_quantize(some, scale, zero_point, format)
        return rounded
