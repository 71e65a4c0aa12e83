"""Every way of giving the same samples must give the same batches, and the same file."""

import gzip
import pickle
import zlib

import numpy as np
import pytest
from onnxruntime.quantization import CalibrationDataReader

import eightfold as ef
from eightfold.data import Dataset, InputSpec
from tests.support import Graph, model_from, normal, run

X, B = normal(10, 8), normal(10, 8, seed=1, scale=1000)
ONE = model_from("m (float[N, 8] x) => (float[N, 4] y) { y = MatMul(x, w) }", w=(8, 4))
TWO = model_from(
    """m (float[N, 8] x, float[N, 8] b) => (float[N, 4] y, float[N, 4] z) {
        y = MatMul(x, w)
        z = MatMul(b, v)
    }""",
    w=(8, 4),
    v=(8, 4),
)
LABELS = run(ONE, X).argmax(axis=1)
CUTS = [slice(0, 3), slice(3, 4), slice(4, 10)]
FAST = ef.QuantConfig(effort="fast")


def specs(*names):
    return [InputSpec(name, np.dtype("f"), (None, 8)) for name in names]


def read(data, *names):
    """All the samples by input, and the labels, which a second pass must repeat."""
    dataset = Dataset(data, specs(*names))
    first, second = list(dataset), list(dataset)
    assert [batch.size for batch in first] == [batch.size for batch in second]
    labels = [batch.labels for batch in second if batch.labels is not None]
    columns = [np.concatenate([batch.feeds[name] for batch in second]) for name in names]
    return *columns, np.concatenate(labels) if labels else None


class Reader(CalibrationDataReader):
    def __init__(self):
        self.batches = ({"x": X[cut]} for cut in CUTS)

    def get_next(self):
        return next(self.batches, None)


class Indexed:
    def __len__(self):
        return len(X)

    def __getitem__(self, index):
        return X[index], int(LABELS[index])


def npy(path, array):
    path.parent.mkdir(exist_ok=True)
    with path.open("wb") as file:
        np.save(file, array)
    return path


def npz(folder, *unnamed, write=np.savez, **arrays):
    write(folder / "données 1.npz", *unnamed, **arrays)
    return folder / "données 1.npz"


def saved(path, rows=slice(None), compress=bytes, **columns):
    columns = {name: column[rows] for name, column in (columns or {"x": X}).items()}
    samples = (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))
    files = ef.TfRecordRepresentativeDatasetSaver({"key": path}).save({"key": samples})
    path.write_bytes(compress(path.read_bytes()))
    return files


def loader(folder):
    return ef.TfRecordRepresentativeDatasetLoader(saved(folder / "samples"))


def mixed_folder(folder):
    npy(folder / "0.NPY", X[0])
    npy(folder / "1" / "batch.npy", X[1:4])
    np.savez(folder / "2.npz", x=X[4:7])
    saved(folder / "3-00000-of-00001", slice(7, None))
    for stray in (".DS_Store", "._0.npy", "README.md", "preview.png"):
        (folder / stray).write_text("not samples")
    return folder


def columns_folder(folder, **arrays):
    for name, array in arrays.items():
        npy(folder / f"{name}.npy", array)
    return folder


