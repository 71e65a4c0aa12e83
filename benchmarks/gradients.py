"""What the gradient's rules are worth, on MLPerf Tiny's ResNet-8 at 4 bits."""

import io
import tarfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import keras
import numpy as np
from keras import ops
from PIL import Image

import eightfold as ef
from eightfold import arithmetic
from eightfold.frontends.keras.qat.quantizers import activations, base, weights
from eightfold.quanters import MSE, LearnedStep


def passing_clipped_values(x, scale, zero_point, format, any_tie=False):
    rounded = arithmetic.fake_quantize(x, scale, zero_point, format, ops)
    return x - ops.stop_gradient(x) + ops.stop_gradient(rounded)


def without_gradient_scale(x, scale, lowest, highest, served, xp):
    steps = xp.clip(x / scale, lowest, highest)
    return (steps + xp.stop_gradient(xp.round(steps) - steps)) * scale


def cifar10(archive: Path, count: int):
    """A random part of an archive with a folder of photos for each class, as images and labels."""
    with tarfile.open(archive) as files:
        photos = {x.name: files.extractfile(x).read() for x in files if x.isfile()}
    names = np.random.default_rng(0).permutation(sorted(photos))[:count]
    _, labels = np.unique([Path(name).parent.name for name in names], return_inverse=True)
    return np.array([Image.open(io.BytesIO(photos[name])) for name in names], "f"), labels


def gradient_rules(data: Path, steps: int = 300) -> Iterator[dict]:
    model = data / "models/mlperf_tiny/pretrainedResnet.h5"
    images, labels = cifar10(data / "cifar10/train.tar.xz", 32 * steps)
    test = cifar10(data / "cifar10/test.tar.xz", 5000)
    name = "fake_quant_straight_through"
    variants = {
        "MSE ranges": (MSE, []),
        "MSE ranges, clipped values pass a gradient": (
            MSE,
            [(module, name, passing_clipped_values) for module in (activations, weights)],
        ),
        "Learned steps": (LearnedStep, []),
        "Learned steps, without LSQ's scale": (
            LearnedStep,
            [(base, "round_with_learned_step", without_gradient_scale)],
        ),
    }
    for title, (quanter, patches) in variants.items():
        with ExitStack() as stack:
            for patch in patches:
                stack.enter_context(mock.patch.object(*patch))
            config = ef.QuantConfig(quanter(bits=4), quanter(bits=4), effort="fast")
            qat = ef.prepare_qat(model, images[:128], config=config)
            before = ef.convert(qat).predict(test[0])[0].argmax(1)
            rate = keras.optimizers.schedules.CosineDecay(1e-3, steps)
            qat.compile(keras.optimizers.SGD(rate, 0.9), "sparse_categorical_crossentropy")
            qat.fit(images, labels, shuffle=False, verbose=0)
        after = ef.convert(qat).predict(test[0])[0].argmax(1)
        scores = (f"{np.mean(found == test[1]):.1%}" for found in (before, after))
        yield {"Rule": title, **dict(zip(("Before", "After"), scores, strict=True))}
