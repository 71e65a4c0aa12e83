import gzip
import json
import os
import tracemalloc
import zlib
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, strategies as st
from hypothesis.extra import numpy as npst

import eightfold as ef
from eightfold.data import tensor_proto, tfrecord
from tests.support import normal

GOLDEN = Path(__file__).parents[1] / "golden" / "tfrecord"
MANIFEST = json.loads((GOLDEN / "manifest.json").read_text())["files"]
DATASETS = [name for name, file in MANIFEST.items() if "Example" not in file["payload"]]
IMAGES = (GOLDEN / "float32_images.tfrecord").read_bytes()
RECORD_SIZE = len(IMAGES) // 4
NUMERIC_TYPES = [*"?bBhHiIlLefdFD", ml_dtypes.bfloat16]


def load(path):
    return ef.TfRecordRepresentativeDatasetLoader({"key": path}).load()["key"]


def save(path, samples):
    return ef.TfRecordRepresentativeDatasetSaver({"key": path}).save({"key": samples})["key"]


def assert_same(found, expected):
    assert len(found) == len(expected)
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.keys() == theirs.keys()
        for name, array in theirs.items():
            assert (ours[name].dtype, ours[name].shape) == (array.dtype, array.shape)
            content = np.ndarray.tolist if array.dtype.hasobject else np.ndarray.tobytes
            assert content(ours[name]) == content(array)


def write_payload(path, payload):
    with path.open("wb") as file:
        tfrecord.write_record(file, payload)
    return path


def write_tensor(path, shape, dtype=1, **values):
    tensor = {"dtype": dtype, "tensor_shape": {"dim": [{"size": n} for n in shape]}, **values}
    sample = tensor_proto._Sample(inputs=[{"name": "x", "tensor": tensor}])
    return write_payload(path, sample.SerializeToString())


def header_claiming(size):
    length = size.to_bytes(8, "little")
    return length + tfrecord._checksum(length)


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("records") / "données de test.tfrecord"


@pytest.mark.parametrize("name", DATASETS)
def test_every_golden_dataset_is_read_exactly(name):
    samples, described = load(GOLDEN / name), MANIFEST[name]
    assert len(samples) == len(list(samples)) == described["num_records"]
    with np.load(GOLDEN / described["expected"]) as expected:
        found = {f"{n}/{key}": x for n, sample in enumerate(samples) for key, x in sample.items()}
        assert found.keys() == set(expected)
        for key, array in found.items():
            number, input_name = key.split("/", 1)
            dtype = described["samples"][int(number)][input_name]["dtype"]
            assert array.dtype.name == dtype.replace("string", "object")
            np.testing.assert_array_equal(
                array.astype(expected[key].dtype), expected[key], strict=True
            )


@pytest.mark.parametrize("name", [n for n in DATASETS if "Saver" in MANIFEST[n]["writer"]])
def test_we_write_tensorflows_bytes_but_for_the_order_of_inputs(name, tmp_path):
    def tensors(path):
        samples = (tensor_proto._Sample.FromString(r.payload) for r in tfrecord.read_records(path))
        return [{i.name: i.tensor.SerializeToString() for i in s.inputs} for s in samples]

    save(tmp_path / name, load(GOLDEN / name))
    assert tensors(tmp_path / name) == tensors(GOLDEN / name)
    if name == "float32_images.tfrecord":
        assert (tmp_path / name).read_bytes() == IMAGES


shapes = npst.array_shapes(min_dims=0, min_side=0, max_side=3)
numbers = st.sampled_from(NUMERIC_TYPES[:-1]).flatmap(
    lambda code: npst.arrays(
        code, shapes, elements=npst.from_dtype(np.dtype(code), allow_nan=False)
    )
)
texts = npst.arrays(object, shapes, elements=st.binary(max_size=5))
datasets = st.lists(st.dictionaries(st.text(max_size=4), numbers | texts, max_size=3), max_size=3)


@given(datasets, st.sampled_from([bytes, gzip.compress, zlib.compress]))
def test_any_dataset_comes_back_as_it_was(scratch, samples, compress):
    save(scratch, iter(samples))
    scratch.write_bytes(compress(scratch.read_bytes()))
    assert_same(load(scratch), samples)


@given(st.integers(0, len(IMAGES) - 1), st.integers(1, 255))
def test_any_changed_byte_is_found_and_placed(scratch, at, flip):
    scratch.write_bytes(IMAGES[:at] + bytes([IMAGES[at] ^ flip]) + IMAGES[at + 1 :])
    place = f"record {at // RECORD_SIZE} at byte offset {at - at % RECORD_SIZE}"
    with pytest.raises(ef.EightfoldError, match=f"{place}: .* bad checksum"):
        list(iter(load(scratch)))


