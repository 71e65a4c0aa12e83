"""Finds the rewrites of a QAT model whose own record of them is missing, or out of date.

Keras models up to version 2 and module states of version 1 have no record. And `set_weights` can
give a Keras model the smoothing scales of another, since a list of arrays carries none.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import TYPE_CHECKING

import numpy as np

from eightfold.algorithms.equalization import Equalize
from eightfold.algorithms.patch_embedding import cuts_patches
from eightfold.arithmetic import Array
from eightfold.errors import ModelError
from eightfold.graph.editing import clamp_bounds, name_of
from eightfold.graph.float_graph import SmoothingKey
from eightfold.graph.weights import Weights, weighted_layers
from eightfold.passes import Draft, carry_out
from eightfold.placement.operators import is_transformer
from eightfold.recipe import recipe_of
from eightfold.rewrites.base import Rewrite
from eightfold.rewrites.groups import Group, by_input, group_before
from eightfold.rewrites.images import MultiplyPatches
from eightfold.rewrites.smoothing import ScaleChannels, ScaleGroup, ScaleInputs, ScaleTable

if TYPE_CHECKING:
    from eightfold.training.trained import TrainedSmoothing

Missing = Mapping[SmoothingKey, Array]


def recovered(draft: Draft, recorded: list[Rewrite] | None, smoothing: TrainedSmoothing) -> Draft:
    """The trained draft, with the rewrites that give it the smoothing of its quantizers."""
    kept = list(_find_patch_embed_rewrites(draft)) if recorded is None else recorded
    draft = carry_out((x for x in kept if not isinstance(x, ScaleChannels | ScaleTable)), draft)
    # Smoothing that folds into constants is free, so it is tried before and after the groups.
    for find in (partial(_inputs, must_fold=True), _find_group_rewrites, _inputs, _tables):
        draft = carry_out(find(draft, smoothing.missing(draft.graph)), draft)
    for _, name in smoothing.missing(draft.graph):
        raise ModelError(
            f"The smoothing scales of {name!r} do not fit the layers around it. Load the weights "
            "into a model that was prepared from the same layers and the same config."
        )
    return draft


def _find_patch_embed_rewrites(draft: Draft) -> Iterator[Rewrite]:
    """Yield a MatMul rewrite for each patch embedding whose output was float in training."""
    if recipe_of(draft.config).is_plain or not is_transformer(draft.graph.graph):
        return
    for weights, site, source in weighted_layers(draft.graph, draft.plan):
        node = weights.node
        results = [node.outputs[0], *(x.outputs[0] for x in node.successors() if clamp_bounds(x))]
        is_rounded = any(draft.plan.output_site(value.name) for value in results)
        lacks_site = draft.target.needs_output_site(node) and not is_rounded
        if source and source.edges and lacks_site and cuts_patches(weights):
            yield MultiplyPatches(site.layer)


def _inputs(draft: Draft, missing: Missing, must_fold: bool = False) -> Iterator[Rewrite]:
    layers = [
        weights
        for weights, site, source in weighted_layers(draft.graph, draft.plan)
        if source and ("input", site.layer) in missing
    ]
    for siblings in by_input(layers).values():
        names = [name_of(x.node) for x in siblings]
        folds = _can_fold_smoothing(draft, siblings, missing)
        if folds or not must_fold:
            yield ScaleInputs(missing["input", names[0]], names, folds)


def _can_fold_smoothing(draft: Draft, siblings: list[Weights], missing: Missing) -> bool:
    """Whether every tensor and layer on the chain to fold was trained with the same scales."""
    if (chain := group_before(siblings)) is None:
        return False
    scales, tensors = missing["input", name_of(siblings[0].node)], _rounded(draft, chain)
    keys = [*(("tensor", x) for x in tensors), *(("output", x) for x in _makers(draft, chain))]
    are_alike = all(x in missing and np.allclose(missing[x], scales, 1e-4, 0) for x in keys)
    is_clipped = any(("ceiling", name) in missing for name in tensors)
    return are_alike and is_clipped == (chain.ceiling < np.inf)


def _find_group_rewrites(draft: Draft, missing: Missing) -> Iterator[Rewrite]:
    for group in Equalize().groups(draft):
        # Prefer the layers' output scales, since SmoothQuant may have scaled a tensor once more.
        keys = [("output", name) for name in _makers(draft, group)[:1]]
        keys = keys or [("tensor", name) for name in _rounded(draft, group)]
        if keys and all(key in missing for key in keys):
            yield ScaleGroup.of(group, missing[keys[0]])


def _tables(draft: Draft, missing: Missing) -> Iterator[Rewrite]:
    """Yield a rewrite for each tied embedding table, to undo its head's smoothing on its rows."""
    for weights, site, _ in list(weighted_layers(draft.graph, draft.plan)):
        if weights.node.op_type == "Gather" and ("input", site.layer) in missing:
            yield ScaleTable(site.layer, missing["input", site.layer])


def _rounded(draft: Draft, group: Group) -> list[str]:
    """The group's tensors that had a quantizer of their own."""
    trained = {site.tensor for site in draft.plan.sites if site.quanter and site.scale is not None}
    return [name_of(value) for value in group.tensors if value.name in trained]


def _makers(draft: Draft, group: Group) -> list[str]:
    return [name for name in map(name_of, group.makers) if draft.plan.weight_site(name)]
