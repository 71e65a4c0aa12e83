"""Each table entry gives what Keras gives. Cases share a model, one output each, to save time."""

import contextlib

import keras
import numpy as np
import pytest
from keras import layers as L, ops

from tests.support import normal
from tests.support.keras_models import assert_exports_exactly, functional, numpy

pytestmark = [pytest.mark.keras, pytest.mark.slow]

ACTIVATIONS = sorted(set(dir(keras.activations)) - {"deserialize", "get", "serialize", "threshold"})
ON_TENSORFLOW = keras.backend.backend() == "tensorflow"
FIRST = {"data_format": "channels_first"}


def pools_repeated_edges():
    """On PyTorch, older Keras wrongly counts the edge twice where the padding is uneven."""
    return numpy(ops.average_pool(np.float32([[[0], [0], [0], [3]]]), 3, 2, "same")).max() > 1.5


def image_layers():
    return [
        L.Conv2D(4, 3),
        L.Conv2D(4, (2, 3), strides=2, padding="same", activation="relu"),
        L.Conv2D(4, 3, dilation_rate=2, padding="same", use_bias=False),
        L.Conv2D(6, 3, groups=2),
        L.DepthwiseConv2D(3, depth_multiplier=2, strides=2, padding="same"),
        L.SeparableConv2D(5, 3, depth_multiplier=2, padding="same", activation="tanh"),
        L.MaxPooling2D(3, 2, "same"),
        L.AveragePooling2D(3, 1 if pools_repeated_edges() else 2, "same"),
        L.AveragePooling2D(2),
        L.GlobalAveragePooling2D(),
        L.GlobalAveragePooling2D(keepdims=True),
        L.GlobalMaxPooling2D(),
        L.ZeroPadding2D(((0, 1), (2, 1))),
        L.Cropping2D(((1, 0), (1, 2))),
        L.UpSampling2D((2, 3)),
        L.UpSampling2D(interpolation="bilinear"),
        L.BatchNormalization(),
        L.BatchNormalization(scale=False, center=False),
        L.LayerNormalization(),
        L.GroupNormalization(2),
        L.RMSNormalization(),
        L.UnitNormalization(),
        L.Rescaling([1.0, 2.0, 3.0, 4.0], offset=-1),
        L.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1]),
        L.Resizing(5, 13),
        L.Resizing(5, 13, "nearest"),
        # TensorFlow reads its cubic weights from a table, which is only good to 1e-3.
        L.Resizing(12, 13, "bilinear" if ON_TENSORFLOW else "bicubic"),
        L.Permute((3, 1, 2)),
        L.Dense(3),
        L.Softmax(),
        L.ReLU(max_value=0.5),
        L.ReLU(negative_slope=0.1, threshold=0.2),
        L.LeakyReLU(),
        L.ELU(0.5),
        L.PReLU(shared_axes=[1, 2]),
    ]


def after_conv(cases, **options):
    """A convolution comes first, so that the cases see a tensor that is stored channels-first."""

    def body(x):
        y = L.Conv2D(4, 1, **options)(x)
        return [case(y) for case in cases]

    return body


def test_image_layers():
    fixed_size = [
        L.Flatten(),
        L.Reshape((-1, 6)),
        L.CenterCrop(4, 5),
        L.Resizing(4, 8, crop_to_aspect_ratio=True),
    ]
    model = functional(after_conv(image_layers() + fixed_size), (9, 8, 3))
    assert_exports_exactly(model, normal(2, 9, 8, 3))


def test_image_layers_at_any_size():
    model = functional(after_conv(image_layers()), (None, None, 3))
    assert_exports_exactly(model, normal(1, 9, 12, 3))


def test_transposed_convolutions():
    cases = [
        L.Conv2DTranspose(3, kernel, strides, padding, output_padding=extra)
        for kernel, strides, extra in [
            (3, 2, None),
            (4, 2, None),
            (2, 3, None),
            (3, 2, 1),
            (3, 1, None),
        ]
        for padding in ("valid", "same")
    ]
    if not ON_TENSORFLOW:  # It needs a GPU there.
        cases.append(L.Conv2DTranspose(3, 3, dilation_rate=2, padding="same"))
    assert_exports_exactly(functional(after_conv(cases), (5, 4, 3)), normal(2, 5, 4, 3))


