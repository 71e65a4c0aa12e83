"""What the gradient's rules are worth, on MLPerf Tiny's ResNet-8 at 4 bits, fine-tuned on CIFAR-10."""

from collections.abc import Iterator
from contextlib import ExitStack
from unittest import mock

import keras
import numpy as np
from keras import ops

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


def rules(model, train, test, steps: int = 300) -> Iterator[dict]:
    """`train` and `test` are pairs of images, from 0 to 255, and labels."""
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
    images, labels = (each[: 32 * steps] for each in train)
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
