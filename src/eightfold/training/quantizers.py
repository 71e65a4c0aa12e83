"""The quantizers of a QAT model, as plain data that is the same for every framework.

The user's weights are never rescaled. A smoothing scale s on a tensor is simulated as
quantize(x s) / s, and on the weights that read it as quantize(W / s) s. Stored models hold the
names of these fields and of their `parts`, where a smoothing scale is a `gain`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Literal

from eightfold.arithmetic import Array, Format
from eightfold.plan import Edge
from eightfold.training.arithmetic import Tensor, WeightRounding


@dataclass(frozen=True)
class Range:
    """The format and range-tracking settings that the activation quantizers of one group share.

    Attributes:
        serves: The layers on either side. If their weights are frozen, the range is too.
        step: Its index among the learned steps, if it is learned.
    """

    format: Format
    tracking: str
    moving_rate: float
    serves: list[str]
    step: int | None


@dataclass(frozen=True)
class ActivationQuantizer:
    """The quantizer of one activation site, with the index of its (smoothed) `Range`.

    Attributes:
        parts: Its `gain` along `axis`, and the `ceiling` of a Clip before it, if it has them.
        logits: The integer sigmoids that read it, each with its gate's bits. If the tensor is
            smoothed, the file undoes that before them, and so rounds it again.
    """

    kind: Literal["input", "output"]
    tensor: str
    layer: str
    edges: list[Edge]
    group: str | None
    range: int
    axis: int
    parts: dict[str, Array] = field(default_factory=dict)
    logits: list[tuple[str, int]] = field(default_factory=list)


@dataclass(frozen=True)
class WeightQuantizer:
    """The quantizer of one node's weights.

    Attributes:
        source: The `Range` of its input, if its bias is rounded to int32.
        normalization: The node that is folded into it.
        head: For a table, the node whose codes it reads.
        steps: The start and the end of its part of the learned steps, if it is learned.
        parts: Those of `adjustment`, `widening`, `input_gain`, `output_gain` and `bias_shift`
            that change anything. `arithmetic.WeightRounding` says what each does.
    """

    node: str
    format: Format
    is_fixed: bool
    input_channels: int
    source: int | None
    normalization: str | None
    head: str | None = None
    steps: tuple[int, int] | None = None
    parts: dict[str, Array] = field(default_factory=dict)

    def rounding(self, part: Callable[[str], Tensor], xp: Any) -> WeightRounding:
        """The quantizer's arithmetic in the array namespace `xp`, whose arrays `part` must give."""
        return WeightRounding(self.format, self.is_fixed, self.input_channels, part, xp)


@dataclass(frozen=True)
class Quantizers:
    """All of a QAT model's quantizers, with the other decisions of `prepare_qat`.

    Attributes:
        config: As TOML.
        reasons: For each layer that was left in float, the reason.
        pinned: The layers that a rule keeps in float.
        repairs: A sentence for each change that repair made.
        rewrites: The record of the rewrites that `convert` replays. Older models lack one.
    """

    config: str
    ranges: list[Range]
    activations: list[ActivationQuantizer]
    weights: list[WeightQuantizer]
    reasons: dict[str, str]
    pinned: list[str]
    repairs: list[str]
    rewrites: str | None = None
