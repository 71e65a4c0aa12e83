"""The versions of Keras that are tested, and the self-test that decides for any other."""

import functools
import re
from typing import TYPE_CHECKING

import keras
import numpy as np

from eightfold.config.settings import Settings
from eightfold.errors import MissingExtraError
from eightfold.training.connector import Connector

if TYPE_CHECKING:
    from eightfold.frontends.keras.frontend import KerasFrontend

OLDEST, NEWEST = (3, 11), (3, 16)


@functools.cache
def checked_frontend() -> "KerasFrontend":
    version = tuple(map(int, re.findall(r"\d+", keras.__version__)[:2]))
    is_tested = OLDEST <= version <= NEWEST
    try:
        from eightfold.frontends.keras.frontend import KerasFrontend

        if not is_tested:
            _self_test(KerasFrontend())
    except Exception as cause:  # A changed Keras may raise anything.
        if is_tested:
            raise
        oldest, newest, after = ("{}.{}".format(*x) for x in (OLDEST, NEWEST, (3, NEWEST[1] + 1)))
        raise MissingExtraError(
            f"Eightfold works with Keras {oldest} to {newest}, and its self-test fails on Keras "
            f"{keras.__version__} ({type(cause).__name__}: {str(cause)[:200]}). Install one of "
            f'those: pip install "keras>={oldest},<{after}".'
        ) from cause
    return KerasFrontend()


def _self_test(frontend: "KerasFrontend") -> None:
    """Export, train and convert a tiny model. Both exports are checked against Keras.

    Fixed names and seeds keep the test from changing those of the user's later models.
    """
    layers, seeded = keras.layers, keras.initializers.GlorotUniform(0)
    x = inputs = keras.Input((4, 2), name="x")
    x = layers.Conv1D(4, 3, activation="relu", kernel_initializer=seeded, name="conv")(x)
    x = layers.BatchNormalization(name="norm")(x)
    x = layers.MultiHeadAttention(1, 4, kernel_initializer=seeded, seed=0, name="attention")(x, x)
    model, config = keras.Model(inputs, x, name="self_test"), Settings()
    frontend.to_graph(model, None)
    trainee = frontend.trainee(model, None, config)
    connector = Connector.of(trainee, config)
    qat = trainee.attach(connector, connector.connect(None))
    qat(np.linspace(-1, 1, 16, dtype=np.float32).reshape(2, 4, 2), training=True)
    frontend.read_back(qat)
