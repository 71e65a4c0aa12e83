"""A comparable picture of all that a Keras model holds, and a model that a call would change."""

import keras
import numpy as np
from keras import layers, ops

from tests.support import normal


def snapshot(model):
    """Two pictures are equal if no variable, attribute, node or config of the model has changed."""
    parts = [*model._flatten_layers(), *model.metrics, getattr(model, "optimizer", None)]
    picture = {}
    for at, part in enumerate(part for part in parts if part is not None):
        place = f"{at}:{part.name}"
        picture[f"{place}.class"] = type(part)
        picture[f"{place}.variables"] = _picture(part.variables)
        picture[f"{place}.config"] = repr(_config_of(part))
        picture |= {f"{place}.{name}": _picture(x) for name, x in vars(part).items()}
    return picture


def _config_of(part):
    try:
        return part.get_config()
    except NotImplementedError:
        return None


def _picture(item):
    if isinstance(item, keras.Variable):
        gradient = getattr(item.value, "grad", None)
        return id(item), item.path, item.trainable, _picture(item.value), _picture(gradient)
    is_symbolic = type(item).__name__ == "SymbolicTensor"  # TensorFlow's `fit` leaves losses so.
    if isinstance(item, np.ndarray) or (ops.is_tensor(item) and not is_symbolic):
        return str(item.dtype), tuple(item.shape), np.asarray(ops.convert_to_numpy(item)).tobytes()
    if isinstance(item, dict):
        return [(_picture(key), _picture(value)) for key, value in item.items()]
    if isinstance(item, list | tuple):
        return [_picture(part) for part in item]
    if isinstance(item, set):
        return frozenset(item)
    return item if isinstance(item, str | int | float | None) else id(item)


class Bookkeeper(keras.Layer):
    """Each call, also at inference, changes a variable, a seed, a metric and two attributes."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.calls = self.add_weight(shape=(), initializer="zeros", trainable=False, name="calls")
        self.seeds = keras.random.SeedGenerator(0)
        self.mean = keras.metrics.Mean(name="mean")
        self.count, self.ranks = 0, []

    def call(self, x):
        self.calls.assign_add(1.0)
        self.mean.update_state(keras.random.normal((), seed=self.seeds))
        self.count += 1
        self.ranks.append(len(x.shape))
        return x


def restless_model():
    """A model that has been trained for one step, and data for it: (16, 3, 8) in batches of 4."""
    keras.utils.set_random_seed(0)
    inputs = keras.Input((3, 8), batch_size=4, name="x")
    first = layers.Dense(16, activity_regularizer="l2", name="first")
    x = layers.Dropout(0.2, seed=0)(layers.BatchNormalization()(first(inputs)))
    x = layers.Lambda(lambda x: x + first.bias, lambda shape: shape)(Bookkeeper()(x))
    x = layers.GRU(8, stateful=True)(x)
    model = keras.Model(inputs, layers.Dense(4, trainable=False)(x))
    model.compile(keras.optimizers.SGD(0.01, momentum=0.9), "mse", metrics=["mae"])
    model.train_on_batch(normal(4, 3, 8), normal(4, 4))
    return model, normal(16, 3, 8, seed=1)
