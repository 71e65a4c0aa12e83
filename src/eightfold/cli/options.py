"""The arguments and options that several commands share, and how to open what they name."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, BadParameter, Option

import eightfold as ef
from eightfold.errors import ConfigError, DataError, OutputError
from eightfold.files import check_format, check_writable, output_path
from eightfold.progress import step

_MODEL_KINDS = "an .onnx, .tflite, .keras or .h5 file, a model's folder, or hf://org/name"
_DATA_KINDS = (
    "a .npy, .npz or .tfrecord file, a folder of those or of photos or sounds, or texts in a .txt "
    "or .jsonl file"
)


def output(given: str) -> Path:
    try:
        return output_path(given)
    except OutputError as error:
        raise BadParameter(str(error)) from None


Model = Annotated[Path, Argument(metavar="MODEL", help=f"The model: {_MODEL_KINDS}.")]
FloatModel = Annotated[Path, Argument(metavar="FLOAT", help=f"The float model: {_MODEL_KINDS}.")]
Output = Annotated[
    str,
    Option(
        "--output",
        "-o",
        metavar="OUT",
        help="Where to write: an .onnx, .tflite or .cc file, or a Hugging Face model's folder.",
    ),
]
Trust = Annotated[
    bool,
    Option("--trust", help="Let a Keras file or a Hugging Face model run its Python code."),
]

_DATA = Option(
    "--data",
    metavar="DATA",
    help=f"Real inputs: {_DATA_KINDS}. For a .tflite file, KEY=DATA for each of its signatures.",
)
Data = Annotated[list[Path], _DATA]
OptionalData = Annotated[list[Path] | None, _DATA]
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
    str | None,
    Option(
        metavar="NUMBERS",
        help="For photos: divides the pixels, after --mean. 255 gives 0 to 1; 1 keeps 0 to 255.",
    ),
]

Config = Annotated[
    Path | None, Option(metavar="FILE.toml", help="The settings. Other options override them.")
]
SaveConfig = Annotated[
    Path | None,
    Option(metavar="FILE.toml", parser=output, help="Where to write the config that was found."),
]
Target = Annotated[
    str | None,
    Option(
        metavar="RUNTIME",
        help="onnxruntime, onnxruntime-avx2, openvino, tensorrt, qnn, litert or litert-micro.",
    ),
]
Effort = Annotated[
    str | None,
    Option(metavar="LEVEL", help="How much work goes into accuracy: fast, default or high."),
]
Exclude = Annotated[
    list[str] | None,
    Option(metavar="GLOB", help="Keep the layers whose names match in float. Repeatable."),
]
_TARGETS_BY_SUFFIX = {".tflite": "litert", ".cc": "litert-micro", ".cpp": "litert-micro"}
_RESULT_SUFFIXES = (".csv", ".html", ".json", ".onnx", ".tflite", ".toml")


def takes_raw_data(model: Path) -> bool:
    """Whether the path is that of a Hugging Face model, which prepares its data itself."""
    from eightfold.frontends.huggingface import is_float_model

    return is_float_model(model)


def load_for_output(
    model: Path,
    trust: bool,
    output: str,
    others: Sequence[Path | None],
    inputs: Sequence[Path | None],
) -> tuple[Callable[[], Any], Path]:
    """Refuse an output that cannot be written. Returns a loader of the model, and the path."""
    from eightfold.frontends.huggingface.folder import names_a_file

    load = cache(partial(load_model, model, trust))
    is_raw = takes_raw_data(model)
    is_folder = is_raw and not names_a_file(output)
    path = Path(output) if is_folder else output_path(output)
    check_outputs([None if is_folder else path, *others], [model, *inputs])
    if is_raw:
        load().model.folder.check(path)
    return load, path


@step("Opening the model")
def load_model(path: Path, trust: bool) -> Any:
    """Load a framework's model file. Any other path is returned for the library to open."""
    from eightfold.frontends import huggingface_frontend, training_frontend

    if takes_raw_data(path):
        return replace(huggingface_frontend().open(path, trust), part=None)
    return frontend.open(path, trust) if (frontend := training_frontend(path)) else path


def data_paths(given: Sequence[Path] | None) -> dict[str, Path]:
    """The path for each signature's key. Data that names no signature has the empty key."""
    paths: dict[str, Path] = {}
    for path in given or ():
        key, _, rest = str(path).partition("=")
        key, path = (key, Path(rest).expanduser()) if rest and not path.exists() else ("", path)
        if key in paths or (paths and "" in (key, *paths)):
            raise DataError(
                "Give --data once, or once for each signature of a .tflite file, as KEY=DATA. "
                "Labels go with the inputs, as `labels` in a .npz file."
            )
        paths[key] = path
    return paths


