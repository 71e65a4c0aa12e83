"""Keeps objects in a private temporary file, so that memory does not grow with the data."""

import os
import pickle
import tempfile
import weakref
from typing import Any

from eightfold.errors import OutputError


class Shelf:
    """Pickles objects to an unnamed temporary file, which no other code can write to."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives with the shelf
        weakref.finalize(self, self._file.close)

    def put(self, item: object) -> int:
        """Store `item`, and return the file offset to `get` it from."""
        place = self._file.seek(0, os.SEEK_END)
        try:
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()  # Flush, so that a full disk raises here.
        except OSError as cause:
            raise OutputError(
                f"Cannot keep the samples for the check in {tempfile.gettempdir()}: {cause}. "
                "Free some space there, or set TMPDIR to another folder."
            ) from cause
        return place

    def get(self, place: int) -> Any:
        self._file.seek(place)
        return pickle.load(self._file)
