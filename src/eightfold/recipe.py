"""The passes that each effort level runs. No other module knows an effort by its name."""

from __future__ import annotations

from dataclasses import dataclass

from eightfold.algorithms.affine_folding import FoldAffines
from eightfold.algorithms.all_integer import (
    LimitCells,
    RangeMasks,
    SimplifyForIntegers,
    SpellOutOperators,
)
from eightfold.algorithms.attention import SpeedUpAttention
from eightfold.algorithms.bias_correction import CorrectBiases
from eightfold.algorithms.canonicalization import CanonicalizeActivations, InferPartRanges
from eightfold.algorithms.equalization import Equalize
from eightfold.algorithms.gptq import GPTQ
from eightfold.algorithms.patch_embedding import PatchesToMatMul
from eightfold.algorithms.per_token import CutFrames, ScaleTokens, SpreadOutliers
from eightfold.algorithms.qparams import ActivationScales, WeightScales, WidenForBiases
from eightfold.algorithms.ranges import KeepMinMax, MSERanges, SearchWeightScales, TrimRanges
from eightfold.algorithms.smoothquant import SmoothQuant
from eightfold.algorithms.tied_weights import ShareTables
from eightfold.algorithms.unknown_ranges import FallBackToDynamic
from eightfold.config.settings import Settings
from eightfold.passes import Pass


@dataclass(frozen=True)
class Recipe:
    """The passes of one effort, in order.

    Attributes:
        is_plain: Whether it only rounds over min-max ranges, with no accuracy pass and no repair.
        simpler: For a recipe that may overfit the calibration data, the effort to fall back to.
        extras: What it does beyond that effort, for messages.
    """

    effort: str
    passes: tuple[Pass, ...]
    is_plain: bool = False
    simpler: str | None = None
    extras: str = ""


_ALL_INTEGER = (SimplifyForIntegers(), SpellOutOperators(), RangeMasks(), LimitCells())
_FIRST = (FallBackToDynamic(), KeepMinMax(), CutFrames(), *_ALL_INTEGER)
_CHANNELS = (
    CanonicalizeActivations(),
    InferPartRanges(),
    FoldAffines(),
    TrimRanges(),
    Equalize(),
    SpreadOutliers(),
)
# Activation scales come first: the least weight scale that fits an int32 bias depends on them.
_SCALES = (ActivationScales(), WeightScales(), WidenForBiases())
_LAST = (CorrectBiases(), PatchesToMatMul(), ShareTables(), ScaleTokens(), SpeedUpAttention())

PLAIN = Recipe("fast", (*_FIRST, *_SCALES, ShareTables(), ScaleTokens()), is_plain=True)
DEFAULT = Recipe(
    "default", (*_FIRST, *_CHANNELS, SmoothQuant(), *_SCALES, SearchWeightScales(), *_LAST)
)
THOROUGH = Recipe(
    "high",
    (
        *(*_FIRST, *_CHANNELS, SmoothQuant(between_layers=True), MSERanges()),
        *(*_SCALES, SearchWeightScales(), GPTQ(), *_LAST),
    ),
    simpler=DEFAULT.effort,
    extras="GPTQ, MSE ranges and smoothing between layers",
)
RECIPES = {recipe.effort: recipe for recipe in (PLAIN, DEFAULT, THOROUGH)}


def recipe_of(config: Settings) -> Recipe:
    return RECIPES[config.effort]
