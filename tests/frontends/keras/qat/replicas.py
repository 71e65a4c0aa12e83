"""For test_distribution: trains a small QAT model under a distribution, and prints its ranges."""

import json
import os
import sys
from contextlib import nullcontext

mode, *options = sys.argv[1:]
os.environ["KERAS_BACKEND"] = "tensorflow" if mode == "mirrored" else "jax"
os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={2 if mode == 'devices' else 1}"
if mode == "processes":
    import jax

    address, index = f"127.0.0.1:{options[0]}", int(options[1])
    jax.distributed.initialize(address, 2, index, coordinator_bind_address=address)
if mode == "mirrored":
    import tensorflow as tf

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )

import keras  # noqa: E402
import numpy as np  # noqa: E402

import eightfold as ef  # noqa: E402

# The samples grow along each batch, so every replica sees another range.
x = (
    np.random.default_rng(0).standard_normal((32, 4), "f")
    * np.float32(1 + np.arange(32) % 8)[:, None]
)
y = x[:, :2] / 4


def train(scope):
    keras.utils.set_random_seed(0)
    with scope:
        layers = [
            keras.Input((4,)),
            keras.layers.Dense(6, activation="relu"),
            keras.layers.Dense(2),
        ]
        model = keras.Sequential(layers)
        random = np.random.default_rng(1)
        model.set_weights([random.normal(0, 0.3, weight.shape) for weight in model.weights])
        qat = ef.prepare_qat(model)
        qat.compile(keras.optimizers.SGD(0.001), "mse")
        if mode == "processes":
            import tensorflow as tf

            qat.fit(tf.data.Dataset.from_tensor_slices((x, y)).batch(8), shuffle=False, verbose=0)
        else:
            qat.fit(x, y, batch_size=8, shuffle=False, verbose=0)
    return qat


def copies(variable):
    value = variable.value
    if hasattr(value, "addressable_shards"):
        return [np.asarray(shard.data).tolist() for shard in value.addressable_shards]
    return [part.numpy().tolist() for part in getattr(value, "values", [value])]


if mode == "one":
    qat = train(nullcontext())
elif mode == "mirrored":
    qat = train(tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope())
else:
    qat = train(keras.distribution.DataParallel().scope())
ranges = [copies(variable) for variable in qat.weights if variable.name == "range"]
scales = [float(site.scale) for site in ef.convert(qat).plan.sites if site.kind != "weight"]
print(json.dumps({"ranges": ranges, "scales": scales}))
