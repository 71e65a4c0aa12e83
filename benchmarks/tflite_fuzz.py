"""Fuzzes the .tflite reader. Any error but ours, a hang, or runaway memory ends the run.

pip install atheris; python benchmarks/tflite_fuzz.py --seconds 60
"""

import argparse
import random
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parents[1]))

with atheris.instrument_imports(include=["eightfold.backends.litert"]):
    from eightfold.backends.litert.lifting import lift
    from eightfold.backends.litert.parsing import parse
    from eightfold.errors import EightfoldError
    from eightfold.graph.storage import to_proto
    from tests.frontends.tflite.nets import Net, classifier
    from tests.frontends.tflite.test_operators import CASES

EDGES = (0, 1, 2, 3, 4, 5, 7, 9, 127, -1, -2, 2**16, 2**31 - 1, -(2**31))


def write_seeds(corpus: Path) -> None:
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


def read(content: bytes) -> None:
    with suppress(EightfoldError):
        to_proto(lift(parse(content)))


def fuzz(scratch: Path, seconds: int) -> None:
    write_seeds(scratch / "corpus")
    limits = [f"-max_total_time={seconds}", "-timeout=5", "-rss_limit_mb=1024", "-seed=1"]
    arguments = [sys.argv[0], str(scratch / "corpus"), *limits, "-print_final_stats=1"]
    atheris.Setup(arguments, read, custom_mutator=mutate)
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
