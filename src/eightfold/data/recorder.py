"""`Recorder`: lets a user's own decoding or streaming loop write its calibration data."""

import operator
import threading
import warnings
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy

from eightfold.arithmetic import Array
from eightfold.data.array_files import ONE_CALL
from eightfold.data.paths import holds_samples
from eightfold.data.spec import to_numpy
from eightfold.data.spool import storable
from eightfold.errors import ConfigError, DataError, EightfoldWarning, OutputError
from eightfold.files import PathLike, atomic_write


class Recorder:
    """Wraps an `onnxruntime.InferenceSession`, and saves a random sample of its input feeds.

    Each call is as likely to be kept as any other (reservoir sampling, with a fixed seed). Files
    are replaced atomically, so the folder is valid data at every moment, and needs no closing.

    Args:
        session: The float model's session, to which everything is passed on.
        folder: Gets a `.npz` file for each kept call. It must not hold samples already.
        max_feeds: The most calls to keep.
    """

    def __init__(self, session: Any, folder: PathLike, max_feeds: int = 256) -> None:
        if not callable(getattr(session, "run", None)):
            raise ConfigError(
                f"Recorder wraps an onnxruntime.InferenceSession, not a {type(session).__name__}."
            )
        if not isinstance(max_feeds, int | np.integer) or max_feeds < 1:
            raise ConfigError(f"max_feeds must be a whole number, 1 or more, not {max_feeds!r}.")
        self._session, self._folder = session, Path(folder).absolute()
        self._max_feeds, self._calls = operator.index(max_feeds), 0
        self._random, self._lock = np.random.default_rng(0), threading.Lock()
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
        except OSError as cause:
            raise OutputError(f"Cannot make the folder {folder}: {cause.strerror}.") from cause
        if holds_samples(self._folder):
            raise self._folder_in_use_error()

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_session"), name)

    def run(self, output_names: Any, input_feed: Mapping[str, Any], run_options: Any = None) -> Any:
        """Run the session. A call that it refuses is not recorded."""
        outputs = self._session.run(output_names, input_feed, run_options)
        self._record(input_feed)
        return outputs

    def run_with_ort_values(
        self, output_names: Any, input_dict_ort_values: Mapping[str, Any], run_options: Any = None
    ) -> Any:
        outputs = self._session.run_with_ort_values(
            output_names, input_dict_ort_values, run_options
        )
        self._record(input_dict_ort_values)
        return outputs

    def run_async(
        self, output_names: Any, input_feed: Mapping[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        self._record(input_feed)  # Record first, since the callback may overwrite the arrays.
        return self._session.run_async(output_names, input_feed, *args, **kwargs)

    def run_with_iobinding(self, iobinding: Any, run_options: Any = None) -> Any:
        message = "Recorder cannot see the inputs of an IOBinding. Call `run` while recording."
        warnings.warn(message, EightfoldWarning, stacklevel=2)
        return self._session.run_with_iobinding(iobinding, run_options)

    def _record(self, feeds: Mapping[str, Any]) -> None:
        with self._lock:
            is_new = self._calls < self._max_feeds
            slot = self._calls if is_new else int(self._random.integers(self._calls + 1))
            if slot < self._max_feeds:
                path = self._folder / f"call-{slot:0{len(str(self._max_feeds - 1))}}.npz"
                if holds_samples(self._folder) if self._calls == 0 else is_new and path.exists():
                    raise self._folder_in_use_error()
                _write_feeds_npz(path, {name: _array(name, value) for name, value in feeds.items()})
            self._calls += 1

    def _folder_in_use_error(self) -> OutputError:
        return OutputError(
            f"{self._folder} holds samples already, which would be mixed with this recording. "
            "Delete them, or give each Recorder a folder of its own."
        )


def _array(name: str, value: Any) -> Array:
    is_ort_value = hasattr(value, "is_tensor") and value.is_tensor()
    array = storable(to_numpy(value.numpy() if is_ort_value else value))
    if array.dtype.hasobject:
        raise DataError(
            f"The input {name!r} is not a tensor, so it cannot be recorded. Export the model with "
            "tensors as its inputs."
        )
    return array


def _write_feeds_npz(path: Path, arrays: Mapping[str, Array]) -> None:
    """Write one call's inputs as `.npz`. `numpy.savez` cannot take an input named `file`."""
    with atomic_write(path) as draft, zipfile.ZipFile(draft, "w") as archive:
        archive.comment = ONE_CALL
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                npy.write_array(member, array, allow_pickle=False)
