"""Reading a TFRecord of photos into a list, against TensorFlow's own loader.

python benchmarks/tfrecord_speed.py --data FOLDER
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path

import samples
from tensorflow.compiler.mlir.quantization.tensorflow import quantization_options_pb2
from tensorflow.compiler.mlir.quantization.tensorflow.python import representative_dataset

import eightfold as ef


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--photos", type=int, default=500)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    images, _ = samples.photos(options.data, "test", "resnet18", options.photos)
    seconds = {ef: [], representative_dataset: []}
    with tempfile.TemporaryDirectory() as scratch:
        path = str(Path(scratch, "photos.tfrecord"))
        saver = ef.TfRecordRepresentativeDatasetSaver({"key": path})
        saver.save({"key": ({"input": image[None]} for image in images)})
        files = {"key": quantization_options_pb2.RepresentativeDatasetFile(tfrecord_file_path=path)}
        for _ in range(options.rounds):
            for toolkit, times in seconds.items():
                start = time.perf_counter()
                read = list(toolkit.TfRecordRepresentativeDatasetLoader(files).load()["key"])
                times.append(time.perf_counter() - start)
                assert len(read) == len(images) and (read[-1]["input"] == images[-1]).all()
                del read
    ours, theirs = map(statistics.median, seconds.values())
    print(f"Eightfold {ours:.3f} s, TensorFlow {theirs:.3f} s: {ours / theirs:.2f} of its time")


if __name__ == "__main__":
    main()
