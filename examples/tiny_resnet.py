"""The small residual network of NVIDIA's tutorials: 137,310 parameters, for 32x32 colour images.

The layers carry the names that Keras 2 gave them, since scripts pick layers by those.
"""

import keras
from keras import layers


def model() -> keras.Model:
    images = keras.Input((32, 32, 3), name="input_1")
    x = layers.Conv2D(12, 3, name="conv2d")(images)
    x = layers.ReLU(name="re_lu")(x)
    x = layers.Conv2D(24, 3, name="conv2d_1")(x)
    x = layers.ReLU(name="re_lu_1")(x)
    x = identity_block(x)
    x = identity_block_short_conv(x)
    x = layers.MaxPooling2D(2, name="max_pooling2d")(x)
    x = layers.Flatten(name="flatten")(x)
    x = layers.Dense(100, name="dense")(x)
    x = layers.ReLU(name="re_lu_6")(x)
    return keras.Model(images, layers.Dense(10, name="dense_1")(x), name="Dummy_Model")


def identity_block(input_tensor):
    """Two convolutions, added to their own input."""
    x = layers.Conv2D(12, 3, padding="same", name="conv2d_2")(input_tensor)
    x = layers.ReLU(name="re_lu_2")(x)
    x = layers.Conv2D(24, 3, padding="same", name="conv2d_3")(x)
    return layers.ReLU(name="re_lu_3")(layers.Add(name="add")([x, input_tensor]))


def identity_block_short_conv(input_tensor):
    """Halves the size, so the shortcut needs a convolution too."""
    x = layers.Conv2D(12, 3, padding="same", name="conv2d_4")(input_tensor)
    x = layers.ReLU(name="re_lu_4")(x)
    x = layers.Conv2D(24, 3, strides=2, padding="same", name="conv2d_5")(x)
    shortcut = layers.Conv2D(24, 3, strides=2, padding="same", name="conv2d_6")(input_tensor)
    return layers.ReLU(name="re_lu_5")(layers.Add(name="add_1")([x, shortcut]))


def optimizer(lr: float = 0.001) -> keras.Optimizer:
    return keras.optimizers.Adam(lr)