@given(st.integers(1, len(IMAGES) - 1).filter(lambda size: size % RECORD_SIZE))
def test_any_cut_is_found_and_placed(scratch, size):
    scratch.write_bytes(IMAGES[:size])
    place = f"record {size // RECORD_SIZE} at byte offset {size - size % RECORD_SIZE}"
    with pytest.raises(ef.EightfoldError, match=f"{place}: the file is cut off"):
        list(load(scratch))


@given(st.sampled_from([gzip.compress, zlib.compress]), st.integers(1, 2900))
def test_any_cut_of_a_compressed_file_is_found(scratch, compress, missing):
    scratch.write_bytes(compress(IMAGES)[:-missing])
    with pytest.raises(ef.EightfoldError, match=r"record \d at .* cut off"):
        list(iter(load(scratch)))


@given(st.sampled_from(["scalars", "dtypes_extra", "repeat_last"]), st.randoms())
def test_a_changed_payload_gives_arrays_or_our_error(name, random):
    payload = bytearray(next(tfrecord.read_records(GOLDEN / f"{name}.tfrecord")).payload)
    for _ in range(2):
        payload[random.randrange(len(payload))] = random.randrange(256)
    try:
        sample = tensor_proto.decode_sample(bytes(payload), "here")
    except ef.EightfoldError as error:
        assert str(error).startswith("here")
    else:
        assert all(isinstance(array, np.ndarray) for array in sample.values())


def test_the_loader_is_lazy_and_can_be_indexed(scratch):
    scratch.write_bytes(IMAGES[:-1] + b"?")
    samples, expected = load(scratch), list(load(GOLDEN / "gzip_images.tfrecord"))
    assert_same(
        [next(iter(samples)), samples[-2], *samples[1::-1]], [expected[i] for i in (0, 2, 1, 0)]
    )
    assert samples[0]["image"].flags.writeable


def test_joined_gzip_files_are_read_to_the_end(scratch):
    scratch.write_bytes(gzip.compress(IMAGES[:1000]) + gzip.compress(IMAGES[1000:]))
    assert_same(load(scratch), list(load(GOLDEN / "float32_images.tfrecord")))


@pytest.mark.parametrize("magic", [b"\x1f\x8b", b"\x78\x9c"])
def test_a_length_that_spells_a_compression_header_is_a_length(scratch, magic):
    size = int.from_bytes(magic, "little")
    assert len(next(tfrecord.read_records(write_payload(scratch, bytes(size)))).payload) == size


@pytest.mark.parametrize("name", sorted(MANIFEST.keys() - DATASETS))
def test_a_file_of_examples_is_refused_by_name(name):
    with pytest.raises(ef.EightfoldError, match=r"record 0 .* is a tf\.train\.Example"):
        list(load(GOLDEN / name))


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
@pytest.mark.parametrize(("size", "message"), [(1 << 60, "limit of 512 MiB"), (1 << 28, "cut off")])
def test_a_length_is_checked_before_memory_is_taken(scratch, compress, size, message):
    scratch.write_bytes(compress(header_claiming(size) + bytes(100)))
    tracemalloc.start()
    with pytest.raises(ef.EightfoldError, match=message):
        next(iter(load(scratch)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4 << 20


def test_a_file_that_unpacks_beyond_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(tfrecord, "LARGEST_UNPACKED", 2 * RECORD_SIZE)
    with pytest.raises(ef.EightfoldError, match=r"record 2 .* unpacks to over"):
        list(load(GOLDEN / "gzip_images.tfrecord"))


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        ({"shape": [1 << 20, 1 << 20], "float_val": [1]}, "needs over 64 MiB"),
        ({"shape": [0, 1 << 62, 1 << 62]}, "Save it again"),
        ({"shape": [-1, 2]}, "unknown size"),
        ({"shape": [1] * 33}, "over 32 axes"),
        ({"shape": [2], "tensor_content": bytes(7)}, "7 bytes are not a float32 tensor"),
        ({"shape": [2], "dtype": 7, "tensor_content": bytes(16)}, "16 bytes are not"),
        ({"shape": [2], "float_val": [1, 2, 3]}, "3 values are too many"),
        ({"shape": [1], "dtype": 4, "int_val": [300]}, "300 out of bounds"),
        ({"shape": [1], "dtype": 21}, "type number 21"),
    ],
)
def test_a_bad_tensor_is_refused_by_record_and_input(scratch, tensor, message):
    with pytest.raises(ef.EightfoldError, match=f"record 0 .* input 'x': .*{message}"):
        list(load(write_tensor(scratch, **tensor)))


