"""Keras 2 (`tf_keras`), by way of Keras 3, so that one front end traces and trains both.

A file of standard layers becomes a Keras 3 model, and needs no TensorFlow. A live model gets a
Keras 3 twin for each layer, to which its calls are routed.
"""

from contextlib import suppress
from pathlib import Path

QAT_CLASS = "Keras2QatModel"


def is_qat_folder(path: Path) -> bool:
    """Whether `path` is a SavedModel folder that `tf_keras` has saved a QAT model to."""
    with suppress(OSError):
        return QAT_CLASS.encode() in (path / "keras_metadata.pb").read_bytes()
    return False