def open_data(given: Sequence[Path] | None, model: Path, *photo_options: str | None) -> Any:
    """The samples of --data, by signature if it names any. `None` without it."""
    paths = data_paths(given)
    if takes_raw_data(model):
        if any(photo_options):
            raise DataError(
                "The model's processor prepares photos. Drop --resize, --mean and --std."
            )
        return paths.get("") or paths or None
    if not paths or "" in paths:
        return _open_data_path(paths.get(""), *photo_options)
    # One signature may take photos, and another arrays.
    folders = [key for key, path in paths.items() if path.is_dir()] or paths
    return {
        key: _open_data_path(path, *photo_options if key in folders else ())
        for key, path in paths.items()
    }


def _open_data_path(
    path: Path | None, resize: str | None = None, mean: str | None = None, std: str | None = None
) -> Any:
    from eightfold.data import Source

    photo_options: dict[str, Any] = {}
    if resize is not None:
        photo_options["resize"] = _parse_resize(resize)
    for name, text in (("mean", mean), ("std", std)):
        if text is not None:
            photo_options[name] = _parse_numbers(text, f"--{name}")
    if not photo_options:
        # Only a model with a tokenizer can read text.
        if path is None or path.suffix.lower() == ".txt":
            return path
        source = Source.of(path)
        # Only the model can tell whether an archive's arrays are named for its signatures.
        return path if path.suffix.lower() == ".npz" else source
    if path is None or path.is_file():
        raise DataError(
            f"--resize, --mean and --std are for a folder of photos, but --data is "
            f"{path or 'missing'}. Pass the folder, or leave them out for arrays."
        )
    return Source.of(ef.PhotoFolder(path, **photo_options))


def open_config(
    path: Path | None,
    target: str | None = None,
    effort: str | None = None,
    exclude: Sequence[str] | None = None,
) -> "ef.QuantConfig":
    from eightfold.quant_config import resolve_config

    config = resolve_config(path, target=target, effort=effort)
    config.add_name_config(exclude or (), activation=None, weight=None)
    return config


def for_output(
    config: "ef.QuantConfig", model: Path, output: Path, target: str | None
) -> "ef.QuantConfig":
    """The config with the default target for the output's suffix, and checked against that."""
    from eightfold.frontends.huggingface.folder import names_a_file
    from eightfold.quant_config import check_suffix

    implied = _TARGETS_BY_SUFFIX.get(output.suffix.lower())
    if implied and not target and config.target == "onnxruntime":
        config = config.replace(target=implied)
    check_suffix(output, config)
    if takes_raw_data(model) and config.target.startswith("litert") and not names_a_file(output):
        raise OutputError(f"Cannot write {output}: a folder is for ONNX. Name it .tflite.")
    return config


def check_outputs(outputs: Sequence[Path | None], inputs: Sequence[Path | None]) -> None:
    """Refuse, before any long work, an output that cannot be written or would replace an input."""
    paths = [path for path in outputs if path]
    for index, path in enumerate(paths):
        check_writable(path, *inputs)
        if any(path.resolve() == other.resolve() for other in paths[:index]):
            raise OutputError(f"{path} is named for two outputs. Give each its own name.")
        if path.exists() and path.suffix.lower() not in _RESULT_SUFFIXES:
            check_writable(path, *(part for given in inputs if given for part in _parts(given)))


def check_formats(outputs: Mapping[str, Path | None]) -> None:
    """Refuse, before any long work, a name that the format of its suffix is not written under."""
    for suffix, path in outputs.items():
        if path:
            check_format(path, suffix)


def _parts(path: Path) -> Iterator[Path]:
    """The other files that are read with an input: a folder's, or a model's external data."""
    if path.is_dir():
        yield from path.rglob("*")
    elif path.suffix.lower() == ".onnx":
        from eightfold.frontends.onnx import files_of

        yield from files_of(path)


def _parse_resize(text: str) -> int | tuple[int, int]:
    match = re.fullmatch(r"(\d+)(?:\s*[x, ]\s*(\d+))?", text.strip().lower())
    if not match:
        raise ConfigError(f"--resize takes a size such as 256 or 224x224, not {text!r}.")
    return (int(match[1]), int(match[2])) if match[2] else int(match[1])


def _parse_numbers(text: str, option: str) -> list[float]:
    try:
        return [float(word) for word in re.split(r"[,\s]+", text.strip("[]() ,"))]
    except ValueError:
        raise ConfigError(
            f"{option} takes numbers such as 127.5 or 0.485,0.456,0.406, not {text!r}."
        ) from None