UNLABELLED = {
    "array": lambda _: X,
    "float64": lambda _: X.astype(float),
    "big-endian Fortran order": lambda _: np.asfortranarray(X, ">f4"),
    "stacked batches": lambda _: X.reshape(5, 2, 8),
    "dict": lambda _: {"x": X},
    "dict of lists": lambda _: {"x": X.tolist()},
    "no labels": lambda _: (X, None),
    "list of batches": lambda _: [X[cut] for cut in CUTS],
    "tuple of batches": lambda _: tuple(X[cut] for cut in CUTS),
    "tuple of two dicts": lambda _: ({"x": X[:4]}, {"x": X[4:]}),
    "list of samples": lambda _: list(X),
    "lists of numbers": lambda _: X.tolist(),
    "batches of lists": lambda _: [X[at : at + 2].tolist() for at in range(0, 10, 2)],
    "generator": lambda _: (X[cut] for cut in CUTS),
    "generator of dicts": lambda _: ({"x": sample} for sample in X),
    "generator with empty batches": lambda _: iter([X[:0], (X, None), X[:0]]),
    "TFLite's function": lambda _: lambda: ([sample[None]] for sample in X),
    "function of an array": lambda _: lambda: X,
    "CalibrationDataReader": lambda _: Reader(),
    "npy": lambda folder: str(npy(folder / "x.npy", X)),
    "npz": lambda folder: npz(folder, x=X),
    "npz without names": lambda folder: npz(folder, X, write=np.savez_compressed),
    "npz in Fortran order": lambda folder: npz(folder, images=np.asfortranarray(X)),
    "saver's result": lambda folder: saved(folder / "a.tfrecord"),
    "dataset file": lambda folder: saved(folder / "a.tfrecord.gz", compress=gzip.compress)["key"],
    "unnamed TFRecord": lambda folder: saved(folder / "a.bin", compress=zlib.compress)["key"],
    "loader": loader,
    "loader's result": lambda folder: loader(folder).load(),
    "loader's samples": lambda folder: loader(folder).load()["key"],
    "list of files": lambda folder: [saved(folder / str(cut), cut)["key"] for cut in CUTS],
    "folder": mixed_folder,
}
LABELLED = {
    "tuple": lambda _: (X, LABELS),
    "dicts": lambda _: ({"x": X}, {"y": LABELS}),
    "lists": lambda _: (list(X), LABELS.tolist()),
    "labels by name": lambda _: {"x": X, "labels": LABELS},
    "pairs": lambda _: ((X[cut], LABELS[cut]) for cut in CUTS),
    "PyTorch's pairs": lambda _: [[X[cut], LABELS[cut]] for cut in CUTS],
    "nested pairs": lambda _: (({"x": X[cut]}, {"y": LABELS[cut]}) for cut in CUTS),
    "single samples": lambda _: zip(X, LABELS, strict=True),
    "indexed": lambda _: Indexed(),
    "npz": lambda folder: npz(folder, x=X, y=LABELS),
    "open npz": lambda folder: np.load(npz(folder, X, LABELS)),
    "TFRecord": lambda folder: saved(folder / "a", x=X, label=LABELS),
    "folder of columns": lambda folder: columns_folder(folder, x=X, labels=LABELS),
}
TWO_INPUTS = {
    "dict in another order": lambda _: {"b": B, "x": X},
    "labelled dict": lambda _: ({"b": B, "x": X}, LABELS),
    "sequences": lambda _: [(X[cut], B[cut]) for cut in CUTS],
    "sequences with labels": lambda _: ([X[cut], B[cut], LABELS[cut]] for cut in CUTS),
    "Keras's nesting": lambda _: (((X[cut], B[cut]), LABELS[cut], LABELS[cut]) for cut in CUTS),
    "npz": lambda folder: npz(folder, b=B, x=X, labels=LABELS),
    "TFRecord": lambda folder: saved(folder / "a", b=B, x=X),
    "folder of columns": lambda folder: columns_folder(folder, b=B, x=X),
}


@pytest.fixture(scope="module")
def reference():
    return ef.quantize(ONE, X, config=FAST)


@pytest.mark.parametrize("kind", UNLABELLED)
def test_samples(kind, reference, tmp_path):
    x, labels = read(UNLABELLED[kind](tmp_path), "x")
    np.testing.assert_array_equal(x, X, strict=True)
    assert labels is None
    assert ef.quantize(ONE, UNLABELLED[kind](tmp_path), config=FAST).model == reference.model


