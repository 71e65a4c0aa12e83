"""Fuzzes the TFRecord reader. Any error but ours, a hang, or runaway memory ends the run.

pip install atheris; python benchmarks/tfrecord_fuzz.py --seconds 60
"""

import argparse
import gzip
import io
import subprocess
import sys
import tempfile
import zlib
from contextlib import suppress
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["eightfold"]):
    from eightfold.data.representative import StoredSamples
    from eightfold.data.tfrecord import read_records, write_record
    from eightfold.errors import EightfoldError

GOLDEN = Path(__file__).parents[1] / "tests" / "golden" / "tfrecord"


def as_record(payload: bytes) -> bytes:
    """A fuzzer cannot guess checksums, so its bytes also go in with good ones around them."""
    write_record(file := io.BytesIO(), payload)
    return file.getvalue()


# An input's first byte chooses how the rest becomes a file.
WRAPPERS = (bytes, as_record, gzip.compress, lambda payload: zlib.compress(as_record(payload)))


def write_seeds(corpus: Path) -> None:
    corpus.mkdir()
    for file in GOLDEN.glob("*.tfrecord"):
        payload = next((record.payload for record in read_records(file)), b"")
        for choice, content in enumerate([file.read_bytes(), payload] * 2):
            (corpus / f"{file.stem}{choice}").write_bytes(bytes([choice]) + content)


def fuzz(scratch: Path, seconds: int) -> None:
    path = scratch / "fuzzed.tfrecord"

    def read(content: bytes) -> None:
        path.write_bytes(WRAPPERS[sum(content[:1]) % len(WRAPPERS)](content[1:]))
        with suppress(EightfoldError):
            len(StoredSamples(path))
        with suppress(EightfoldError):
            for _ in StoredSamples(path):
                pass

    write_seeds(scratch / "corpus")
    limits = [f"-max_total_time={seconds}", "-timeout=5", "-rss_limit_mb=512", "-seed=1"]
    atheris.Setup([sys.argv[0], str(scratch / "corpus"), *limits, "-print_final_stats=1"], read)
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.scratch:
        fuzz(options.scratch, options.seconds)
    # The fuzzer ends its process without unwinding, so a parent owns the scratch folder.
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(subprocess.call([sys.executable, *sys.argv, "--scratch", scratch]))


if __name__ == "__main__":
    main()
