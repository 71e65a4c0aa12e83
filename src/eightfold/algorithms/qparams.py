"""From statistics and weights to each site's scale and zero point.

scale = (high - low) / (number of codes - 1), as in Jacob et al., 2018.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product

import numpy as np

from eightfold import arithmetic
from eightfold.arithmetic import Array, Format
from eightfold.calibration.collect import Calibration, Watchlist
from eightfold.errors import ConfigError, ModelError
from eightfold.graph.storage import origin_of
from eightfold.graph.weights import Weights, slabs, weight_sites, weighted_layers
from eightfold.passes import Choices, Draft, Pass
from eightfold.plan import Plan, Site
from eightfold.rewrites.constants import TransposeWeights
from eightfold.statistics import Statistics


def activation_ranges(plan: Plan, statistics: Statistics) -> dict[str, tuple[float, float]]:
    """The range that each site's own quanter chooses, by site name."""
    ranges = {}
    for site in plan.sites:
        if site.kind != "weight" and site.quanter and not site.format.dynamic:
            low, high = site.quanter.choose_range(statistics[site.tensor], site.format)
            if not -np.inf < low <= high < np.inf:
                raise ConfigError(f"{site.quanter!r} chose {low}..{high} for {site.tensor!r}.")
            ranges[site.name] = float(low), float(high)
    return ranges


@dataclass(frozen=True)
class ActivationScales(Pass):
    """Computes the activations' qparams. A group's range covers those of all its members."""

    def needs(self, draft: Draft) -> Watchlist:
        return Watchlist.for_plan(draft.plan)

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        ranges, groups = activation_ranges(draft.plan, draft.statistics), dict[str, list[float]]()
        for site in draft.plan.sites:
            groups.setdefault(site.group or site.name, []).extend(ranges.get(site.name, ()))
        for site in draft.plan.sites:
            if bounds := groups[site.group or site.name]:
                low, high = np.float32(min(bounds)), np.float32(max(bounds))
                scale, zero_point = arithmetic.qparams(low, high, site.format)
                yield site.with_qparams(storable(scale, draft.config.float16), zero_point)


@dataclass(frozen=True)
class WeightScales(Pass):
    """Computes the scale and zero point of each weight site."""

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        for weights, site in list(weight_sites(draft.graph.graph, draft.plan)):
            source = draft.plan.site_for((site.layer, 0), None)
            has_blocks = site.format.block_size or (source and source.format.block_size)
            if has_blocks and not weights.has_blocks_first:
                # ONNX Runtime's 4-bit kernel takes no Gemm with transB, as PyTorch's Linear has.
                yield TransposeWeights(site.layer)
                weights = replace(weights, axis=1)
            scale, zero_point = _weight_qparams(weights, site, origin_of(draft.source.model))
            yield site.with_qparams(storable(scale, has_half_scales(site, draft)), zero_point)


@dataclass(frozen=True)
class WidenForBiases(Pass):
    """Widens the weight scale of each channel whose bias would overflow int32."""

    def choose(self, draft: Draft, calibration: Calibration) -> Choices:
        if not draft.target.integer_bias:
            return
        for weights, site, source in weighted_layers(draft.graph, draft.plan):
            if source and source.scale is not None and weights.bias is not None:
                scale, zero_point = site.qparams
                floor = arithmetic.bias_safe_scale(weights.bias, source.scale)
                scale = np.maximum(scale, floor if site.format.per_channel else floor.max())
                yield site.with_qparams(scale, zero_point)


def has_half_scales(site: Site, draft: Draft) -> bool:
    """Whether the file holds a weight site's scales as float16, as it can those of blocks."""
    return draft.config.float16 or bool(site.format.block_size and draft.target.folds_weights)


def block_qparams(
    rows: Array, format: Format, importance: Array, shares: Sequence[float], half: bool
) -> tuple[Array, Array]:
    """The qparams, as (blocks, rows), with the least sum of `importance` times squared error.

    Each end of a block's min-max range tries these `shares`. `importance` is by column.
    """
    assert format.block_size is not None
    size, found = format.block_size, []
    padding = (0, -rows.shape[1] % size)
    weight = np.pad(importance, padding).astype(np.float32).reshape(-1, 1, size)
    for part in slabs(rows):
        columns = np.ascontiguousarray(np.pad(rows[part].T, [padding, (0, 0)]))
        blocks = columns.reshape(len(weight), size, -1)
        low, high = blocks.min(axis=1, keepdims=True), blocks.max(axis=1, keepdims=True)
        candidates, costs = [], []
        for low_share, high_share in product(shares, repeat=2):
            scale, zero_point = arithmetic.qparams(low * low_share, high * high_share, format)
            scale = storable(scale, half)
            error = arithmetic.fake_quantize(blocks, scale, zero_point, format) - blocks
            candidates.append((scale, zero_point))
            costs.append(weight @ np.square(error, out=error))
        best = np.argmin(costs, axis=0)[None, None]
        found.append(np.take_along_axis(np.array(candidates), best, axis=0)[0, :, :, 0])
    scale, zero_point = np.concatenate(found, axis=-1)
    return scale, zero_point


def storable(scale: Array, half: bool) -> Array:
    """For a float16 file, the next scale up that float16 holds, which is never zero."""
    if not half:
        return np.asarray(scale)
    nearest = np.minimum(scale, np.finfo(np.float16).max).astype(np.float16)
    above = np.nextafter(nearest, np.finfo(np.float16).max)
    return np.asarray(np.where(nearest < scale, above, nearest), np.float32)


def _weight_qparams(weights: Weights, site: Site, origin: str) -> tuple[Array, Array]:
    assert site.quanter is not None
    rows, format = weights.rows(), site.format
    if size := format.block_size:
        sharing = np.pad(rows, [(0, 0), (0, -rows.shape[1] % size)]).reshape(-1, size)
    else:
        sharing = rows if format.per_channel else rows.reshape(1, -1)
    if not np.isfinite([rows.min(), rows.max()]).all():
        raise ModelError(f"The weights of layer {site.layer!r}{origin} hold NaN or infinity.")
    ranges = [site.quanter.choose_weight_ranges(sharing[part], format) for part in slabs(sharing)]
    low, high = map(np.concatenate, zip(*ranges, strict=True))
    scale, zero_point = arithmetic.qparams(low, high, format)
    if format.pair_safe:
        parts = (rows[part].T for part in slabs(rows))
        floor = np.concatenate(
            [arithmetic.pair_safe_scale(x, weights.input_channels) for x in parts]
        )
        scale = np.maximum(scale, floor if format.per_channel else floor.max())
    if format.block_size:
        scale, zero_point = (x.reshape(len(rows), -1) for x in (scale, zero_point))
        return (scale.T, zero_point.T) if weights.has_blocks_first else (scale, zero_point)
    return (scale, zero_point) if format.per_channel else (scale[0], zero_point[0])
