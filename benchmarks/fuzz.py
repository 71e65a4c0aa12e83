"""Fuzzes a reader of files. Any error but ours, a hang, or runaway memory ends the run.

It needs `pip install atheris`.
"""

import argparse
import gzip
import io
import random
import subprocess
import sys
import tempfile
import zlib
from contextlib import suppress
from functools import partial
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["eightfold.backends.litert", "eightfold.data"]):
    from eightfold.backends.litert.lifting import lift
    from eightfold.backends.litert.parsing import parse
    from eightfold.data.representative import StoredSamples
    from eightfold.data.tfrecord import read_records, write_record
    from eightfold.errors import EightfoldError
    from eightfold.graph.storage import to_proto
    from tests.frontends.tflite.nets import Net, classifier
    from tests.frontends.tflite.test_operators import CASES

GOLDEN = Path(__file__).parents[1] / "tests" / "golden" / "tfrecord"
EDGES = (0, 1, 2, 3, 4, 5, 7, 9, 127, -1, -2, 2**16, 2**31 - 1, -(2**31))


def tflite_seeds(corpus: Path) -> None:
    """A small file for each operator, from the tests."""
    corpus.mkdir()
    net, result = classifier()
    (corpus / "classifier").write_bytes(net.content(result))
    for kind, case in CASES.items():
        net = Net(dynamic=(0, 1))
        found = case(net, net.conv(net.x))
        (corpus / kind).write_bytes(net.content(*found if isinstance(found, list) else [found]))


def mutate(content: bytes, longest: int, seed: int) -> bytes:
    """Inserting a byte breaks every offset, so most changes only overwrite a number."""
    draw, changed = random.Random(seed), bytearray(content)
    if len(content) < 16 or draw.random() < 0.1:
        return atheris.Mutate(content, longest)
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(2, len(content) // 4) * 4
        changed[at : at + 4] = draw.choice(EDGES).to_bytes(4, "little", signed=True)
    return bytes(changed)


def read_tflite(content: bytes) -> None:
    with suppress(EightfoldError):
        to_proto(lift(parse(content)))


def as_record(payload: bytes) -> bytes:
    """A fuzzer cannot guess checksums, so its bytes also go in with good ones around them."""
    write_record(file := io.BytesIO(), payload)
    return file.getvalue()


# An input's first byte chooses how the rest becomes a file.
WRAPPERS = (bytes, as_record, gzip.compress, lambda payload: zlib.compress(as_record(payload)))


def tfrecord_seeds(corpus: Path) -> None:
    corpus.mkdir()
    for file in GOLDEN.glob("*.tfrecord"):
        payload = next((record.payload for record in read_records(file)), b"")
        for choice, content in enumerate([file.read_bytes(), payload] * 2):
            (corpus / f"{file.stem}{choice}").write_bytes(bytes([choice]) + content)


def read_tfrecord(path: Path, content: bytes) -> None:
    path.write_bytes(WRAPPERS[sum(content[:1]) % len(WRAPPERS)](content[1:]))
    for read in (len, lambda samples: [None for _ in samples]):
        with suppress(EightfoldError):
            read(StoredSamples(path))


def fuzz(kind: str, scratch: Path, seconds: int) -> None:
    seed, read, options = {
        "tflite": (tflite_seeds, read_tflite, {"custom_mutator": mutate}),
        "tfrecord": (tfrecord_seeds, partial(read_tfrecord, scratch / "fuzzed"), {}),
    }[kind]
    seed(scratch / "corpus")
    limits = [f"-max_total_time={seconds}", "-timeout=5", "-rss_limit_mb=1024", "-seed=1"]
    arguments = [sys.argv[0], str(scratch / "corpus"), *limits, "-print_final_stats=1"]
    atheris.Setup(arguments, read, **options)
    atheris.Fuzz()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["tflite", "tfrecord"])
    parser.add_argument("--seconds", type=int, default=60)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.scratch:
        fuzz(options.kind, options.scratch, options.seconds)
    # The fuzzer ends its process without unwinding, so a parent owns the scratch folder.
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "benchmarks.fuzz", *sys.argv[1:], "--scratch", scratch]
        sys.exit(subprocess.call(command))


if __name__ == "__main__":
    main()
