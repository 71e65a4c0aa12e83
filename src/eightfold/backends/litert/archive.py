"""The zip archive at the end of a .tflite file, which holds labels, vocabularies and so on."""

import copy
import io
import struct
import zipfile

PackedFiles = tuple[tuple[zipfile.ZipInfo, bytes], ...]

_MAGIC = (b"PK\x03\x04", b"PK\x05\x06")  # Zip signatures: file header, end of archive.
_COUNT_AT = 10  # The offset of the file count in a zip's end-of-archive record.
_MAX_UNZIP_GROWTH = 256 << 20


def files_in(content: bytes, start: int) -> PackedFiles | None:
    """The files of the zip archive after offset `start`, if any. `ValueError` if it is corrupt."""
    if all(content.find(mark, start) < 0 for mark in _MAGIC):
        return None
    try:
        with zipfile.ZipFile(io.BytesIO(content)) as archive:
            members = archive.infolist()
            if sum(each.file_size for each in members) > len(content) + _MAX_UNZIP_GROWTH:
                raise ValueError(f"they grow by over {_MAX_UNZIP_GROWTH >> 20} MB")
            (count,) = struct.unpack_from("<H", content, content.rfind(_MAGIC[1]) + _COUNT_AT)
            if len(members) != count:
                raise ValueError("their list is incomplete")
            return tuple((each, archive.open(each).read(each.file_size + 1)) for each in members)
    except Exception as cause:  # The errors of the decompressors share no narrower base.
        raise ValueError(str(cause)) from cause


def with_archive(flatbuffer: bytes, files: PackedFiles) -> bytes:
    """Append `files` as a new zip archive, since zip offsets count from the file's start."""
    stream = io.BytesIO()
    stream.write(flatbuffer)
    with zipfile.ZipFile(stream, "w") as archive:
        for member, content in files:
            archive.writestr(copy.copy(member), content)
    return stream.getvalue()
