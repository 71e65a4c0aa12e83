"""The zip archive that ends a .tflite file, with its labels, vocabularies and the like."""

import copy
import io
import struct
import zipfile

PackedFiles = tuple[tuple[zipfile.ZipInfo, bytes], ...]

_MARKS = (b"PK\x03\x04", b"PK\x05\x06")  # They start a packed file, and end an archive.
_COUNT_AT = 10  # Where an archive's end says how many files it has.
_MOST_GROWTH = 256 << 20


def files_in(content: bytes, start: int) -> PackedFiles | None:
    """The files of the archive after `start`, if there is one. A broken one is a `ValueError`."""
    if all(content.find(mark, start) < 0 for mark in _MARKS):
        return None
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = archive.infolist()
            if sum(each.file_size for each in members) > len(content) + _MOST_GROWTH:
                raise ValueError(f"they grow by over {_MOST_GROWTH >> 20} MB")
            (count,) = struct.unpack_from("<H", content, content.rfind(_MARKS[1]) + _COUNT_AT)
            if len(members) != count:
                raise ValueError("their list is incomplete")
            return tuple((each, archive.open(each).read(each.file_size + 1)) for each in members)
    except Exception as cause:  # The errors of the decompressors share no narrower base.
        raise ValueError(str(cause)) from cause


def with_archive(flatbuffer: bytes, files: PackedFiles) -> bytes:
    """The archive is written anew, since its offsets count from the start of the whole file."""
    stream = io.BytesIO()
    stream.write(flatbuffer)
    with zipfile.ZipFile(stream, "w") as archive:
        for member, content in files:
            archive.writestr(copy.copy(member), content)
    return stream.getvalue()
