"""`quantize_saved_model`: an INT8 SavedModel, and an ONNX file for each of its signatures."""

import shutil
import tempfile
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from eightfold.arithmetic import Array
from eightfold.compat.tf_quantization import saved_models, translation
from eightfold.compat.tf_quantization.options import QuantizationOptions, converted
from eightfold.data import Source
from eightfold.errors import ConfigError, DataError, EightfoldWarning, OutputError, listing
from eightfold.files import PathLike, check_writable
from eightfold.frontends.saved_model import DEFAULT_SIGNATURE, SavedModel, folder_of
from eightfold.result import QuantizedModel, announced


class _NotEmptyError(OutputError, FileExistsError):
    """The output folder is not empty. Scripts written for TensorFlow catch `FileExistsError`."""


class _Output(np.ndarray[Any, Any]):
    """A NumPy array that also has a TensorFlow tensor's `numpy()` method."""

    def numpy(self) -> Array:
        return np.asarray(self)


@dataclass(frozen=True)
class QuantizedSignature:
    """A callable signature, from named inputs to named outputs. `path` is its ONNX file."""

    model: QuantizedModel
    path: Path
    output_names: Sequence[str]

    def __call__(self, /, *only_input: Any, **inputs: Any) -> dict[str, Array]:
        if len(only_input) + bool(inputs) != 1:
            raise DataError("Pass a signature's inputs by name, as in signature(x=batch).")
        outputs = self.model.predict(inputs or only_input[0])
        return {name: y.view(_Output) for name, y in zip(self.output_names, outputs, strict=True)}


@dataclass(frozen=True)
class QuantizedSavedModel:
    directory: Path
    signatures: Mapping[str, QuantizedSignature]


def quantize_saved_model(
    saved_model_path: PathLike,
    output_directory: PathLike | None = None,
    quantization_options: QuantizationOptions | None = None,
    representative_dataset: Any = None,
    *,
    overwrite_output_directory: bool = False,
) -> QuantizedSavedModel:
    """Quantize a SavedModel, and write the result as a SavedModel and as `<signature>.onnx` files.

    The returned signatures run the ONNX files. `tf.saved_model.load` opens the folder. If the model
    has an operator that only ONNX takes, a warning names it, and no SavedModel is written.

    Args:
        output_directory: By default a temporary folder, which lasts as long as the result.
        quantization_options: Ours, or TensorFlow's own message. It is not changed.
        representative_dataset: Any data that `eightfold.quantize` takes, or a dict of those by
            signature. The options' `representative_datasets` is the other way to give it.
        overwrite_output_directory: Allows a folder that is not empty. Only the files of these
            signatures are replaced, and any SavedModel that it holds.
    """
    options = converted(quantization_options, QuantizationOptions)
    config = translation.global_config(options)
    keys = list(dict.fromkeys(options.signature_keys)) or [DEFAULT_SIGNATURE]
    file_names = {key: _onnx_file_name(key) for key in keys}
    if output_directory is not None:
        saved_models.check_replaceable(Path(output_directory), folder_of(saved_model_path))
        _check_output(Path(output_directory), [*file_names.values()], overwrite_output_directory)
    saved_model = SavedModel(saved_model_path, options.tags)
    for key in keys:
        saved_model.check_has(key)
    data = _data_by_signature(options, representative_dataset, keys)
    floats = {key: saved_model.convert(key) for key in keys}
    configs = translation.with_exclusions(config, options, floats)
    models = {}
    for key in keys:
        models[key] = announced(saved_models.to_onnx(floats[key], data.get(key), configs[key]))
    export = saved_models.export(saved_model, floats, models, data)
    left_out = [] if options.signature_keys else saved_model.notes_on_leaving_out(keys)

    directory = Path(output_directory or tempfile.mkdtemp(prefix="eightfold-"))
    signatures = {
        key: QuantizedSignature(models[key], directory / file_names[key], floats[key].output_names)
        for key in keys
    }
    result = QuantizedSavedModel(directory, signatures)
    if not output_directory:
        weakref.finalize(result, shutil.rmtree, directory, ignore_errors=True)
    with export.writing(directory) as stage:
        for key, model in models.items():
            model.save(stage / file_names[key])
    for warning in (*left_out, *export.warnings):
        warnings.warn(warning, EightfoldWarning, stacklevel=2)
    return result


def _onnx_file_name(key: str) -> str:
    if "/" in key or "\\" in key:
        raise ConfigError(f"The signature {key!r} cannot name a file. Export it under another key.")
    return f"{key}.onnx"


def _check_output(directory: Path, file_names: list[str], overwrite: bool) -> None:
    if not directory.is_dir():
        if directory.exists():
            raise OutputError(f"Cannot write into {directory}: it is a file. Give a folder.")
        # Missing parent folders will be created, so the outermost of them must be writable.
        check_writable(next(p for p in (directory, *directory.parents) if p.parent.exists()))
        return
    if not overwrite and any(directory.iterdir()):
        raise _NotEmptyError(
            f"{directory} is not empty. Pass overwrite_output_directory=True to replace "
            f"{listing(file_names)} and any SavedModel there; other files stay."
        )
    for name in file_names:
        check_writable(directory / name)


def _data_by_signature(
    options: QuantizationOptions, given: Any, keys: list[str]
) -> dict[str, Source]:
    if not translation.needs_data(options):
        return {}
    if (given is None) == (not options.representative_datasets):
        raise DataError(
            "Static-range quantization needs calibration data, given one way: as the argument "
            "representative_dataset, or as representative_datasets in the options."
        )
    if given is None:
        given = options.representative_datasets
    elif len(keys) == 1 and not _is_keyed_by_signature(given, keys):
        given = {keys[0]: given}
    if missing := [key for key in keys if not isinstance(given, Mapping) or key not in given]:
        raise DataError(
            f"There is no data for the signature {listing(missing)}. Give a dict of samples by "
            f"signature, with the keys {listing(keys)}."
        )
    return {key: Source.of(given[key]) for key in keys}


def _is_keyed_by_signature(data: Any, keys: list[str]) -> bool:
    """Whether `data` is a dict by signature key, not one signature's arrays by input name."""
    return isinstance(data, Mapping) and (
        keys[0] in data or not all(hasattr(column, "shape") for column in data.values())
    )
