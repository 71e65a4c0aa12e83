"""Trades between speed and accuracy that only the judge can settle.

Integer attention is undone where it costs too much. The 1-D convolutions that repair left in float
go back to integers, with a range for each frame, where that costs little.
"""

from collections.abc import Sequence

from eightfold.backends.base import Artifact
from eightfold.errors import listing
from eightfold.evaluate.findings import with_rules
from eightfold.evaluate.verdicts import worst_of
from eightfold.rewrites.attention import NormalizeProbabilities, NormalizeScores
from eightfold.rewrites.base import rewrites_of
from eightfold.search.loop import Proposal
from eightfold.search.repair import Checked, GoodVerdict, Repair, is_comparable

_MOST_LOSS_DB = 1.25
_AIM = 0.8  # Noises add up only roughly, so layers are chosen for this share of what is allowed.
# In nanoseconds. Cutting the frames and finding their ranges takes some twenty small operators.
_LEAST_SAVING = 100_000
_MOST_TRIES = 3


def with_judged_attention(objective: GoodVerdict, best: Checked) -> Checked:
    """`best`, with as few of attention's products in float as it takes to lose little to all."""
    scopes = objective.pipeline.source.scopes
    products = {name: scopes[name][-1].path for name in integer_products(best.artifact)}
    if not products:
        return best

    def in_float(names: Sequence[str]) -> Checked | None:
        config, paths = best.config.replace(), [*dict.fromkeys(products[x] for x in names)]
        config.add_layer_config(paths)
        change = f"{listing(paths)}: float (integer attention would cost too much accuracy)."
        return objective.attempt(Proposal(config, (*best.changes, change)))

    exact = in_float([*products])
    if exact is None or _loses_little(best, exact):
        return best
    ranked = [x for x in objective.rank(best) if x.name in products]
    excess = 1 - 10 ** (-_loss(best, exact) / 10)  # The share of the noise that is attention's.
    allowed = _AIM * (10 ** (_MOST_LOSS_DB / 10) - 1) * (1 - excess)
    total = sum(finding.score for finding in ranked)
    while ranked and excess * sum(finding.score for finding in ranked) > allowed * total:
        ranked.pop(0)
    kept = {finding.name for finding in ranked}
    tried = (
        in_float([x for x in products if x not in kept]) if 0 < len(kept) < len(products) else None
    )
    return tried if tried and _loses_little(tried, exact) else exact


def with_ranges_by_frame(objective: GoodVerdict, repair: Repair, best: Checked) -> Checked:
    """`best`, with a range for each frame in those of its float layers that can bear one."""
    layers = repair.layers_for_frames(best)
    worthwhile = (path for path in layers if repair.costs.saved_alone(path) > _LEAST_SAVING)
    waiting = sorted(worthwhile, key=lambda path: -repair.costs.saved_alone(path))
    # First all together, and then one at a time, from the one that saves most.
    singles = [[path] for path in waiting[:_MOST_TRIES]] if len(waiting) > 1 else []
    found = best
    for paths in filter(None, [waiting, *singles]):
        config = with_rules(found.config, [{path: layers[path] for path in paths}])
        change = f"{listing(paths)}: back in integers, with a range for each frame."
        tried = objective.attempt(Proposal(config, (*found.changes, change)))
        if tried and _loses_little(tried, best):
            found = tried
            if paths is waiting:
                break
    return found


def integer_products(artifact: Artifact) -> list[str]:
    """The products of attention that the file runs in integers."""
    rewrites = rewrites_of(artifact.as_qdq())
    scores = [x.scores for x in rewrites if isinstance(x, NormalizeScores)]
    return scores + [x.mixes for x in rewrites if isinstance(x, NormalizeProbabilities)]


def _loss(tried: Checked, base: Checked) -> float:
    """The decibels that `tried` is behind, on the calls that both ran."""
    calls = min(len(tried.measured.running), len(base.measured.running))
    return base.measured.running[calls - 1] - tried.measured.running[calls - 1] if calls else 0


def _loses_little(tried: Checked, base: Checked) -> bool:
    verdicts = [each.measured.judgement.verdict for each in (tried, base)]
    is_no_worse = worst_of(verdicts) == verdicts[1] and is_comparable(tried, base)
    # Outputs that cannot be compared, such as a sound of another length, approve nothing.
    return is_no_worse and bool(tried.measured.running) and _loss(tried, base) <= _MOST_LOSS_DB
