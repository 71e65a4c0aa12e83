"""Makes the Keras 3 layer that computes what a standard Keras 2 layer does, from its config."""

import inspect
import logging
import re
from collections.abc import Mapping, Sequence
from typing import Any

import keras
from keras import ops

from eightfold.errors import ModelError
from eightfold.frontends.keras.internals import layers_in
from eightfold.frontends.keras.keras2.sources import SLASH

_log = logging.getLogger(__name__)

# A file may name any class, and Keras 3 has some that run other files. So only these are made. The
# RandomCrop of Keras 2 is left out because it resizes at inference.
_STANDARD = re.compile(
    r"(Separable|Depthwise)?Conv[123]D(Transpose)?|ConvLSTM[123]D|(Global)?(Average|Max)Pooling[123]D"
    r"|(Cropping|SpatialDropout|UpSampling|ZeroPadding)[123]D|(GRU|LSTM|SimpleRNN)(Cell)?|RNN"
    r"|StackedRNNCells|Bidirectional|TimeDistributed|(Additive|MultiHead)?Attention|(Einsum)?Dense"
    r"|(Batch|SyncBatch|Group|Layer|Unit|Spectral)?Normalization|(Leaky|P|Thresholded)?ReLU|ELU"
    r"|Activation|Softmax|Add|Average|Concatenate|Dot|Maximum|Minimum|Multiply|Subtract|Embedding"
    r"|Flatten|Identity|Masking|Permute|RepeatVector|Reshape|(Alpha|Gaussian)?Dropout|GaussianNoise"
    r"|ActivityRegularization|CategoryEncoding|CenterCrop|Discretization|IntegerLookup|Rescaling"
    r"|Resizing|Random(Brightness|Contrast|Flip|Height|Rotation|Translation|Width|Zoom)"
)
# Any other name was the user's own function, though Keras 3 may now have one that is called so.
_ACTIVATIONS = set(
    "elu exponential gelu hard_sigmoid leaky_relu linear log_softmax mish relu relu6 selu sigmoid "
    "silu softmax softplus softsign swish tanh".split()
)
_RENAMED_CLASSES = {
    "ThresholdedReLU": "ReLU",
    "SyncBatchNormalization": "BatchNormalization",
    "RandomHeight": "Identity",
    "RandomWidth": "Identity",
}
_RENAMED_KEYS = {("LeakyReLU", "alpha"): "negative_slope", ("ReLU", "theta"): "threshold"}
# Keys that Keras 3 has dropped, and that never change a result at inference.
_WITHOUT_EFFECT = set(
    "batch_input_shape factor fused has_input_vocabulary idf_weights implementation input_length "
    "interpolation key_shape noise_shape num_constants query_shape renorm renorm_clipping "
    "renorm_momentum rng_type robust_masking seed softmax_robust_masking sparse trainable "
    "value_shape virtual_batch_size vocabulary_size".split()
)
# Keys that Keras 3 has dropped, and that change nothing at these values.
_NEUTRAL = {"groups": 1, "time_major": False, "output_padding": None, "causal": False}
# Some versions of Keras 3 treat the masks of these layers otherwise than Keras 2 does.
_PASSING_MASKS_ON = (keras.layers.RNN, keras.layers.Bidirectional, keras.layers.TimeDistributed)
_ENDING_MASKS = (keras.layers.Identity, keras.layers.Normalization, keras.layers.Rescaling)
_FOR_TRAINING = {"regularizer": keras.regularizers, "constraint": keras.constraints}


class NeedsKeras2(ModelError):
    """Keras 3 has no equal of a layer, so only `tf_keras` itself can run it."""


@keras.saving.register_keras_serializable("eightfold")
def keras2_hard_sigmoid(x: Any) -> Any:
    """Keras 2's hard sigmoid. The function of that name in Keras 3 has a slope of 1/6."""
    return ops.clip(x * 0.2 + 0.5, 0.0, 1.0)


@keras.saving.register_keras_serializable("eightfold")
class TimeMajor(keras.layers.Wrapper):
    """Runs a recurrent layer on sequences whose first axis is time."""

    def call(
        self, sequences: Any, initial_state: Any = None, mask: Any = None, training: Any = None
    ) -> Any:
        mask = None if mask is None else ops.transpose(mask)
        found = self.layer(
            ops.swapaxes(sequences, 0, 1), initial_state=initial_state, mask=mask, training=training
        )
        output, *states = keras.tree.flatten(found)
        if self.layer.return_sequences:
            output = ops.swapaxes(output, 0, 1)
        return [output, *states] if states else output

    def compute_mask(self, inputs: Any, mask: Any) -> Any:
        return self.layer.compute_mask(inputs, mask)

    def build(self, sequences_shape: Any, initial_state_shape: Any = None) -> None:
        self.layer.build((sequences_shape[1], sequences_shape[0], *sequences_shape[2:]))


