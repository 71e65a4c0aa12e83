"""Lowerings of Fourier transforms and the audio layers.

A spectrum spans far more than 8 bits until its logarithm is taken, so the products that make it
become STFT and Einsum, which no target quantizes.
"""

import string
from typing import Any

import numpy as np
from keras import backend, config, layers, ops

from eightfold.errors import ModelError
from eightfold.frontends.keras.lowering.elementwise import builder_for, cast
from eightfold.frontends.keras.registry import lowers, register_lowering
from eightfold.frontends.keras.tensor import Tensor, Untraceable, as_array, builder_of, samples_of

_IS_SPECTRUM = "is a spectrum"
_MAX_DFT_MATRIX_LENGTH = 1024  # A DFT matrix of this length takes 4 MB.
_WINDOW_LEVELS = {"hann": 0.5, "hamming": 0.54}
# The operators that may lie between a Fourier transform and its filter bank.
_KEEPS_RANGE = frozenset(
    "Abs Add Cast Concat Div Gather Max Mul Pad Pow ReduceSum Reshape Slice Split Sqrt Squeeze "
    "Transpose Unsqueeze".split()
)


def float_product(x: Any, matrix: Any) -> Tensor:
    """`x @ matrix` as an implicit-output Einsum, which is never quantized as a dense layer."""
    rows = string.ascii_lowercase[: x.ndim - 1]
    return builder_for(x, matrix).node("Einsum", x, matrix, equation=f"{rows}y,yz")[0]


def is_filter_bank(x: Any, matrix: Any) -> bool:
    """Whether `x @ matrix` only pools the bins of a spectrum, as a mel scale does."""
    if not isinstance(x, Tensor) or builder_of(matrix) or len(matrix.shape) != 2:
        return False
    node = x.value.producer()
    while node and not node.meta.get(_IS_SPECTRUM) and node.op_type in _KEEPS_RANGE:
        node = next(filter(None, (value.producer() for value in node.inputs if value)), None)
    return bool(node and node.meta.get(_IS_SPECTRUM) and (as_array(matrix) >= 0).all())


def _as_spectrum(x: Tensor) -> Tensor:
    x.builder.nodes[-1].meta[_IS_SPECTRUM] = True
    return x


def _require_signal_length(x: Tensor, shortest: int) -> None:
    """Raise ModelError for a short signal, so that the trace retries at longer sample sizes."""
    if min(samples_of(x.shape[-1])) < shortest:
        raise ModelError(f"a signal is shorter than the {shortest} samples that its frames need")


def _flag_static_frame_count(x: Tensor, count: int) -> None:
    """Flag the trace if both sample lengths give one frame `count`, which then looks static."""
    x.builder.lost_a_length |= bool(builder_of(x.shape[-1])) and not builder_of(count)


@lowers("extract_sequences")
def extract_sequences(x: Tensor, sequence_length: int, sequence_stride: int) -> Any:
    _require_signal_length(x, sequence_length)
    starts = ops.arange(0, x.shape[-1] - sequence_length + 1, sequence_stride)
    _flag_static_frame_count(x, starts.shape[0])
    # A graph constant keeps the Add from being folded, which would store every position.
    offsets = x.builder.constant(np.arange(sequence_length, dtype=np.int32))
    return ops.take(x, ops.add(ops.expand_dims(starts, 1), offsets), axis=-1)


def _frame_spectra(x: Tensor, window: Any, stride: int) -> tuple[Any, Any]:
    """The real and imaginary parts of each frame's spectrum. A frame is as long as `window`."""
    x, length = cast(x, "float32"), window.shape[0]
    _require_signal_length(x, length)
    # Unless the length is a power of two, ONNX Runtime's STFT is slow and reaches only 86 dB.
    if length & (length - 1) and length <= _MAX_DFT_MATRIX_LENGTH:
        frames, basis = extract_sequences(x, length, stride) * window, np.fft.rfft(np.eye(length))
        real, imaginary = (_as_spectrum(float_product(frames, b)) for b in (basis.real, basis.imag))
        return real, imaginary
    signals = ops.reshape(x, (-1, x.shape[-1], 1))
    pairs = _as_spectrum(
        signals.onnx("STFT", np.int64(stride), window, np.int64(length), onesided=1)
    )
    _flag_static_frame_count(x, pairs.shape[1])
    pairs = ops.reshape(pairs, (*x.shape[:-1], *pairs.shape[1:]))
    return pairs[..., 0], pairs[..., 1]


def _pad_last_axis(x: Any, before: Any, after: Any, mode: str = "constant") -> Any:
    """Pad `x` along its last axis."""
    return ops.pad(x, [(0, 0)] * (x.ndim - 1) + [(before, after)], mode)


