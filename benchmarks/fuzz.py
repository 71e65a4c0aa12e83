"""Damages a small file of each format that Eightfold reads, and uses it as a user would.

A use may succeed, since some damage leaves a valid file. Otherwise it must end in an error of ours
that names the file. A crash, a hang, runaway memory or any other error is a fault.
"""

import argparse
import faulthandler
import gzip
import logging
import random
import resource
import shutil
import subprocess
import sys
import tempfile
import traceback
import warnings
from collections import Counter
from pathlib import Path

import numpy as np
import onnx
from PIL import Image

import eightfold as ef
from tests.support import model_from, normal

SECONDS, MEMORY = 30, 4 << 30
EDGES = (0, 1, 2, 3, 4, 5, 7, 9, 127, -1, -2, 2**16, 2**31 - 1, -(2**31))
X = normal(4, 3, 6, 6)
# So few weights that most of the file's bytes are its structure.
NETWORK = model_from(
    """net (float[N, 3, 6, 6] x) => (float[N, 2] y) {
        conv = Conv<pads = [1, 1, 1, 1], strides = [1, 1], group = 1, dilations = [1, 1]>(x, w, b)
        norm = BatchNormalization(conv, one, b, b, one)
        relu = Relu(norm)
        pool = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(relu)
        join = Concat<axis = 1>(pool, pool)
        turn = Transpose<perm = [0, 1, 3, 2]>(join)
        mean = ReduceMean<axes = [2, 3]>(turn)
        flat = Reshape(mean, shape)
        y = Gemm<transB = 1>(flat, v, b)
    }""",
    w=(2, 3, 3, 3),
    b=(2,),
    one=np.ones(2, "f"),
    shape=np.array([-1, 4]),
    v=(2, 4),
)


def write_external(path):
    model = onnx.load_from_string(NETWORK.SerializeToString())
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=20)


def write_tflite(path):
    from tests.frontends.tflite.nets import classifier

    net, result = classifier()
    path.write_bytes(net.content(result))


def write_keras(path):
    import keras

    layers = [keras.layers.Flatten(), keras.layers.Dense(2, "relu")]
    keras.Sequential([keras.Input(X.shape[1:]), *layers]).save(path)


def write_saved_model(path):
    import tensorflow as tf

    net = tf.Module()
    net.kernel = tf.Variable(normal(6, 2))
    spec = tf.TensorSpec((None, *X.shape[1:]))
    net.serve = tf.function(lambda x: {"y": tf.nn.relu(x @ net.kernel)}, input_signature=[spec])
    tf.saved_model.save(net, str(path), net.serve)


def write_paddle(path):
    import paddle

    spec = paddle.static.InputSpec([None, *X.shape[1:]], "float32", "x")
    paddle.jit.save(paddle.nn.Conv2D(3, 2, 1), str(path / "model"), [spec])


def write_tfrecord(path):
    ef.TfRecordRepresentativeDatasetSaver({"": path}).save({"": [{"x": X[:1]}, {"x": X[1:2]}]})


def write_gzip(path):
    write_tfrecord(path)
    path.write_bytes(gzip.compress(path.read_bytes(), mtime=0))


def write_photos(path):
    path.mkdir()
    pixels = np.random.default_rng(0).integers(0, 256, (6, 6, 3), np.uint8)
    for suffix in ("bmp", "gif", "jpg", "png", "tiff", "webp"):
        Image.fromarray(pixels).save(path / f"photo.{suffix}")


def write_config(path):
    config = ef.QuantConfig(activation=ef.quanters.Percentile(99.9), effort="fast")
    config.add_name_config("conv", activation=ef.quanters.MinMax(), weight=ef.quanters.MinMax())
    config.save(path)


def as_model(path):
    ef.quantize(path, X)


def as_data(data):
    ef.quantize(NETWORK, data, effort="fast")


def as_result(path):
    ef.verify(NETWORK, path, X)


def as_tflite(path):
    ef.quantize(path, config=ef.QuantConfig(activation=ef.quanters.Dynamic(), target="litert"))


