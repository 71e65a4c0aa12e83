"""The metrics for each kind of output, and the thresholds for "good", "lossy" and "ruined".

The limits come from the task scores of real models that were spoiled by degrees, which
`benchmarks/verdicts.py` repeats. A file is lossy where scores start to move, and ruined where they
collapse.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from eightfold.arithmetic import decibels

Verdict = Literal["good", "lossy", "ruined"]
VERDICTS: tuple[Verdict, ...] = ("good", "lossy", "ruined")

LOSSY_DB = 17.0
RUINED_DB = 11.0
"""The SQNR limits for a generic output. `Reading.grade` maps other metrics onto this scale."""
SAME_FUNCTION_DB = 30.0
"""Two float models with a lower SQNR than this, in any two runtimes, are different functions."""
EXACT_DB = 50.0
"""Two float models in one runtime exceed this SQNR if only the order of their sums differs."""
MOST_MISMATCHED = 0.5
"""If output lengths differ in more than this share of batches, the SQNR is not representative."""


@dataclass(frozen=True)
class Measure:
    """An error metric, 0 at best, with its upper limits for a good and for a lossy file.

    Attributes:
        phrase: What an output with that much harm does, as the end of a sentence.
        slope: The dB of noise for ten times the harm: 10 for an energy, and 20 for a count of
            flips, which grows as the root of the noise.
    """

    good: float
    lossy: float
    phrase: Callable[[float], str]
    slope: float = 10


def _noise(sqnr: float) -> float:
    return float(10 ** (-sqnr / 10))


def _keeps(noise: float) -> str:
    return f"keeps {decibels(1, noise):.1f} dB SQNR"


SIGNAL = Measure(_noise(LOSSY_DB), _noise(RUINED_DB), _keeps)
COSINE = Measure(0.01, 0.04, lambda x: f"has a cosine of {1 - x:.3f} with float's")
AGREEMENT = Measure(0.02, 0.15, lambda x: f"loses {x:.1%} of float's confident classes", 20)
# A few samples may all keep their class by luck, so the scores' own noise is limited too.
CLASS_NOISE = Measure(_noise(14), _noise(4.5), lambda x: f"{_keeps(x)} between its classes")
# This much noise fails any output, even if the metric for the output's kind shows no error.
ANY_NOISE = Measure(_noise(10), _noise(3), _keeps)
NEXT_TOKEN = Measure(0.08, 0.5, lambda x: f"has a KL divergence of {x:.2f} nats from float's")
LABELS = Measure(0.05, 0.25, lambda x: f"changes {x:.1%} of the classes", 20)
DECISIONS = Measure(0.005, 0.035, lambda x: f"changes {x:.1%} of the decisions", 20)
# If nearly all decisions are negative, losing every positive changes few, so count those apart.
DETECTIONS = Measure(0.1, 0.3, lambda x: f"misses or invents {x:.0%} of the detections", 20)
RANKED_ROWS = Measure(0.15, 0.4, lambda x: f"has no match for {x:.0%} of float's rows", 20)
SPECTRUM = Measure(2.0, 5.0, lambda x: f"has a mean spectrum {x:.1f} dB from float's", 20)
ACCURACY = Measure(0.02, 0.2, lambda x: f"loses {x:.1%} of float's accuracy", 20)
COLLAPSE = Measure(0.01, 0.5, lambda _: "has collapsed to a constant")


@dataclass(frozen=True)
class Reading:
    """One error metric of one output: its value `harm`, and bounds `least` and `most` on it.

    Attributes:
        part: Where in the output, if it holds parts of unlike ranges, as the end of a sentence.
        is_lenient: Whether a verdict that more samples might lift is one step milder.
    """

    measure: Measure
    output: str
    harm: float
    least: float
    most: float
    part: str = ""
    is_lenient: bool = False

    @property
    def verdict(self) -> Verdict:
        verdict = self._verdict_for_error(self.harm)
        if self.is_lenient and verdict != "good" and self._verdict_for_error(self.least) != verdict:
            return VERDICTS[VERDICTS.index(verdict) - 1]
        return verdict

    @property
    def is_sure(self) -> bool:
        return self._verdict_for_error(self.least) == self._verdict_for_error(self.most)

    @property
    def grade(self) -> float:
        """This reading as an equivalent SQNR in dB, equally far from the limit for "lossy"."""
        if not self.harm > 0:
            return math.inf
        return LOSSY_DB - self.measure.slope * math.log10(self.harm / self.measure.good)

    def _verdict_for_error(self, harm: float) -> Verdict:
        return VERDICTS[int(harm > self.measure.good) + int(harm > self.measure.lossy)]

    def __str__(self) -> str:
        return f"the output {self.output!r} {self.measure.phrase(self.harm)}{self.part}"


def counted(measure: Measure, output: str, events: float, total: float, part: str = "") -> Reading:
    """A reading of `events / total`. Up to two events count as none, as they may be near ties."""
    margin = 2 * math.sqrt(events)
    ends = max(events - margin, 0) / total, (events + margin + 2) / total
    return Reading(measure, output, events / total if events > 2 else 0, *ends, part)


@dataclass(frozen=True)
class Judgement:
    """All the error readings of a file. The worst sets the verdict; with none there is none."""

    readings: tuple[Reading, ...] = ()

    @property
    def worst(self) -> Reading | None:
        return max(self.readings, key=lambda x: (VERDICTS.index(x.verdict), -x.grade), default=None)

    @property
    def verdict(self) -> Verdict | None:
        return self.worst.verdict if self.worst else None

    @property
    def is_poor(self) -> bool:
        return self.verdict in ("lossy", "ruined")

    @property
    def is_sure(self) -> bool:
        """Whether more samples of the same kind would hardly change the verdict."""
        is_ruined = any(x.verdict == "ruined" and x.is_sure for x in self.readings)
        return is_ruined or all(x.is_sure for x in self.readings)

    @property
    def grade(self) -> float:
        return min((x.grade for x in self.readings), default=math.inf)

    def lenient(self) -> "Judgement":
        return Judgement(tuple(replace(x, is_lenient=True) for x in self.readings))

    def warning(self, where: str) -> str:
        """The sentence that every entry point starts with for a poor file."""
        how = "much less" if self.verdict == "ruined" else "less"
        return (
            f"The file is poor, and {how} accurate than float. The verdict is {self.verdict!r}: "
            f"{where}, {self.worst}."
        )


def worst_of(verdicts: Iterable[Verdict | None]) -> Verdict | None:
    return max(filter(None, verdicts), key=VERDICTS.index, default=None)
