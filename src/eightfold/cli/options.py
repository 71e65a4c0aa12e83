"""The arguments and options that several commands share. `inputs` opens what they name."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

_MODEL_KINDS = "an .onnx file, a .keras file or a SavedModel folder"
_DATA_KINDS = "a .npy, .npz or .tfrecord file, a folder of those, or a folder of photos"

Model = Annotated[Path, Argument(metavar="MODEL", help=f"The model: {_MODEL_KINDS}.")]
FloatModel = Annotated[Path, Argument(metavar="FLOAT", help=f"The float model: {_MODEL_KINDS}.")]
Output = Annotated[
    Path, Option("--output", "-o", metavar="OUT.onnx", help="Where to write the INT8 file.")
]
Trust = Annotated[
    bool,
    Option("--trust", help="Let a .keras file run its Python code, by turning safe mode off."),
]

_DATA = Option("--data", metavar="DATA", help=f"Real inputs: {_DATA_KINDS}.")
Data = Annotated[Path, _DATA]
OptionalData = Annotated[Path | None, _DATA]
Resize = Annotated[
    str | None,
    Option(
        metavar="SIZE",
        help="For photos: the shorter side before a centre crop (256), or HEIGHTxWIDTH (224x224).",
    ),
]
Mean = Annotated[
    str | None,
    Option(
        metavar="NUMBERS",
        help="For photos: subtracted from the pixels. One number, or one a channel, with commas.",
    ),
]
Std = Annotated[
    str | None, Option(metavar="NUMBERS", help="For photos: divides the pixels, after --mean.")
]

Config = Annotated[
    Path | None, Option(metavar="FILE.toml", help="The settings. Other options override them.")
]
SaveConfig = Annotated[
    Path | None, Option(metavar="FILE.toml", help="Where to write the config that was found.")
]
Target = Annotated[
    str | None,
    Option(metavar="RUNTIME", help="onnxruntime, onnxruntime-avx2, openvino or tensorrt."),
]
Effort = Annotated[
    str | None,
    Option(metavar="LEVEL", help="How much work goes into accuracy: fast, default or high."),
]
Exclude = Annotated[
    list[str] | None,
    Option(metavar="GLOB", help="Keep the layers whose names match in float. Repeatable."),
]
