"""Small Keras 2 models of standard layers, which between them use all that Keras 3 does otherwise.

`standard_models` takes the Keras, so that the files of any TensorFlow can be made from them.
"""

import numpy as np


def standard_models(keras, tf):
    """Functions that each build a model, by name."""
    L = keras.layers

    def chain(shape, *layers, dtype="float32"):
        x = inputs = keras.Input(shape, dtype=dtype)
        for layer in layers:
            x = layer(x)
        return keras.Model(inputs, x)

    def convolutions():
        return chain(
            (9, 9, 3),
            L.ZeroPadding2D(((0, 1), (1, 0))),
            L.Conv2D(8, 3, 2, kernel_regularizer="l2", name="stem/conv"),
            L.BatchNormalization(name="stem/bn", trainable=False),
            L.LeakyReLU(0.1),
            L.DepthwiseConv2D(3, padding="same", depth_multiplier=2, activation="hard_sigmoid"),
            L.SeparableConv2D(8, 3, padding="same", dilation_rate=2, activation="swish"),
            L.Conv2DTranspose(8, 3, 2, "same"),
            L.PReLU(shared_axes=[1, 2]),
            L.Conv2DTranspose(4, 3, 2, "valid", output_padding=1),
            L.ThresholdedReLU(0.01),
            L.SpatialDropout2D(0.1),
            L.AveragePooling2D(3, 2, "same"),
            L.UpSampling2D(2, interpolation="bilinear"),
            L.GlobalAveragePooling2D(),
            L.Dense(5, activation=L.LeakyReLU(0.2)),
        )

    def recurrent():
        inputs = keras.Input((None, 4))
        x = L.SeparableConv1D(6, 3, padding="same")(L.Conv1D(6, 2, padding="causal")(inputs))
        x, h, c = L.LSTM(6, return_sequences=True, return_state=True)(x)
        x = L.LSTM(6, recurrent_activation="hard_sigmoid", return_sequences=True)(x, [h, c])
        x = L.Bidirectional(L.GRU(5, return_sequences=True))(x)
        x = L.GRU(5, reset_after=False, go_backwards=True, return_sequences=True)(x)
        x = L.TimeDistributed(L.Dense(6))(x)
        return keras.Model(inputs, L.Dense(3)(L.SimpleRNN(4)(x)))

    def time_major():
        def swapped(x):
            return tf.transpose(x, [1, 0, 2])

        lstm = L.LSTM(6, time_major=True, return_sequences=True)
        return chain((5, 4), swapped, lstm, swapped, L.Dense(3))

    def masked():
        return chain(
            (7,),
            L.Embedding(4, 8, mask_zero=True, input_length=7),
            L.Bidirectional(L.LSTM(4, return_sequences=True)),
            L.Dense(6),
            L.GlobalAveragePooling1D(),
            dtype="int32",
        )

    def mask_that_ends():
        # Keras 2 drops the mask at a TensorFlow function, so the LSTM sees every step.
        embedding = L.Embedding(4, 8, mask_zero=True)
        return chain((7,), embedding, lambda x: x * 2, L.LSTM(4), dtype="int32")

    def attention():
        inputs = keras.Input((5, 8))
        x = L.LayerNormalization()(inputs + L.MultiHeadAttention(2, 4)(inputs, inputs))
        x = L.Dense(8, activation="gelu")(L.Attention(use_scale=True)([x, x]))
        return keras.Model(inputs, L.Softmax()(x))

    def functions():
        inputs = keras.Input((4, 4, 8))
        x = L.Conv2D(8, 1)(1.0 - inputs / np.arange(1, 9, dtype="float32"))
        x = x * tf.nn.relu6(x + 3.0) * (1 / 6)
        x = tf.nn.depth_to_space(tf.pad(x, [[0, 0], [1, 0], [0, 1], [0, 0]], "REFLECT"), 2)
        x = tf.image.resize(x[:, 1:, ::2], [6, 6])
        first, second = tf.split(L.Conv2D(6, 1)(x), [2, -1], axis=-1)
        x = tf.concat([tf.nn.swish(second), tf.clip_by_value(first, -0.1, 0.2)], -1)
        x = x - tf.reduce_mean(x, [1, 2], keepdims=True)
        x = tf.reshape(x, (-1, 36, 6))
        x = tf.nn.softmax(tf.matmul(x, x, transpose_a=True))[:, None, 0]
        return keras.Model(inputs, tf.math.l2_normalize(L.Dense(4)(tf.squeeze(x, 1)), -1))

    def sizes():
        inputs = keras.Input((None, 8))
        shape = tf.shape(inputs)
        x = tf.reshape(L.Dense(8)(inputs), (shape[0], shape[1] * 2, 4))
        x = L.Dense(6)(x) / tf.sqrt(tf.cast(shape[-1], tf.float32))
        return keras.Model(inputs, tf.reshape(x, tf.stack([shape[0], -1, 12])))

    def nested():
        backbone = chain((6,), L.Dense(8), L.BatchNormalization(), L.Dense(8, trainable=False))
        head = keras.Sequential([L.BatchNormalization(), L.Dense(8), L.Dense(4)], name="head")
        inputs = {name: keras.Input((6,), name=name) for name in ("left", "right")}
        shared = L.Dense(8, activation="tanh")
        left, right = (shared(backbone(x)) for x in inputs.values())
        merged = L.Concatenate()([L.Subtract()([left, right]), L.Multiply()([left, right])])
        return keras.Model(inputs, {"scores": head(merged), "left": L.Dense(2)(left)})

    def sequential():
        preprocessing = getattr(L.experimental, "preprocessing", L)
        normalization = preprocessing.Normalization()
        normalization.adapt(np.random.default_rng(0).normal(2, 3, (8, 6, 6, 3)).astype("float32"))
        return keras.Sequential(
            [
                preprocessing.Rescaling(0.5, 1.0, input_shape=(6, 6, 3)),
                preprocessing.RandomFlip(),
                preprocessing.RandomRotation(0.1),
                preprocessing.RandomZoom(0.1),
                normalization,
                L.Conv2D(4, 3, activation="elu"),
                L.MaxPooling2D(),
                L.Flatten(),
                L.Dropout(0.5),
                L.Dense(3, activation="softmax"),
            ]
        )

    found = [convolutions, recurrent, time_major, masked, mask_that_ends, attention, functions]
    return {make.__name__: make for make in [*found, sizes, nested, sequential]}


def with_random_weights(model):
    """The model with no weight at its initial value, so that a swap of two would show."""
    random = np.random.default_rng(0)
    for weight in model.weights:
        if weight.dtype.is_floating:
            values = random.normal(0, 0.4, weight.shape)
            weight.assign(np.abs(values) + 0.5 if "variance" in weight.name else values)
    for layer in model.layers:
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()
    return model


def inputs_for(model, count=8, seed=0):
    """Random inputs by name, with 6 steps on any dynamic axis."""
    random = np.random.default_rng(seed)

    def drawn(tensor):
        shape = [count, *(size or 6 for size in tensor.shape[1:])]
        values = (
            random.integers(0, 4, shape) if tensor.dtype.is_integer else random.normal(size=shape)
        )
        return values.astype(tensor.dtype.name)

    return {name: drawn(model.inputs[at]) for at, name in enumerate(model.input_names)}
