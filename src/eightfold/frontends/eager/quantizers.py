"""How a module's state dict stores its quantizers, as JSON.

A pickled module of release 0.1 looks the quantizers' classes up in this file, so it keeps its name.
"""

from __future__ import annotations

import base64
import json
from dataclasses import asdict
from typing import Any

import numpy as np

from eightfold.arithmetic import Array, Format
from eightfold.errors import ModelError, check_version
from eightfold.training.quantizers import ActivationQuantizer, Quantizers, Range, WeightQuantizer

FORMAT_VERSION = 2
QUANTIZERS, RANGES, STEPS = "eightfold_quantizers", "eightfold_ranges", "eightfold_steps"
"""The keys in a state dict: of that JSON as bytes; of a column for each `Range`, as
`training/arithmetic.py` moves it; and of the logarithms by which learned steps have changed."""


def to_bytes(quantizers: Quantizers) -> Array:
    def encoded(vector: Array) -> str:
        return base64.b64encode(vector.astype("<f4").tobytes()).decode()

    text = json.dumps({"version": FORMAT_VERSION, **asdict(quantizers)}, default=encoded)
    return np.frombuffer(text.encode(), np.uint8)


def from_bytes(stored: Array) -> Quantizers:
    try:
        document = json.loads(stored.astype(np.uint8).tobytes())
        check_version(document.pop("version"), FORMAT_VERSION, "The QAT state", ModelError)
        kinds = {
            "ranges": Range,
            "activations": ActivationQuantizer,
            "weights": WeightQuantizer,
        }
        for name, kind in kinds.items():
            document[name] = [kind(**_decode_json_fields(each)) for each in document[name]]
        return Quantizers(**document)
    except ModelError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as cause:
        raise ModelError(
            f"The state dict's {QUANTIZERS!r} is damaged. It holds bytes, which must not be "
            "averaged or scaled: copy it from one checkpoint."
        ) from cause


def _decode_json_fields(fields: dict[str, Any]) -> dict[str, Any]:
    readers: dict[str, Any] = {
        "format": lambda x: Format(**x),
        "edges": lambda x: list(map(tuple, x)),
        "parts": lambda x: {k: np.frombuffer(base64.b64decode(v), "<f4") for k, v in x.items()},
    }
    return {name: readers[name](x) if name in readers else x for name, x in fields.items()}