@pytest.mark.parametrize("kind", LABELLED)
def test_labelled_samples(kind, tmp_path):
    x, labels = read(LABELLED[kind](tmp_path), "x")
    np.testing.assert_array_equal(x, X)
    np.testing.assert_array_equal(labels, LABELS)


def test_verify_reads_a_one_shot_generator_with_labels(reference):
    verification = ef.verify(ONE, reference, LABELLED["pairs"](None))
    assert (verification.samples, verification.float_accuracy) == (10, 1)


@pytest.mark.parametrize("effort", ["default", "high"])
def test_a_one_shot_generator_serves_several_passes(effort):
    batches = [X[cut] for cut in CUTS]
    expected = ef.quantize(ONE, batches, effort=effort)
    assert ef.quantize(ONE, iter(batches), effort=effort).model == expected.model


@pytest.mark.parametrize("kind", TWO_INPUTS)
def test_inputs_bind_by_name_or_in_the_models_order(kind, tmp_path):
    graph = Graph(ef.quantize(TWO, TWO_INPUTS[kind](tmp_path), config=FAST))
    assert graph.scale("y") == pytest.approx(np.ptp(X) / 255)
    assert graph.scale("z") == pytest.approx(np.ptp(B) / 255)


@pytest.mark.parametrize("data", [[X, B], (X, B), ([X, B], LABELS), X, lambda: [X, B]])
def test_arrays_without_names_are_ambiguous_for_two_inputs(data):
    with pytest.raises(ef.EightfoldError, match=r"ambiguous.*dict.*'x', 'b'"):
        ef.quantize(TWO, data)


def test_a_reader_that_can_rewind_serves_twice():
    class Rewinding(Reader):
        rewind = Reader.__init__

    reader = Rewinding()
    assert len(read(reader, "x")[0]) == len(read(reader, "x")[0]) == 10


