"""The quantizers of a module as plain data, which its state dict stores as JSON."""

from __future__ import annotations

import base64
import json
from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import numpy as np

from eightfold.arithmetic import Array, Format
from eightfold.errors import ModelError, check_version
from eightfold.plan import Edge

FORMAT_VERSION = 1
QUANTIZERS, RANGES, STEPS = "eightfold_quantizers", "eightfold_ranges", "eightfold_steps"
"""The keys in a state dict: of that JSON as bytes; of a column for each `Range`, as
`training/ranges.py` moves it; and of the logarithms by which learned steps have changed."""


@dataclass(frozen=True)
class Range:
    """What the sites of one group share.

    Attributes:
        serves: The nodes on either side, which still it if their weights are frozen.
        step: Its place in `STEPS`, if it is learned.
    """

    format: Format
    tracking: str
    moving_rate: float
    serves: list[str]
    step: int | None


@dataclass(frozen=True)
class ActivationQuantizer:
    """A site, and the index of its `Range`.

    Attributes:
        parts: Its `gain` along `axis`, and its `ceiling`, where the start has them.
        logits: Its edges into integer sigmoids, with their gates' formats. Where it has gains, the
            file undoes them there, and so rounds again.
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
    """The weights of one node.

    Attributes:
        source: The `Range` of its input, if its bias is rounded to int32.
        normalization: The node that is folded into it.
        head: For a table, the node whose codes it reads.
        steps: The start and the end of its part of `STEPS`, if it is learned.
        parts: Those of `adjustment`, `widening`, `input_gain`, `output_gain` and `bias_shift`
            that change anything.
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


@dataclass(frozen=True)
class Quantizers:
    """`config` is TOML. `reasons` and `pinned` are what placement said of the float layers."""

    config: str
    ranges: list[Range]
    activations: list[ActivationQuantizer]
    weights: list[WeightQuantizer]
    reasons: dict[str, str]
    pinned: list[str]
    repairs: list[str]

    def to_bytes(self) -> Array:
        def encoded(vector: Array) -> str:
            return base64.b64encode(vector.astype("<f4").tobytes()).decode()

        text = json.dumps({"version": FORMAT_VERSION, **asdict(self)}, default=encoded)
        return np.frombuffer(text.encode(), np.uint8)

    @classmethod
    def from_bytes(cls, stored: Array) -> Quantizers:
        try:
            document = json.loads(stored.astype(np.uint8).tobytes())
            check_version(document.pop("version"), FORMAT_VERSION, "The QAT state", ModelError)
            kinds = {
                "ranges": Range,
                "activations": ActivationQuantizer,
                "weights": WeightQuantizer,
            }
            for name, kind in kinds.items():
                document[name] = [kind(**_decoded(each)) for each in document[name]]
            return cls(**document)
        except ModelError:
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as cause:
            raise ModelError(
                f"The state dict's {QUANTIZERS!r} is damaged. It holds bytes, which must not be "
                "averaged or scaled: copy it from one checkpoint."
            ) from cause


def _decoded(fields: dict[str, Any]) -> dict[str, Any]:
    readers: dict[str, Any] = {
        "format": lambda x: Format(**x),
        "edges": lambda x: list(map(tuple, x)),
        "parts": lambda x: {k: np.frombuffer(base64.b64decode(v), "<f4") for k, v in x.items()},
    }
    return {name: readers[name](x) if name in readers else x for name, x in fields.items()}
