"""From statistics and weights to each site's scale and zero point."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from eightfold import arithmetic
from eightfold.arithmetic import Array
from eightfold.calibration.collect import Calibration
from eightfold.errors import ConfigError, ModelError
from eightfold.graph.editing import Editor
from eightfold.graph.weights import Weights, slabs, weight_sites, weighted_layers
from eightfold.passes import Draft
from eightfold.plan import Plan, Site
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


def untranspose_blocks(draft: Draft, calibration: Calibration) -> Draft:
    """ONNX Runtime's 4-bit kernel takes no Gemm with transB, as PyTorch's Linear exports."""
    editor = Editor(draft.graph.graph)
    for weights, site in list(weight_sites(draft.graph.graph, draft.plan)):
        if site.format.block_size and weights.axis == 0:
            editor.set_constant(weights.node, weights.index, weights.rows().T, "weight")
            del weights.node.attributes["transB"]
    editor.finish()
    return draft


def scale_activations(draft: Draft, calibration: Calibration) -> Draft:
    """Fill in the activation sites. A group covers the ranges of all its members."""
    plan, half = draft.plan, draft.config.float16
    groups: dict[str, list[float]] = {}
    ranges = activation_ranges(plan, draft.statistics)
    for site in plan.sites:
        if site.name in ranges:
            groups.setdefault(site.group or site.name, []).extend(ranges[site.name])

    def scaled() -> Iterator[Site]:
        for site in plan.sites:
            if bounds := groups.get(site.group or site.name):
                low, high = np.float32(min(bounds)), np.float32(max(bounds))
                scale, zero_point = arithmetic.qparams(low, high, site.format)
                yield site.with_qparams(storable(scale, half), zero_point)

    return replace(draft, plan=plan.updated(scaled()))


def scale_weights(draft: Draft, calibration: Calibration) -> Draft:
    """Fill in the weight sites. Activations come first, since a bias's scale depends on them."""
    sites = []
    for weights, site in weight_sites(draft.graph.graph, draft.plan):
        scale, zero_point = _weight_qparams(weights, site)
        sites.append(site.with_qparams(storable(scale, draft.config.float16), zero_point))
    return widen_for_biases(replace(draft, plan=draft.plan.updated(sites)))


def widen_for_biases(draft: Draft) -> Draft:
    """Widen the weight scale of each channel whose bias would overflow int32."""
    if not draft.target.integer_bias:
        return draft
    sites = []
    for weights, site, source in weighted_layers(draft.graph, draft.plan):
        if source and source.scale is not None and weights.bias is not None:
            scale, zero_point = site.qparams
            floor = arithmetic.bias_safe_scale(weights.bias, source.scale)
            scale = np.maximum(scale, floor if site.format.per_channel else floor.max())
            sites.append(site.with_qparams(scale, zero_point))
    return replace(draft, plan=draft.plan.updated(sites))


def storable(scale: Any, half: bool) -> Array:
    """For a float16 file, the next scale up that float16 holds, which is never zero."""
    if not half:
        return np.asarray(scale)
    nearest = np.minimum(scale, np.finfo(np.float16).max).astype(np.float16)
    above = np.nextafter(nearest, np.finfo(np.float16).max)
    return np.asarray(np.where(nearest < scale, above, nearest), np.float32)


def _weight_qparams(weights: Weights, site: Site) -> tuple[Array, Array]:
    assert site.quanter is not None
    rows, format = weights.rows(), site.format
    if size := format.block_size:
        sharing = np.pad(rows, [(0, 0), (0, -rows.shape[1] % size)]).reshape(-1, size)
    else:
        sharing = rows if format.per_channel else rows.reshape(1, -1)
    if not np.isfinite([rows.min(), rows.max()]).all():
        raise ModelError(f"The weights of layer {site.layer!r} hold NaN or infinity.")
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
        return (scale.T, zero_point.T) if weights.axis else (scale, zero_point)
    return (scale, zero_point) if format.per_channel else (scale[0], zero_point[0])