FORMATS = {
    "float.onnx": (lambda path: onnx.save(NETWORK, path), as_model),
    "external.onnx": (write_external, as_model),
    "int8.onnx": (lambda path: ef.quantize(NETWORK, X).save(path), as_result),
    "float.tflite": (write_tflite, as_tflite),
    "int8.tflite": (lambda path: ef.quantize(NETWORK, X, target="litert").save(path), as_result),
    "model.keras": (write_keras, as_model),
    "model.h5": (write_keras, as_model),
    "saved_model": (write_saved_model, as_model),
    "paddle": (write_paddle, as_model),
    "samples.npy": (lambda path: np.save(path, X[:2]), as_data),
    "samples.npz": (lambda path: np.savez(path, x=X[:2], labels=[0, 1]), as_data),
    "packed.npz": (lambda path: np.savez_compressed(path, x=X[:2].round()), as_data),
    "samples.tfrecord": (write_tfrecord, as_data),
    "samples.tfrecord.gz": (write_gzip, as_data),
    "photos": (write_photos, lambda path: as_data(ef.PhotoFolder(path, std=255))),
    "statistics.npz": (
        lambda path: ef.collect_statistics(NETWORK, X).save(path),
        lambda path: ef.quantize(NETWORK, statistics=path),
    ),
    "config.toml": (write_config, ef.QuantConfig.load),
    "plan.json": (lambda path: ef.quantize(NETWORK, X).plan.save(path), ef.Plan.load),
}
"""By the name of a file or a folder: how to write it, and how to use it."""


def damaged(content: bytes, draw: random.Random) -> bytes:
    """Inserting a byte breaks every offset after it, so most changes only overwrite."""
    changed, way = bytearray(content), draw.random()
    if way < 0.1:
        return content[: draw.randrange(len(content))]
    for _ in range(draw.choice((1, 1, 2, 3))):
        at = draw.randrange(len(content))
        if way < 0.45:
            changed[at] ^= 1 << draw.randrange(8)
        elif way < 0.8:
            changed[at] = draw.choice(EDGES) % 256
        else:
            at -= at % 4
            changed[at : at + 4] = draw.choice(EDGES).to_bytes(4, "little", signed=True)
    return bytes(changed)


def outcome(name: str, path: Path) -> str:
    try:
        FORMATS[name][1](path)
    except ef.EightfoldError as error:
        return "refused" if str(path.parent) in str(error) else f"UNNAMED {str(error)[:150]!r}"
    except Exception as error:
        place = traceback.extract_tb(error.__traceback__)[-1]
        return f"FOREIGN {error!r:.150} at {place.filename}:{place.lineno}"
    return "used"


def work(name: str, scratch: Path, cases: range) -> None:
    """Prints each case's outcome. The parent sees a crash or a hang by the one that is missing."""
    warnings.simplefilter("ignore")
    logging.disable()
    if not (whole := scratch / "whole").exists():
        whole.mkdir()
        FORMATS[name][0](whole / name)
        assert outcome(name, whole / name) == "used"
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    for case in cases:
        folder, draw = shutil.copytree(whole, scratch / str(case)), random.Random(case)
        file = draw.choice(sorted(x for x in folder.rglob("*") if x.is_file()))
        file.write_bytes(damaged(file.read_bytes(), draw))
        faulthandler.dump_traceback_later(SECONDS, exit=True)
        print("outcome:", outcome(name, folder / name), flush=True)
        faulthandler.cancel_dump_traceback_later()
        shutil.rmtree(folder)


def fuzz(name: str, cases: range) -> list[str]:
    outcomes: list[str] = []
    with tempfile.TemporaryDirectory() as scratch:
        while len(outcomes) < len(cases):
            rest = cases[len(outcomes) :]
            command = [sys.executable, "-X", "faulthandler", "-m", "benchmarks.fuzz", name]
            command += [f"--first={rest.start}", f"--cases={len(rest)}", f"--scratch={scratch}"]
            done = subprocess.run(command, capture_output=True, text=True, errors="replace")
            lines = done.stdout.splitlines()
            outcomes += [x.removeprefix("outcome: ") for x in lines if x.startswith("outcome: ")]
            if len(outcomes) < len(cases):
                if not Path(scratch, str(cases[len(outcomes)])).exists():
                    sys.exit(f"The whole {name} cannot be written or used:\n{done.stderr}")
                frames = [x.strip() for x in done.stderr.splitlines() if x.startswith("  File")]
                outcomes.append(f"ENDED with status {done.returncode} in {frames[:2]}")
    return outcomes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", help=f"by default all of: {' '.join(FORMATS)}")
    parser.add_argument("--cases", type=int, default=500)
    parser.add_argument("--first", type=int, default=0, help="the seed of the first case")
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    cases = range(options.first, options.first + options.cases)
    if options.scratch:
        return work(options.formats[0], options.scratch, cases)
    faults = 0
    for name in options.formats or FORMATS:
        outcomes = fuzz(name, cases)
        print(name, dict(Counter(x.split()[0] for x in outcomes)), flush=True)
        for case, text in zip(cases, outcomes, strict=True):
            if text not in ("used", "refused"):
                print(f"  case {case}: {text}")
                faults += 1
    sys.exit(faults > 0)


if __name__ == "__main__":
    main()