@pytest.mark.skipif(ON_TENSORFLOW, reason="needs a GPU there")
def test_channels_first_needs_no_transpose():
    cases = [
        L.DepthwiseConv2D(3, **FIRST),
        L.SeparableConv2D(3, 3, **FIRST),
        L.Conv2DTranspose(3, 3, 2, **FIRST),
        L.MaxPooling2D(**FIRST),
        L.GlobalAveragePooling2D(**FIRST),
        L.BatchNormalization(axis=1),
        L.UpSampling2D(**FIRST),
    ]
    proto = assert_exports_exactly(
        functional(after_conv(cases, **FIRST), (3, 6, 6)), normal(2, 3, 6, 6)
    )
    assert "Transpose" not in {node.op_type for node in proto.graph.node}


def test_sequence_and_volume_layers():
    def body(x, volume):
        sequence = [
            L.Conv1D(3, 3, padding="causal", dilation_rate=2),
            L.Conv1DTranspose(3, 3, 2, "same"),
            L.DepthwiseConv1D(3, depth_multiplier=2),
            L.SeparableConv1D(3, 2, strides=2),
            L.MaxPooling1D(),
            L.GlobalAveragePooling1D(),
            L.UpSampling1D(3),
            L.Cropping1D(),
            L.ZeroPadding1D(),
            L.EinsumDense("abc,cde->abde", (None, 2, 3), bias_axes="de"),
            L.EinsumDense("...c,dc->...d", 5, activation="gelu"),
            L.TimeDistributed(L.Dense(2)),
        ]
        solid = [
            L.Conv3D(2, 2, padding="same"),
            L.Conv3DTranspose(2, 2, 2),
            L.AveragePooling3D(2),
            L.UpSampling3D(),
            L.Cropping3D(1),
        ]
        return [case(x) for case in sequence] + [case(volume) for case in solid]

    model = functional(body, (7, 4), (4, 4, 4, 2))
    assert_exports_exactly(model, [normal(2, 7, 4), normal(2, 4, 4, 4, 2)])


def test_every_activation():
    names = [name for name in ACTIVATIONS if not name.startswith("_") and name != "sparsemax"]
    cases = [L.Activation(name) for name in names]
    if np.isclose(numpy(ops.sparsemax(np.float32([0.5, 0.25]))).sum(), 1):
        cases.append(L.Activation("sparsemax"))  # In older Keras its results do not sum to 1.
    cases.append(L.Lambda(lambda x: keras.activations.threshold(x, 0.5, -1.0)))
    model = functional(after_conv(cases), (3, 3, 3))
    assert_exports_exactly(model, normal(2, 3, 3, 3, scale=3))


def test_merging_layers():
    def body(a, b):
        y = L.Conv1D(4, 1)(a)
        merges = [L.Add, L.Average, L.Concatenate, L.Maximum, L.Minimum, L.Multiply]
        pairs = [
            L.Subtract(),
            L.Dot(2),
            L.Dot((1, 1), normalize=True),
            L.Attention(),
            L.AdditiveAttention(),
        ]
        return [cls()([y, b, a]) for cls in merges] + [layer([y, b]) for layer in pairs]

    assert_exports_exactly(
        functional(body, (5, 4), (5, 4)), [normal(2, 5, 4), normal(2, 5, 4, seed=1)]
    )


