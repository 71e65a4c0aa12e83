"""Keeps objects in a private temporary file, so that memory does not grow with the data."""

import os
import pickle
import tempfile
import weakref
from typing import Any

from eightfold.errors import OutputError


class Shelf:
    """The file has no name, so nothing but this object can write what is unpickled from it."""

    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - lives with the shelf
        weakref.finalize(self, self._file.close)

    def put(self, item: object) -> int:
        """Returns the place to `get` a copy of it from."""
        place = self._file.seek(0, os.SEEK_END)
        try:
            pickle.dump(item, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()  # So that a full disk is noticed here.
        except OSError as cause:
            raise OutputError(
                f"Cannot keep the samples for the check in {tempfile.gettempdir()}: {cause}. "
                "Free some space there, or set TMPDIR to another folder."
            ) from cause
        return place

    def get(self, place: int) -> Any:
        self._file.seek(place)
        return pickle.load(self._file)
