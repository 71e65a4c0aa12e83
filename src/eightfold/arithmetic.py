"""ONNX's quantization arithmetic: round half to even, then saturate.

The writer calls these functions with NumPy, and training calls them with its framework's
operations as `xp`, so what is trained is what ships.
"""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import numpy.typing as npt

Array = npt.NDArray[Any]

# Dead tensors get this scale. The product of two of them, a bias scale, is still a normal float32.
SMALLEST_SCALE = 2.0**-40

# x86 without VNNI adds two neighbouring uint8 x int8 products in 16 bits, and 255 x 128 just fits.
LARGEST_PAIR_SUM = 128

# Half of the int32 range, leaving the other half for the products added to the bias.
LARGEST_BIAS_CODE = 2.0**30


@dataclass(frozen=True)
class Format:
    """How real numbers map to integer codes.

    `narrow` drops the lowest code, so that codes mirror around zero. `pair_safe` keeps the sum of
    neighbouring weight codes within `LARGEST_PAIR_SUM`. `dynamic` ranges are found at run time.
    `type` holds the codes in a file, such as `uint8` or `int4`: by default, in whole bytes.
    """

    bits: int = 8
    signed: bool = False
    symmetric: bool = False
    narrow: bool = False
    per_channel: bool = False
    block_size: int | None = None
    pair_safe: bool = False
    dynamic: bool = False
    type: str = ""

    def __post_init__(self) -> None:
        # Recompute `type` from all but the packing, so that `replace` cannot leave a stale one.
        is_packed = self.type.endswith("int4") and self.bits <= 4
        name = self.storage.name
        object.__setattr__(self, "type", name.replace("8", "4") if is_packed else name)

    @property
    def lowest(self) -> int:
        return (-(1 << self.bits - 1) if self.signed else 0) + self.narrow

    @property
    def highest(self) -> int:
        return (1 << self.bits - self.signed) - 1

    @property
    def storage(self) -> np.dtype[Any]:
        """The narrowest whole-byte type that holds the codes."""
        return np.dtype(f"{'i' if self.signed else 'u'}{-(-self.bits // 8)}")

    @property
    def is_packed(self) -> bool:
        """Whether a file holds two codes in a byte."""
        return self.type != self.storage.name

    @property
    def is_per_token(self) -> bool:
        """Whether each row of an activation gets a scale of its own, as the model runs."""
        return self.dynamic and self.per_channel

    def packed(self) -> "Format":
        return replace(self, type="int4")  # `__post_init__` makes it uint4 if unsigned.

    def __str__(self) -> str:
        traits = {
            "symmetric": self.symmetric and not self.signed,
            "per channel": self.per_channel and not (self.block_size or self.dynamic),
            "per token": self.is_per_token,
            f"in blocks of {self.block_size}": self.block_size,
            "dynamic": self.dynamic,
        }
        name = f"{'int' if self.signed else 'uint'}{self.bits}"
        return " ".join([name, *(trait for trait, holds in traits.items() if holds)])


def qparams(low: Any, high: Any, format: Format, xp: Any = np) -> tuple[Any, Any]:
    """The scale and zero point whose codes cover `low..high` and hold zero exactly."""
    low, high = xp.minimum(low, 0.0), xp.maximum(high, 0.0)
    if format.symmetric:
        half = 1 << format.bits - 1
        scale = xp.maximum(xp.maximum(-low, high) / (half - 1), SMALLEST_SCALE)
        return scale, xp.zeros_like(scale) + (0 if format.signed else half)
    steps = format.highest - format.lowest
    scale = xp.maximum(high / steps - low / steps, SMALLEST_SCALE)
    return scale, xp.clip(xp.round(format.lowest - low / scale), format.lowest, format.highest)


def quantize(x: Any, scale: Any, zero_point: Any, format: Format, xp: Any = np) -> Any:
    """The codes of `x`, still in its floating type."""
    return xp.clip(xp.round(x / scale) + zero_point, format.lowest, format.highest)


def fake_quantize(x: Any, scale: Any, zero_point: Any, format: Format, xp: Any = np) -> Any:
    """`x` as it comes back from QuantizeLinear and DequantizeLinear. `zero_point` is a float."""
    # Shifting the limits by the zero point gives the same values in two fewer passes.
    limits = format.lowest - zero_point, format.highest - zero_point
    return xp.clip(xp.round(x / scale), *limits) * scale


def pair_safe_scale(columns: Any, channels: int, xp: Any = np) -> Any:
    """The smallest scale of each column at which no neighbouring codes can saturate 16 bits.

    A column has one output's weights in the kernel's order, with the input `channels` innermost.
    An odd channel count may be padded later, which shifts the pairs, so then all neighbours count.
    """
    if channels % 2:
        pairs = columns[:-1] + columns[1:]
    else:  # A strided slice would be equivalent, but is many times slower in TensorFlow.
        first, second = xp.split(xp.reshape(columns, (-1, 2, columns.shape[1])), 2, axis=1)
        pairs = xp.squeeze(first + second, 1)
    # Rounding adds at most 1 to a pair's sum, so a sum just below the limit stays within it.
    return peaks(pairs, xp) / (LARGEST_PAIR_SUM - 0.1)


def peaks(columns: Any, xp: Any = np) -> Any:
    """The largest magnitude in each column, found without a copy."""
    return xp.maximum(xp.max(columns, axis=0), -xp.min(columns, axis=0))


def bias_safe_scale(bias: Any, input_scale: Any, xp: Any = np) -> Any:
    """The smallest weight scale of each channel at which its bias fits int32."""
    return xp.abs(bias) / (input_scale * LARGEST_BIAS_CODE)


def decibels(signal: float, noise: float) -> float:
    """The ratio of two energies in dB, kept finite so that it can be written as JSON."""
    tiny = 1e-30
    return float(np.clip(10 * np.log10((signal + tiny) / (noise + tiny)), -200, 200))