def test_operations_between_layers():
    # On PyTorch, older Keras repeats the edge for "symmetric", which is right for one step only.
    padded = numpy(ops.pad(np.float32([[[1, 2]]]), [(0, 0), (0, 0), (2, 0)], "symmetric"))
    mirrored = 2 if padded[0, 0, 0] == 2 else 1
    cases = [
        lambda x: x * ops.relu6(x + 3) / 6,
        lambda x: 1 - x**2,
        lambda x: ops.concatenate(ops.split(x, 2, axis=-1)[::-1], axis=1),
        lambda x: x[:, 1:, ::2, 0],
        lambda x: x[..., None, -2:],
        lambda x: ops.stack(ops.unstack(x, axis=2), axis=1),
        lambda x: ops.transpose(x, (0, 2, 3, 1)) @ np.ones((3, 2), "f"),
        lambda x: ops.where(x > 0, ops.sqrt(ops.abs(x)), ops.exp(x)),
        lambda x: ops.std(x, axis=(1, 3)) + ops.sum(x, axis=(1, -1)),
        lambda x: ops.argmax(x, axis=-1),
        lambda x: ops.roll(ops.flip(x, 1), (1, -1), (1, 2)),
        lambda x: ops.pad(x, [(0, 0), (1, 1), (2, 0), (0, 0)], "reflect"),
        lambda x: ops.pad(x, [(0, 0), (1, 1), (mirrored, 0), (0, 0)], "symmetric"),
        lambda x: ops.tile(ops.cumsum(x, axis=1), (1, 1, 2, 1)),
        lambda x: ops.einsum("bijc,bikc->bjk", x, x),
        lambda x: ops.tensordot(x, np.ones((4, 4, 2), "f"), 2),
        lambda x: ops.clip(x, -0.2, 0.4) + ops.mod(x, 0.7) + x // 0.5 + ops.round(x, 1),
        # In a Lambda, as older Keras on JAX fails on a `norm` between layers.
        L.Lambda(lambda x: ops.normalize(x) + ops.norm(x, axis=-1, keepdims=True)),
        lambda x: ops.one_hot(ops.argmin(x, axis=1), 3),
        lambda x: ops.image.extract_patches(x, 2),
        lambda x: ops.sort(x, axis=1) + ops.cast(ops.argsort(x), "float32"),
        lambda x: ops.diff(ops.append(x, ops.nan_to_num(ops.log(x)), axis=1), axis=2),
        lambda x: ops.logaddexp(x, -x) + ops.trunc(x * 3),
        lambda x: ops.average(x, axis=-1, weights=np.float32([1, 2, 3, 4])),
        lambda x: ops.layer_normalization(x, np.float32([1, 2, 3, 4]), np.ones(4, "f")),
        lambda x: (
            ops.tril(x)
            + ops.ones_like(x) * ops.cast(ops.any(x > 1, axis=1, keepdims=True), "float32")
        ),
    ]
    with contextlib.suppress(RuntimeError):  # On PyTorch, older Keras weighs only the last axis.
        ops.average(np.ones((2, 3), "f"), axis=0, weights=np.ones(2, "f"))
        cases.append(lambda x: ops.average(x, axis=1, weights=np.float32([1, 2, 3])))
    if hasattr(ops, "depth_to_space"):  # Older Keras lacks it.
        cases.append(lambda x: ops.depth_to_space(x, 2))
    assert_exports_exactly(functional(after_conv(cases), (3, 4, 3)), normal(2, 3, 4, 3))


def test_writing_into_tensors():
    def write(x):
        ids = ops.cast(x[0, :, 0] > 0, "int32")
        return [
            ops.slice_update(x, [0, ids[0], 1], x[:, 1:, :2] * 2),
            ops.scatter_update(x[0], np.array([[2], [0]]), x[0, :2] * 2),
            ops.scatter(ids[:, None], x[0], (2, 4)),
            ops.segment_sum(x[0], ids * 3 - 1, num_segments=3),
            ops.arange(ops.shape(x)[1], -2, -1.0, dtype="float32"),
        ]

    class Writer(keras.Model):
        def call(self, x):
            return write(x)

    x = normal(2, 5, 4)
    assert_exports_exactly(Writer(), x, -x[:, :4], data=[x, x[:, :3]])


