"""The TFRecord container: a run of checksummed records, perhaps compressed as a whole."""

import os
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import google_crc32c

from eightfold.errors import DataError

LARGEST_RECORD = 512 << 20
LARGEST_UNPACKED = 64 << 30

_HEADER_SIZE = 12
_CHECKSUM_SIZE = 4
_PIECE = 1 << 20
_GZIP_OR_ZLIB = 32 + zlib.MAX_WBITS
_BEST_DEFLATE_RATIO = 1032


@dataclass(frozen=True)
class Record:
    """One record. `place` names its file, its number from 0 and its offset, for error messages."""

    payload: bytes
    place: str


def write_record(file: BinaryIO, payload: bytes) -> None:
    length = len(payload).to_bytes(8, "little")
    file.writelines([length, _checksum(length), payload, _checksum(payload)])


def read_records(path: Path, *, skim: bool = False) -> Iterator[Record]:
    """The file's records, one in memory at a time. With `skim`, their payloads are left out."""
    number = offset = 0
    place = str(path)
    try:
        with path.open("rb") as file:
            stream = _open_record_stream(file)
            while True:
                place = f"{path}, record {number} at {stream.unit} offset {offset}"
                if not (header := stream.read(_HEADER_SIZE)):
                    return
                size = _payload_size(header)
                offset += _HEADER_SIZE + size + _CHECKSUM_SIZE
                stream.check_reaches(offset)
                if skim:
                    stream.skip(size + _CHECKSUM_SIZE)
                yield Record(b"" if skim else _read_checked_payload(stream, size), place)
                number += 1
    except EOFError:
        raise DataError(f"{place}: the file is cut off. Write or copy it again.") from None
    except (_Fault, zlib.error) as cause:
        raise DataError(f"{place}: {cause}.") from None
    except OSError as cause:
        raise DataError(f"Cannot read {place}: {cause.strerror}.") from cause


def is_tfrecord(path: Path) -> bool:
    """Whether the file starts with a record's header, whatever its name."""
    try:
        with path.open("rb") as file:
            return _is_valid_header(_open_record_stream(file).read(_HEADER_SIZE))
    except (EOFError, OSError, zlib.error):
        return False


class _Fault(Exception):
    """A fault in a record. `read_records` adds the record's position to the message."""


class _Plain:
    unit = "byte"

    def __init__(self, file: BinaryIO) -> None:
        self._file, self._size = file, os.fstat(file.fileno()).st_size

    def check_reaches(self, offset: int) -> None:
        if offset > self._size:
            raise EOFError

    def read(self, size: int) -> bytes:
        return self._file.read(size)

    def skip(self, size: int) -> None:
        self._file.seek(size, os.SEEK_CUR)


class _Compressed(_Plain):
    """Reads a gzip or zlib file, allocating only for bytes it holds, whatever size is asked for."""

    unit = "unpacked byte"

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(file)
        self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)

    def check_reaches(self, offset: int) -> None:
        if offset > LARGEST_UNPACKED:
            raise _Fault(
                f"the file unpacks to over {LARGEST_UNPACKED >> 30} GiB. Use fewer samples"
            )
        super().check_reaches(offset // _BEST_DEFLATE_RATIO)

    def read(self, size: int) -> bytes:
        return b"".join(self._decompress_chunks(size))

    def skip(self, size: int) -> None:
        if sum(map(len, self._decompress_chunks(size))) < size:
            raise EOFError

    def _decompress_chunks(self, size: int) -> Iterator[bytes]:
        while size:
            if self._inflater.eof:  # Compressed files can be joined end to end.
                if not (packed := self._inflater.unused_data or self._file.read(1 << 16)):
                    return
                self._inflater = zlib.decompressobj(_GZIP_OR_ZLIB)
            else:
                packed = self._inflater.unconsumed_tail or self._file.read(1 << 16)
            piece = self._inflater.decompress(packed, min(size, _PIECE))
            if not (packed or piece or self._inflater.eof):
                raise EOFError
            size -= len(piece)
            yield piece


def _open_record_stream(file: BinaryIO) -> _Plain:
    head = file.read(_HEADER_SIZE)
    file.seek(0)
    is_zlib = len(head) > 1 and head[0] & 0x8F == 8 and int.from_bytes(head[:2]) % 31 == 0
    # A plain file's first length can spell either format's magic number.
    is_compressed = (head.startswith(b"\x1f\x8b") or is_zlib) and not _is_valid_header(head)
    return _Compressed(file) if is_compressed else _Plain(file)


def _is_valid_header(header: bytes) -> bool:
    return len(header) == _HEADER_SIZE and _checksum(header[:8]) == header[8:]


def _payload_size(header: bytes) -> int:
    if len(header) < _HEADER_SIZE:
        raise EOFError
    if not _is_valid_header(header):
        raise _Fault("its length has a bad checksum. The file is damaged, or is not a TFRecord")
    size = int.from_bytes(header[:8], "little")
    if size > LARGEST_RECORD:
        raise _Fault(
            f"it claims {size} bytes, over the limit of {LARGEST_RECORD >> 20} MiB a record. "
            "Save smaller batches"
        )
    return size


def _read_checked_payload(stream: _Plain, size: int) -> bytes:
    payload, checksum = stream.read(size), stream.read(_CHECKSUM_SIZE)
    if len(checksum) < _CHECKSUM_SIZE:
        raise EOFError
    if checksum != _checksum(payload):
        raise _Fault("its data has a bad checksum. The file is damaged: write or copy it again")
    return payload


def _checksum(content: bytes) -> bytes:
    """TensorFlow's masked CRC-32C of `content`: rotated, then offset by a constant."""
    crc: int = google_crc32c.value(content)
    return (((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF).to_bytes(4, "little")
