"""Audio front ends export exactly, and stay float when the model is quantized."""

import keras
import numpy as np
import pytest
from keras import layers as L, ops

import eightfold as ef
from tests.support import normal, run, run_all, sqnr
from tests.support.keras_models import assert_exports_exactly, exported, functional, outputs_of

pytestmark = [pytest.mark.keras, pytest.mark.slow]

MEL = {"sequence_stride": 16, "sampling_rate": 8000, "num_mel_bins": 8}


def test_transforms():
    def body(x):
        return [
            *ops.stft(x, 12, 5, 16),
            *ops.stft(x, 11, 4, 20, window="hamming", center=False),
            *ops.stft(x, 16, 5, 16, window=None),
            *ops.stft(x, 12, 5, 16, window=np.linspace(0.1, 1, 12, dtype="f")),
            *ops.rfft(x, 16),
            *ops.rfft(x, 60),
            *ops.fft2((x, x * x)),
            ops.extract_sequences(x, 7, 3),
        ]

    assert_exports_exactly(functional(body, (2, 50)), normal(2, 2, 50))


@pytest.mark.parametrize(
    "front_end",
    [
        lambda x: L.MelSpectrogram(64, **MEL)(x),
        lambda x: L.STFTSpectrogram("real", 200, 25)(x[..., None]),
        lambda x: L.STFTSpectrogram("real", 40, 25, padding="same")(x[..., None]),
    ],
    ids=["mel", "valid", "same"],
)
def test_front_ends_take_any_length(front_end):
    assert_exports_exactly(functional(front_end, (None,)), normal(2, 333))


def test_every_mode_of_a_spectrogram():
    modes = ("log", "magnitude", "psd", "real", "imag", "stft")
    cases = [L.STFTSpectrogram(mode, 12, 5) for mode in modes]
    cases.append(L.STFTSpectrogram("stft", 12, 5, padding="same", expand_dims=True))
    if keras.backend.backend() != "tensorflow":  # It needs a GPU there.
        first = {"data_format": "channels_first"}
        cases += [L.STFTSpectrogram("real", 2, expand_dims=more, **first) for more in (True, False)]
    model = functional(lambda x: [case(x) for case in cases], (50, 3))
    for seed, kernel in enumerate(model.weights):  # As training would.
        kernel.assign(normal(*kernel.shape, seed=seed))
    assert_exports_exactly(model, normal(2, 50, 3))


def test_the_angles_of_a_spectrogram():
    model, x = functional(L.STFTSpectrogram("angle", 12, 5), (50, 3)), normal(2, 50, 3)
    ours, theirs = run(exported(model), x), outputs_of(model, x)[0]
    # Half a turn may be written with either sign.
    np.testing.assert_allclose(np.exp(1j * ours), np.exp(1j * theirs), atol=1e-4)


def log_mel_by_hand(x):
    real, imaginary = ops.stft(x, 60, 16, 60)
    bank = np.maximum(1 - abs(np.arange(31)[:, None] / 3.5 - np.arange(1, 9)), 0).astype("f")
    return ops.log(ops.matmul(real**2 + imaginary**2, bank) + 1e-9)


@pytest.mark.parametrize(
    "quantize", [ef.quantize, lambda *both: ef.convert(ef.prepare_qat(*both))], ids=["ptq", "qat"]
)
def test_front_ends_stay_float_and_the_layers_after_them_do_not(quantize):
    def body(x):
        spectra = [
            ops.swapaxes(L.MelSpectrogram(64, top_db=200.0, **MEL)(x), 1, 2),
            L.STFTSpectrogram("log", 32)(x[..., None]),
            log_mel_by_hand(x),
        ]
        return [*spectra, *(L.Conv1D(4, 3)(spectrum * 0.1) for spectrum in spectra)]

    model = functional(body, (256,))
    x = normal(2, 256) * np.float32([[1e-3], [1]])  # A whisper and a shout.
    result = quantize(model, x)
    ratios = list(map(sqnr, outputs_of(model, x), run_all(result, x)))
    assert min(ratios[:3]) > 80
    assert min(ratios[3:]) > 30
    assert result.verify(x).integer_kernels == 3