@lowers("rfft")
def rfft(x: Tensor, fft_length: int | None = None) -> tuple[Any, Any]:
    length = fft_length or x.shape[-1]
    if builder_of(length):
        raise Untraceable("`rfft` of a dynamic length needs `fft_length`")
    if builder_of(x.shape[-1]) or x.shape[-1] != length:
        x = _pad_last_axis(x, 0, length)[..., :length]
    real, imaginary = _frame_spectra(x, np.ones(length, np.float32), length)
    return ops.squeeze(real, -2), ops.squeeze(imaginary, -2)


@lowers("stft")
def stft(
    x: Tensor,
    sequence_length: int,
    sequence_stride: int,
    fft_length: int,
    window: Any = "hann",
    center: bool = True,
) -> tuple[Any, Any]:
    if window is None or isinstance(window, str):
        level = 1.0 if window is None else _WINDOW_LEVELS[window]
        # TensorFlow's windows of odd length are symmetric.
        is_symmetric = backend.backend() == "tensorflow" and sequence_length % 2 == 1
        turns = np.linspace(0, 1, sequence_length, endpoint=is_symmetric)
        window = level - (1 - level) * np.cos(2 * np.pi * turns)
    if center:
        _require_signal_length(x, fft_length // 2 + 1)
        x = _pad_last_axis(x, fft_length // 2, fft_length // 2, "reflect")
    spare = fft_length - sequence_length
    return _frame_spectra(
        x, np.pad(as_array(window), (spare // 2, spare - spare // 2)), sequence_stride
    )


@lowers("fft")
def fft(x: tuple[Any, Any]) -> tuple[Any, Any]:
    """Lower an FFT to products with a DFT matrix built in the graph, for dynamic lengths."""
    builder = builder_for(x)
    real, imaginary = (cast(builder.tensor(part), "float32") for part in x)
    length = real.shape[-1]
    steps = cast(builder.tensor(ops.arange(length)), "int64")
    angles = ops.cast(steps[:, None] * steps % length, "float32") * (2 * np.pi) / length
    by_cosine, by_sine = (
        [float_product(part, wave) for part in (real, imaginary)]
        for wave in (ops.cos(angles), ops.sin(angles))
    )
    return ops.add(by_cosine[0], by_sine[1]), ops.subtract(by_cosine[1], by_sine[0])


@lowers("fft2")
def fft2(x: tuple[Any, Any]) -> tuple[Any, Any]:
    for _ in range(2):
        real, imaginary = (ops.swapaxes(part, -1, -2) for part in fft(x))
        x = real, imaginary
    return x


@register_lowering(layers.STFTSpectrogram)
def stft_spectrogram(layer: Any, inputs: Tensor) -> Any:
    """Lower STFTSpectrogram with the layer's own kernels, which may have been trained."""
    is_last = layer.data_format == "channels_last"
    x, length = ops.swapaxes(inputs, 1, 2) if is_last else inputs, layer.frame_length
    step = layer.frame_step or length // 2
    total = length - 1 - (x.shape[-1] - 1) % step
    padded = _pad_last_axis(x, total // 2, total - total // 2) if layer.padding == "same" else x
    frames = extract_sequences(padded, length, step)
    _flag_static_frame_count(x, frames.shape[2])
    real, imaginary = (
        None if kernel is None else _as_spectrum(float_product(frames, as_array(kernel)[:, 0]))
        for kernel in (getattr(layer, name, None) for name in ("real_kernel", "imag_kernel"))
    )
    spectra = _MODES[layer.mode](real, imaginary)  # The axes are (batch, channels, frames, bins).
    if layer.expand_dims:
        return ops.moveaxis(spectra, 1, -1) if is_last else spectra
    batch, channels, count, bins = spectra.shape
    joined = ops.reshape(ops.swapaxes(spectra, 1, 2), (batch, count, channels * bins))
    return joined if is_last else ops.swapaxes(joined, 1, 2)


def _phase_angle(real: Any, imaginary: Any) -> Any:
    slope = ops.where(imaginary == 0, 0.0, imaginary / real)
    return ops.arctan(slope) + ops.where(real < 0, ops.where(imaginary < 0, -np.pi, np.pi), 0.0)


def _magnitude(real: Any, imaginary: Any) -> Any:
    return ops.sqrt(ops.maximum(real * real + imaginary * imaginary, config.epsilon()))


def _power_spectral_density(real: Any, imaginary: Any) -> Any:
    """One-sided power: each bin but the first and last is doubled for its mirror image."""
    shares = np.pad(np.full(real.shape[-1] - 2, 2.0), 1, constant_values=1)
    return (real * real + imaginary * imaginary) * shares


_MODES: dict[str, Any] = {
    "angle": _phase_angle,
    "imag": lambda real, imaginary: imaginary,
    "log": lambda *parts: ops.log(ops.maximum(_magnitude(*parts), config.epsilon())),
    "magnitude": _magnitude,
    "psd": _power_spectral_density,
    "real": lambda real, imaginary: real,
    "stft": lambda *parts: ops.concatenate(parts, axis=-1),
}
