"""LiteRT's own schema, and what we add to a file's metadata."""

from typing import Any

from eightfold.errors import import_extra

IDENTIFIER = b"TFL3"
ENUM_OPTIONS = {"padding": "Padding", "fusedActivationFunction": "ActivationFunctionType"}
"""The options that a `Model` holds as strings, each with the name of its enum in the schema."""

OUR_METADATA = "eightfold."
"""The name prefix of Eightfold's metadata entries, which are compressed with zlib.

In a file of several signatures, each name ends with a colon and the key of the one it describes.
"""
OPERATOR_NAMES = "eightfold.operators"
"""The metadata entry with a JSON list of operator names, since LiteRT names only tensors."""


def schema() -> Any:
    return import_extra("ai_edge_litert.schema_py_generated", "litert", "A .tflite file")
