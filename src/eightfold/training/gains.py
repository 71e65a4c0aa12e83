"""Writes the gains that training simulated into the trained graph, as the passes would have.

They are read from the quantizers' variables, so they hold however the weights were restored.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from eightfold.algorithms.balancing import apply_gains, streams_to_balance
from eightfold.algorithms.equalization import by_input, rescale, upstream_of
from eightfold.algorithms.smooth_quant import layer_for_gain
from eightfold.algorithms.streams import Stream
from eightfold.algorithms.tied_weights import read_codes_of_head
from eightfold.arithmetic import Array
from eightfold.errors import ModelError
from eightfold.graph.editing import name_of, operand
from eightfold.graph.float_graph import GainKey
from eightfold.graph.weights import Weights, weighted_layers
from eightfold.passes import Draft, Rewriter
from eightfold.plan import Plan

_ONE = np.ones(1, np.float32)


def write_gains(draft: Draft, wanted: Mapping[GainKey, Array]) -> Draft:
    """`wanted` is keyed as `FloatGraph.gains` is, but by sites where that has tensors."""
    if not wanted:
        return draft
    writer = _GainWriter(draft, wanted)
    # Folding costs nothing, so it comes first, and once more for what the streams have left.
    writer.smooth(must_fold=True)
    writer.balance()
    writer.smooth(must_fold=False)
    writer.restore_tables()
    if unmet := [name for kind, name in wanted if writer.missing(kind, name) is not None]:
        raise ModelError(
            f"The channel gains of {unmet[0]!r} do not fit the layers around it. Load the weights "
            "into a model that was prepared from the same layers and the same config."
        )
    return writer.draft


def on_their_tensors(draft: Draft) -> Plan:
    """The plan, with each site on the tensor that its edges now read."""
    nodes = {node.name: node for node in draft.graph.graph}
    return draft.plan.updated(
        replace(site, tensor=name_of(operand(nodes[site.edges[0][0]], site.edges[0][1])))
        for site in draft.plan.sites
        if site.edges
    )


class _GainWriter:
    def __init__(self, draft: Draft, wanted: Mapping[GainKey, Array]) -> None:
        self.draft, self._wanted = draft, wanted
        self._note_sites()

    def missing(self, kind: str, name: str) -> Array | None:
        """The part of a gain that is still to be written, if any."""
        place = self._tensors[name] if kind in ("tensor", "ceiling") else name
        written = self.draft.graph.gains.get((kind, place), _ONE)
        rest = self._wanted.get((kind, name), _ONE) / written
        return None if _are_equal(rest, _ONE) else rest

    def smooth(self, must_fold: bool) -> None:
        rewriter, plan = Rewriter(self.draft.graph), self.draft.plan
        layers = [x for x, site, source in weighted_layers(self.draft.graph, plan) if source]
        rest = {x: g for x in layers if (g := self.missing("input", name_of(x.node))) is not None}
        for siblings in by_input(list(rest)).values():
            gain, names = rest[siblings[0]], [name_of(x.node) for x in siblings]
            if (folds := self._can_fold(siblings, gain)) or not must_fold:
                added = map(layer_for_gain, rescale(rewriter, names, gain, folds))
                plan = replace(plan, layers=(*plan.layers, *added))
        rewriter.finish()
        self.draft = replace(self.draft, plan=plan)
        self._note_sites()

    def balance(self) -> None:
        streams = ((x, self._gain_of(x)) for x in streams_to_balance(self.draft))
        self.draft = apply_gains(self.draft, [(x, gain) for x, gain in streams if gain is not None])
        self._note_sites()

    def restore_tables(self) -> None:
        """A table that reads its head's codes must undo the head's gains on its rows."""
        rewriter, plan = Rewriter(self.draft.graph), self.draft.plan
        for weights, site, _ in list(weighted_layers(self.draft.graph, plan)):
            gain = self.missing("input", site.layer)
            if weights.node.op_type == "Gather" and gain is not None:
                plan = read_codes_of_head(rewriter, plan, site.layer, gain)
        rewriter.finish()
        self.draft = replace(self.draft, plan=plan)
        self._note_sites()

    def _note_sites(self) -> None:
        self.draft = replace(self.draft, plan=on_their_tensors(self.draft))
        # A site without a quanter only repeats another's codes.
        own = [site for site in self.draft.plan.sites if site.quanter and site.kind != "weight"]
        self._tensors = {site.name: site.tensor for site in own}
        self._sites_on: dict[str | None, list[str]] = {}
        for site in own:
            self._sites_on.setdefault(site.tensor, []).append(site.name)

    def _can_fold(self, siblings: list[Weights], gain: Array) -> bool:
        """Whether all that a fold would scale on its way was trained with this gain."""
        if (upstream := upstream_of(siblings)) is None:
            return False
        sites = [name for value in upstream.tensors for name in self._sites_on.get(value.name, ())]
        scaled = [self.missing("tensor", name) for name in sites]
        if upstream.layer and self.draft.plan.weight_site(maker := name_of(upstream.layer.node)):
            scaled.append(self.missing("output", maker))
        is_cut = any(("ceiling", name) in self._wanted for name in sites)
        are_alike = all(each is not None and _are_equal(each, gain) for each in scaled)
        return are_alike and is_cut == (upstream.ceiling < np.inf)

    def _gain_of(self, stream: Stream) -> Array | None:
        """Its layers tell best, since SmoothQuant may have added to a tensor's gain."""
        plan = self.draft.plan
        if makers := [x for x in map(name_of, stream.makers) if plan.weight_site(x)]:
            return self.missing("output", makers[0])
        sites = [name for value in stream.tensors for name in self._sites_on.get(value.name, ())]
        gains = [self.missing("tensor", name) for name in sites]
        has_all = bool(gains) and all(gain is not None for gain in gains)
        return gains[0] if has_all else None


def _are_equal(a: Array, b: Array) -> bool:
    return (a.size == b.size or b.size == 1) and np.allclose(a, b, rtol=1e-4, atol=0)