class OnAWeight(keras.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner, self.table = inner, self.add_weight((1, 3, 4), "random_normal")

    def call(self, x):
        return x + ops.ravel(self.inner(ops.convert_to_tensor(self.table)))[:4]


def test_layers_that_export_whole_can_be_applied_to_a_weight():
    inner = [L.LayerNormalization(), L.PReLU(), L.LSTM(4), L.Bidirectional(L.GRU(2))]
    for layer in inner:
        layer.build((1, 3, 4))
    model = functional(lambda x: [OnAWeight(layer)(x) for layer in inner], (4,))
    assert_exports_exactly(model, normal(2, 4, scale=0.01))


def test_augmentation_and_noise_vanish():
    noise = [
        L.RandomFlip(),
        L.RandomRotation(0.2),
        L.RandomZoom(0.2),
        L.RandomContrast(0.2),
        L.Dropout(0.5),
        L.SpatialDropout2D(0.5),
        L.GaussianNoise(1.0),
    ]
    model = keras.Sequential([keras.Input((6, 6, 3)), *noise, L.Conv2D(2, 1)])
    proto = assert_exports_exactly(model, normal(2, 6, 6, 3))
    assert [node.op_type for node in proto.graph.node] == ["Transpose", "Conv", "Transpose"]


TOKENS = np.array([[3, 1, 4, 0, 0], [0, 0, 2, 7, 1], [5, 0, 6, 0, 2]], "int32")


def test_attention_with_masks():
    def body(tokens):
        x = L.Embedding(9, 8, mask_zero=True)(tokens)
        bare = L.Embedding(9, 8)(tokens)
        return [
            L.MultiHeadAttention(2, 4)(x, x),
            L.MultiHeadAttention(2, 4, value_dim=3, dropout=0.1)(x, x, use_causal_mask=True),
            L.MultiHeadAttention(2, 4)(bare, bare, use_causal_mask=True),
            *L.MultiHeadAttention(2, 4)(bare, bare, return_attention_scores=True),
            L.GroupQueryAttention(4, 4, 2)(x, x),
            L.GroupQueryAttention(4, 4, 2, dropout=0.1)(bare, bare, use_causal_mask=True),
            # On PyTorch, older Keras masks this layer's input in place, so it has its own.
            L.GlobalAveragePooling1D()(L.Embedding(9, 8, mask_zero=True)(tokens)),
        ]

    assert_exports_exactly(functional(body, (None,), dtype="int32"), TOKENS)


def test_recurrent_layers_become_onnx_operators():
    def body(tokens):
        x, bare = L.Embedding(9, 4, mask_zero=True)(tokens), L.Embedding(9, 4)(tokens)
        _, *state = L.LSTM(3, return_state=True)(bare)
        return [
            L.LSTM(3, return_sequences=True)(x, initial_state=state),
            L.GRU(3)(x),
            L.GRU(3, reset_after=False, go_backwards=True, return_sequences=True)(bare),
            L.SimpleRNN(3, use_bias=False)(bare),
            L.Bidirectional(L.LSTM(2, return_sequences=True))(x),
            L.Bidirectional(L.GRU(2), merge_mode="sum")(x),
        ]

    proto = assert_exports_exactly(functional(body, (None,), dtype="int32"), TOKENS)
    assert {"GRU", "LSTM", "RNN"} <= {node.op_type for node in proto.graph.node}


def test_bidirectional_layers_avoid_the_fused_kernel_of_a_gpu(monkeypatch):
    def cudnn(sequences, *args, **kwargs):
        numpy(sequences)  # Like the real one, it takes real tensors only.
        raise NotImplementedError  # Keras then calls each direction.

    for name in ("bidirectional_lstm", "bidirectional_gru"):  # Older Keras has neither.
        monkeypatch.setattr(keras.src.backend.rnn, name, cudnn, raising=False)

    def body(x, state):
        return [
            L.Bidirectional(L.LSTM(2, return_sequences=True))(x),
            *L.Bidirectional(L.GRU(2, return_state=True))(x, initial_state=[state, state]),
        ]

    model = functional(body, (None, 4), (2,))
    assert_exports_exactly(model, [normal(3, 5, 4), normal(3, 2)])
    assert model.layers[-1].forward_layer.use_cudnn == "auto"