def standard_layer(kind: str, config: Mapping[str, Any], nested: Any = None) -> Any:
    """The Keras 3 layer for a Keras 2 class and config.

    `nested(entry)` makes the layer of an entry inside the config, such as a wrapper's or a cell's.
    """
    nested = nested or (lambda entry: standard_layer(entry["class_name"], entry["config"]))
    if not _STANDARD.fullmatch(kind):
        raise NeedsKeras2(f"its {config.get('name')!r} is a {kind}, which only Keras 2 can run")
    cls = getattr(keras.layers, _RENAMED_CLASSES.get(kind, kind))
    if config.get("time_major") and issubclass(cls, keras.layers.RNN):
        inner = standard_layer(kind, {**config, "time_major": False, "name": "rnn"}, nested)
        return TimeMajor(inner, name=config["name"].replace("/", SLASH))
    accepted, arguments = _constructor_keys(cls), {}
    for key, value in config.items():
        key = _RENAMED_KEYS.get((cls.__name__, key), key)
        is_for_training = key.endswith(("initializer", *_FOR_TRAINING))
        if key in accepted:
            arguments[key] = _argument(key, value, nested)
        elif not (is_for_training or key in _WITHOUT_EFFECT or _NEUTRAL.get(key, ...) == value):
            raise NeedsKeras2(
                f"its layer {config.get('name')!r} has {key}={value!r}, which Keras 3 lacks"
            )
    if kind == "IntegerLookup" and not isinstance(config.get("vocabulary"), list):
        raise NeedsKeras2(f"its layer {config.get('name')!r} does not list its vocabulary")
    layer = cls(**arguments)
    for each in layers_in(layer):
        if isinstance(each, _PASSING_MASKS_ON + _ENDING_MASKS):
            each.supports_masking = isinstance(each, _PASSING_MASKS_ON)
    return layer


def _constructor_keys(cls: type) -> set[str]:
    keys: set[str] = set()
    for base in cls.__mro__:
        parameters = inspect.signature(base.__init__).parameters  # type: ignore[misc]
        keys |= parameters.keys()
        if "kwargs" not in parameters:
            break
    return keys


def _argument(key: str, value: Any, nested: Any) -> Any:
    suffix = key.rpartition("_")[2]
    if value is None:
        return None
    if key == "name":
        return value.replace("/", SLASH)
    if key == "dtype":
        return value["config"]["name"] if isinstance(value, Mapping) else value
    if key == "cells":
        return [nested(cell) for cell in value]
    if key in ("layer", "backward_layer", "cell"):
        return nested(value)
    if key == "axis" and isinstance(value, list | tuple):
        return value[0] if len(value) == 1 else list(value)
    if suffix == "activation":
        return _activation(value, nested)
    if suffix == "initializer":
        return "zeros"  # The trained weights replace these values.
    if suffix in _FOR_TRAINING:
        return _regularizer_or_constraint(value, _FOR_TRAINING[suffix])
    return value


def _activation(value: Any, nested: Any) -> Any:
    if isinstance(value, Mapping) and value["class_name"] not in ("function", "__lambda__"):
        return nested(value)
    name = str(value["config"] if isinstance(value, Mapping) else value)
    if found := keras.saving.get_registered_object(name):
        return found
    if name not in _ACTIVATIONS:
        raise NeedsKeras2(f"it uses the activation {name[:40]!r}, which is not one of Keras 2's")
    found = getattr(keras.activations, name)
    return keras2_hard_sigmoid if found is keras.activations.hard_sigmoid else found


def _regularizer_or_constraint(value: Any, module: Any) -> Any:
    name = str(value["class_name"] if isinstance(value, Mapping) else value)
    found = keras.saving.get_registered_object(name) or vars(module).get(name)
    if isinstance(found, type) and isinstance(value, Mapping):
        return found.from_config(value["config"])  # type: ignore[attr-defined]
    if found is None:
        _log.info("%s is not one of Keras's own, so training would go on without it.", name)
    return found


def call_arguments(layer: Any, inputs: Any, keywords: Mapping[str, Any]) -> tuple[Any, Any]:
    """A Keras 2 call's first argument and keywords, as the Keras 3 `layer` takes them."""
    keywords = {key: value for key, value in keywords.items() if value is not None}
    accepted = inspect.signature(type(layer).call).parameters
    if "initial_state" in accepted and isinstance(inputs, Sequence):
        inputs, *states = inputs
        keywords |= {"initial_state": states} if states else {}
        if "mask" in keywords:
            keywords["mask"] = keras.tree.flatten(keywords["mask"])[0]
    for key in ("training", "mask"):
        if key not in accepted:
            keywords.pop(key, None)
    return inputs, keywords


def weights_in_order(layer: Any) -> list[Any]:
    """A layer's variables in the order in which Keras 2 lists and stores them."""
    return [*layer.trainable_weights, *layer.non_trainable_weights]
