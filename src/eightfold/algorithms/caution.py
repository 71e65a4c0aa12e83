"""How far the passes may fit the calibration data, given how many distinct samples it holds.

Smoothing shrinks the range of a quiet channel, which other data may then exceed. The weights
say which channels are only resting: if noise in channel c reaches the output with energy e_c, a
range r_c costs noise in proportion to e_c r_c². Water-filling widens every range to at least
level / sqrt(e_c), where the level is a quantile of sqrt(e_c) r_c over the channels. That costs
little, since the widest channels make most of the noise anyway. At the quantile 1 the scales follow
from the weights alone, and the data sets one number for each tensor, as it does for min-max.

The figures are from the sets of `benchmarks/calibration_sets.py`.
"""

from dataclasses import dataclass

import numpy as np

from eightfold.arithmetic import Array
from eightfold.statistics import Statistics

# With at least this many distinct samples, each channel's calibrated min and max can be trusted.
_TRUSTED = 8
# This water-filling quantile costs SmoothQuant under 0.3 dB, where 1 costs transformers 3 to 7. In
# equalization even the median costs the OCR models 1 dB, so independent samples get 0 there.
_USUAL_QUANTILE = 0.9


@dataclass(frozen=True)
class Caution:
    distinct: int
    samples: int

    @classmethod
    def of(cls, statistics: Statistics) -> "Caution":
        return cls(statistics.distinct, statistics.samples)

    @property
    def fits_channels(self) -> bool:
        """Whether per-channel statistics can be used, which takes at least two distinct samples."""
        return self.distinct > 1

    @property
    def clips(self) -> bool:
        """Whether there are enough distinct samples to clip the values that are rare in them."""
        return self.distinct >= _TRUSTED

    @property
    def distinct_share(self) -> float:
        return self.distinct / self.samples

    @property
    def group_quantile(self) -> float:
        return 0 if self.samples == self.distinct >= _TRUSTED else self.smoothing_quantile

    @property
    def smoothing_quantile(self) -> float:
        return _USUAL_QUANTILE if self.distinct >= _TRUSTED else 1


def water_filled(extents: Array, energy: Array, quantile: float) -> Array:
    """Widen (side, channel) `extents` to at least level / sqrt(energy), for positive `energy`."""
    weight = np.sqrt(energy)
    level = np.quantile(extents * weight, quantile, axis=1, keepdims=True)
    return np.asarray(np.maximum(extents, level / weight))
