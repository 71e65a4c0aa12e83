"""Trains a keyword spotter in Keras, and saves it as a C array for a microcontroller.

Its keywords are synthesized pairs of vowels, so it needs no download, and knows no real speech.
Run `python examples/keyword_spotter.py`.
"""

import argparse
import os
from pathlib import Path

os.environ.setdefault("KERAS_BACKEND", "jax")

import keras
import numpy as np

import eightfold as ef

SAMPLE_RATE, FRAME = 8000, 200
FORMANTS = {"a": (730, 1090), "i": (270, 2290), "u": (300, 870)}  # Peterson and Barney, 1952.
WORDS = ("ai", "ia", "au", "ua", "ui", "iu")


def main(arguments=None) -> ef.Verification:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--clips", type=int, default=2000, help="how many to train on")
    parser.add_argument("--output", type=Path, default=Path(), help="the folder for the files")
    options = parser.parse_args(arguments)
    keras.utils.set_random_seed(0)
    (features, labels), test = clips(options.clips, seed=0), clips(300, seed=1)
    model = network(features.shape[1:])
    model.compile(keras.optimizers.Adam(3e-3), "sparse_categorical_crossentropy")
    model.fit(features, labels, epochs=8, verbose=0)

    result = ef.quantize(model, features[:100], target="litert-micro")
    result.save(options.output / "keywords.cc")  # This also writes keywords.h.
    report = result.verify(test)
    print(report)
    return report


def clips(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """The log spectrograms of half a second of noisy sound each, and the word in each."""
    random = np.random.default_rng(seed)
    labels = random.integers(0, len(WORDS), count)
    sounds = np.array([spoken(WORDS[label], random) for label in labels])
    frames = sounds.reshape(count, -1, FRAME) * np.hanning(FRAME)
    spectra = abs(np.fft.rfft(frames))[..., :64]
    return np.log1p(spectra / 10).astype("float32"), labels


def spoken(word: str, random: np.random.Generator) -> np.ndarray:
    time = np.arange(SAMPLE_RATE // 2) / SAMPLE_RATE
    voice, change = random.uniform(0.85, 1.1), random.uniform(0.1, 0.4)
    first, second = (
        sum(np.sin(2 * np.pi * voice * hertz * time) for hertz in FORMANTS[vowel]) for vowel in word
    )
    return np.where(time < change, first, second) + random.normal(0, 1, time.shape)


def network(shape: tuple[int, ...]) -> keras.Model:
    return keras.Sequential(
        [
            keras.Input(shape),
            keras.layers.Conv1D(24, 3, activation="relu"),
            keras.layers.Conv1D(24, 3, strides=2, activation="relu"),
            keras.layers.Flatten(),
            keras.layers.Dense(len(WORDS), activation="softmax"),
        ]
    )


if __name__ == "__main__":
    main()