def test_python_values_are_stored_as_tensorflow_stores_them(scratch):
    given = {
        "f": [[1.5, 2]],
        "i": 3,
        "big": [1 << 40],
        "b": True,
        "s": ["é"],
        "kept": np.float64(1),
    }
    given |= {"arrays": [np.ones(2)], "swapped": np.arange(4, dtype=">i2")[::2]}
    expected = {"f": np.float32([[1.5, 2]]), "i": np.int32(3), "big": np.int64([1 << 40])}
    expected |= {"b": np.True_, "s": np.array(["é".encode()], object), "kept": np.float64(1)}
    expected |= {"arrays": np.ones((1, 2)), "swapped": np.int16([0, 2])}
    stored = load(save(scratch, lambda: [given]))
    assert_same(stored, [{name: np.asarray(value) for name, value in expected.items()}])


@pytest.mark.keras
def test_the_backends_tensors_are_saved(scratch):
    import keras

    x = normal(2, 3)
    assert_same(load(save(scratch, [{"x": keras.ops.convert_to_tensor(x)}])), [{"x": x}])


def failing_samples():
    yield {"x": normal(2)}
    raise KeyboardInterrupt


def unreadable_samples():
    yield {"x": np.load("no such sample.npy")}


@pytest.mark.parametrize(
    ("second", "error", "message"),
    [
        ({"unknown": []}, ValueError, "'unknown' is not in path_map"),
        ({"b": failing_samples()}, KeyboardInterrupt, None),
        ({"b": unreadable_samples()}, ef.EightfoldError, "'b' cannot be read.*no such sample"),
        ({"b": [{"x": 1}, [1]]}, ef.EightfoldError, "Sample 1 of 'b' must be a dict"),
        ({"b": {"x": normal(2)}}, ef.EightfoldError, "list or a generator of dicts"),
        ({"b": [{"x": None}]}, ef.EightfoldError, "Sample 0 of 'b', input 'x' holds object"),
        ({"b": [{"y": 1}]}, KeyError, "^Sample 0 of 'b' has the inputs 'y', but 'x'"),
    ],
)
def test_a_failure_leaves_every_old_file_whole_and_no_other(second, error, message, tmp_path):
    (tmp_path / "a").write_text("old")
    paths = {"a": tmp_path / "a", "b": tmp_path / "b"}
    saver = ef.TfRecordRepresentativeDatasetSaver(paths, {"a": ["x"], "b": {"x"}})
    with pytest.raises(error, match=message):
        saver.save({"a": [{"x": 1}], **second})
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("a", "old")]


def test_bad_paths_are_refused(tmp_path):
    Saver = ef.TfRecordRepresentativeDatasetSaver
    for attempt, message in [
        (lambda: save(tmp_path / "no" / "file", []), "does not exist"),
        (
            lambda: Saver({"a": tmp_path / "f", "b": tmp_path / "f"}).save({"a": [], "b": []}),
            "share",
        ),
        (lambda: Saver({"a": "f"}, {"b": ["x"]}), "Give both the same"),
        (lambda: Saver("f"), "dict by signature"),
        (lambda: load(tmp_path / "none"), "does not exist"),
        (lambda: load(ef.RepresentativeDatasetFile()), "Expected the path"),
    ]:
        with pytest.raises(ef.EightfoldError, match=message):
            attempt()


@pytest.mark.extras
def test_tensorflow_reads_what_we_write_and_we_read_its_files(tmp_path):
    from tensorflow.compiler.mlir.quantization.tensorflow import quantization_options_pb2
    from tensorflow.compiler.mlir.quantization.tensorflow.python import representative_dataset

    samples = [
        {
            np.dtype(t).name: np.arange(np.prod(shape)).reshape(shape).astype(t)
            for t in NUMERIC_TYPES
        }
        | {"text": np.full(shape, b"word", object)}
        for shape in [(1,), (2, 3), (0, 2)]
    ]
    path = os.fspath(save(tmp_path / "ours", samples))
    files = {"key": quantization_options_pb2.RepresentativeDatasetFile(tfrecord_file_path=path)}
    assert_same(
        representative_dataset.TfRecordRepresentativeDatasetLoader(files).load()["key"], samples
    )
    saver = representative_dataset.TfRecordRepresentativeDatasetSaver({"key": str(tmp_path / "tf")})
    assert_same(load(saver.save({"key": samples})["key"]), samples)