def test_a_generator_that_failed_does_not_pass_for_a_short_one():
    dataset = Dataset((X / (1 // n) for n in (1, 0)), specs("x"))
    with pytest.raises(ZeroDivisionError):
        list(dataset)
    with pytest.raises(ef.EightfoldError, match="failed at batch 1"):
        list(dataset)


def written(path, content):
    path.write_bytes(content)
    return path


def cut_off(path):
    return written(path, path.read_bytes()[:-30])


def with_nan(folder):
    npy(folder / "a.npy", X)
    return npy(folder / "b.npy", X * np.where(np.arange(10) == 2, np.nan, 1)[:, None]).parent


OBJECTS = np.array([{"x": 1}], object)
LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"
BAD = [
    ("no samples", lambda _: []),
    ("no samples", lambda _: X[:0]),
    ("no samples", lambda _: iter(())),
    ("no samples", lambda f: npy(f / "x.npy", X[:0])),
    (r"x\.tfrecord holds no samples", lambda f: written(f / "x.tfrecord", b"")),
    ("no samples", lambda f: f),
    ("int is not data", lambda _: 3),
    ("function is not data", lambda _: lambda count: X),
    ("NoneType is not data", lambda _: lambda: None),
    ("Sample 0 lacks the input 'x'", lambda _: {}),
    ("unknown input 'input' and lacks the input 'x'", lambda _: {"input": X}),
    ("unknown input 'extra'. The model's inputs are 'x'", lambda _: {"x": X, "extra": X}),
    (r"1\.npz: Sample 0 has the unknown input 'z'", lambda f: npz(f, z=X)),
    ("different numbers of samples", lambda _: (X, LABELS[:5])),
    ("a batch of 10 has labels of shape", lambda _: [(X, LABELS[:5])]),
    ("Sample 0 has 3 arrays", lambda _: [(X, X, X)]),
    ("Sample 0, input 'x': A list in the data is not an array", lambda _: [[[1, 2], [3]]]),
    ("Batch 0 holds Python objects", lambda _: iter([OBJECTS])),
    (r"b\.npy: Sample 12, input 'x' holds NaN", with_nan),
    ("the signatures 'a', 'b'", lambda f: dict.fromkeys("ab", saved(f / "a")["key"])),
    (r"x\.npy does not exist", lambda f: f / "x.npy"),
    (r"x\.tfrecord does not exist", lambda f: f / "x.tfrecord"),
    (r"x\.npz is empty", lambda f: written(f / "x.npz", b"")),
    ("Git LFS", lambda f: written(f / "x.npy", LFS_POINTER)),
    ("Git LFS", lambda f: written(f / "x.tfrecord", LFS_POINTER)),
    ("not a TFRecord", lambda f: written(f / "x.tfrecord", b"some other kind of file")),
    (r"Cannot read .*x\.npy", lambda f: cut_off(npy(f / "x.npy", X))),
    (r"Cannot read .*1\.npz", lambda f: cut_off(npz(f, x=X))),
    ("never loaded", lambda f: npy(f / "x.npy", OBJECTS)),
    ("never loaded", lambda f: npz(f, x=OBJECTS)),
    ("never loaded", lambda f: written(f / "x.pkl", pickle.dumps(X))),
    ("not a NumPy file", lambda f: written(f / "x.npy", pickle.dumps(X))),
    (r"x\.csv is not a kind of data.*numpy\.savez", lambda f: written(f / "x.csv", b"1,2\n")),
    (r"x\.txt is not a kind of data.*tokenizer", lambda f: written(f / "x.txt", b"a text\n")),
]


@pytest.mark.parametrize(("message", "make"), BAD, ids=[message for message, _ in BAD])
def test_bad_data_is_refused(message, make, tmp_path):
    with pytest.raises(ef.EightfoldError, match=message):
        ef.quantize(ONE, make(tmp_path))


@pytest.mark.keras
def test_a_py_dataset_and_the_backends_tensors():
    import keras

    class Batches(keras.utils.PyDataset):
        def __len__(self):
            return len(CUTS)

        def __getitem__(self, index):
            return X[CUTS[index]], LABELS[CUTS[index]], np.ones(10)[CUTS[index]]

    for data in (Batches(), tuple(map(keras.ops.convert_to_tensor, (X, LABELS)))):
        np.testing.assert_equal(read(data, "x"), (X, LABELS))
    for endless_or_model in (keras.utils.PyDataset(), keras.Sequential([keras.layers.ReLU()])):
        with pytest.raises(ef.EightfoldError, match=r"never ends|Sequential is not data"):
            read(endless_or_model, "x")


@pytest.mark.extras
def test_tf_data():
    import tensorflow as tf

    pairs = tf.data.Dataset.from_tensor_slices((X, LABELS))
    weighted = pairs.map(lambda x, y: (x, y, 1.0)).filter(lambda *_: True).batch(4)
    for data in (pairs, pairs.batch(3), weighted, iter(pairs), pairs.as_numpy_iterator()):
        np.testing.assert_equal(read(data, "x"), (X, LABELS))
    named = tf.data.Dataset.from_tensor_slices(({"b": B, "x": X}, LABELS)).batch(4)
    np.testing.assert_equal(read(named, "x", "b"), (X, B, LABELS))
    with pytest.raises(ef.EightfoldError, match="repeats for ever"):
        read(pairs.repeat(), "x")


@pytest.mark.extras
def test_pytorch():
    import torch
    from torch.utils.data import DataLoader, IterableDataset, TensorDataset

    class Stream(IterableDataset):
        def __iter__(self):
            return iter(pairs)

    tensors = torch.tensor(X, requires_grad=True), torch.tensor(LABELS)
    pairs = TensorDataset(*tensors)
    for data in (
        tensors,
        pairs,
        DataLoader(pairs, 4),
        DataLoader(Stream(), 4),
        iter(DataLoader(pairs)),
    ):
        np.testing.assert_equal(read(data, "x"), (X, LABELS))
    np.testing.assert_allclose(read(tensors[0].bfloat16(), "x")[0], X, rtol=0.01)
