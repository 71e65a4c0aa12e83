"""The SavedModel that `quantize_saved_model` writes beside its ONNX files."""

import logging
import shutil
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import eightfold as ef
from eightfold.backends.litert.model import LAYERS
from eightfold.compat import tf_quantization as tfq
from eightfold.frontends.saved_model import SavedModel
from tests.support import normal, sqnr
from tests.support.saved_models import converted, float_operators

pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("error:Only the ONNX files")]

IMAGES, IDS = normal(16, 8, 8, 3), np.arange(48).reshape(16, 3)
DATA = {"serving_default": IMAGES, "twin": IMAGES, "embed": {"ids": IDS, "unused": IMAGES}}
WIDE = 16 * 2048


def save(folder, **functions):
    """`functions` are by signature, each with its inputs' specs."""
    import tensorflow as tf

    net = tf.Module()
    net.kept = tf.Variable(0.0)
    traced = {key: tf.function(f).get_concrete_function(*x) for key, (f, *x) in functions.items()}
    tf.saved_model.save(net, str(folder), traced)
    return folder


def load(folder, tags=None):
    import tensorflow as tf

    return tf.saved_model.load(str(folder), tags).signatures


def names_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    import tensorflow as tf

    def classify(image):
        x = tf.nn.conv2d(image, normal(3, 3, 3, 16, scale=0.2), 2, "SAME", name="stem")
        x = tf.nn.relu(tf.nn.bias_add(x, normal(16)))
        x += tf.nn.depthwise_conv2d(x, normal(3, 3, 16, 1, scale=0.3), [1] * 4, "SAME")
        x = tf.matmul(tf.reduce_mean(x, [1, 2]), normal(16, WIDE // 16, scale=0.3), name="head")
        return {"logits": x}

    def embed(ids, unused):
        x = tf.matmul(tf.gather(normal(48, 32), ids), normal(32, 40, seed=1))
        return {"vectors": x, "best": tf.argmax(x, -1)}

    image = tf.TensorSpec((None, 8, 8, 3), name="image")
    ids, unused = (
        tf.TensorSpec((None, None), tf.int64, "ids"),
        tf.TensorSpec(image.shape, name="unused"),
    )
    return save(
        tmp_path_factory.mktemp("source"),
        serving_default=(classify, image),
        twin=(classify, image),
        embed=(embed, ids, unused),
    )


@pytest.fixture(scope="module")
def logits(source):
    return load(source)["serving_default"](image=IMAGES)["logits"].numpy()


@pytest.fixture(scope="module")
def written(source, tmp_path_factory):
    """Every signature, from data that can be read once, and with no LiteRT to be had."""
    options = tfq.QuantizationOptions(signature_keys=DATA, enable_per_channel_quantization=True)
    data = DATA | {"serving_default": iter([IMAGES])}
    folder, logged = tmp_path_factory.mktemp("écrit"), []
    with pytest.MonkeyPatch.context() as patch:
        for module in ("", ".interpreter", ".schema_py_generated"):
            patch.setitem(sys.modules, f"ai_edge_litert{module}", None)
        patch.setattr(logging.getLogger("eightfold"), "handlers", [logging.Handler("WARNING")])
        patch.setattr(logging.getLogger("eightfold").handlers[0], "emit", logged.append)
        tfq.quantize_saved_model(source, folder, options, data)
    assert not logged
    return folder


def test_tensorflow_alone_opens_it(written, logits, tmp_path):
    np.save(tmp_path / "x.npy", IMAGES)
    script = (
        "import sys; sys.modules['eightfold'] = None; import numpy as np, tensorflow as tf; "
        "serve = tf.saved_model.load(sys.argv[1]).signatures['serving_default']; "
        "np.save('y.npy', serve(tf.constant(np.load('x.npy')))['logits'])"
    )
    subprocess.run([sys.executable, "-c", script, written], cwd=tmp_path, check=True)
    assert 30 < sqnr(logits, np.load(tmp_path / "y.npy")) < 60  # Close to float, but rounded.


def test_every_signature_keeps_its_names_types_and_dynamic_axes(source, written):
    def ends(signature):
        both = signature.structured_input_signature[1], signature.structured_outputs
        return [{name: (x.dtype, x.shape.as_list()) for name, x in end.items()} for end in both]

    before, after = load(source), load(written)
    assert {key: ends(x) for key, x in after.items()} == {key: ends(x) for key, x in before.items()}
    feeds = {"ids": IDS.reshape(6, 8), "unused": IMAGES}
    assert sqnr(*(x["embed"](**feeds)["vectors"].numpy() for x in (before, after))) > 30


def test_weights_are_stored_once_and_in_int8(written):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel as Proto

    (graph,) = Proto.FromString((written / "saved_model.pb").read_bytes()).meta_graphs
    tensors = [node.attr["value"].tensor for node in graph.graph_def.node if node.op == "Const"]
    sizes = [len(x.tensor_content) for x in tensors]
    assert [size for size in sizes if size >= WIDE // 2] == [WIDE // 2] * 2  # In two pieces.


def test_the_converter_makes_a_full_integer_file_of_it_with_no_data(written):
    model, run = converted(written)
    layers = Counter(each.kind for each in model.operators if each.kind in LAYERS)
    assert layers == {"CONV_2D": 2, "DEPTHWISE_CONV_2D": 1} and not float_operators(model)
    in_tensorflow = load(written)["serving_default"](image=IMAGES)["logits"].numpy()
    assert sqnr(in_tensorflow, run({"image": IMAGES})[0]) > 38


def test_the_onnx_files_are_what_quantize_gives(source, written, tmp_path):
    config = ef.QuantConfig(ef.quanters.MinMax(), ef.quanters.Auto(per_channel=True))
    config = config.replace(min_weight_elements=0)
    ef.quantize(SavedModel(source).convert("twin").model, IMAGES, config=config).save(
        tmp_path / "a"
    )
    assert (tmp_path / "a").read_bytes() == (written / "twin.onnx").read_bytes()


@pytest.mark.parametrize("method", [3, 4], ids=["dynamic range", "weight-only"])
def test_the_presets_without_data_store_int8_weights(source, logits, method, tmp_path):
    options = {"quantization_method": {"preset_method": method}}
    tfq.quantize_saved_model(source, tmp_path, options)
    assert (tmp_path / "saved_model.pb").stat().st_size < 1.5 * WIDE
    assert 35 < sqnr(logits, load(tmp_path)["serving_default"](image=IMAGES)["logits"]) < 60
    (head,) = (x for x in converted(tmp_path)[0].operators if x.kind == "FULLY_CONNECTED")
    assert [x.dtype.name for x in head.inputs[:2]] == ["float32", "int8"]


def test_an_excluded_unit_keeps_its_float_weights(source, tmp_path):
    unit = {"unit": [{"node_name": "stem"}], "quantization_method": {"preset_method": 1}}
    tfq.quantize_saved_model(source, tmp_path, {"unit_wise_quantization_specs": [unit]}, IMAGES)
    stem, *others = (x for x in converted(tmp_path)[0].operators if x.kind in LAYERS)
    assert stem.inputs[1].dtype == np.float32
    assert [x.inputs[0].dtype.name for x in others] == ["int8", "int8"]


@pytest.mark.parametrize("excluded", [[], [{"node_name": "second.*"}]], ids=["rounded", "float"])
def test_a_product_from_codes_to_floats_converts_to_a_file_that_runs(excluded, tmp_path):
    import tensorflow as tf

    def attend(x):
        a = tf.matmul(x, normal(32, 32, scale=0.2), name="first")
        mixed = tf.nn.softmax(tf.matmul(a, x, transpose_b=True) / 8) @ x
        return {"y": tf.sin(tf.matmul(mixed, normal(32, 32, scale=0.1, seed=1), name="second"))}

    x = normal(8, 6, 32)
    source = save(tmp_path / "in", serving_default=(attend, tf.TensorSpec((None, 6, 32), name="x")))
    units = [{"unit": [each], "quantization_method": {"preset_method": 1}} for each in excluded]
    tfq.quantize_saved_model(source, tmp_path / "out", {"unit_wise_quantization_specs": units}, x)
    assert sqnr(attend(x)["y"].numpy(), converted(tmp_path / "out")[1]({"x": x})[0]) > 28


def test_the_tags_are_kept(source, tmp_path):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel as Proto

    file = shutil.copytree(source, tmp_path / "tagged") / "saved_model.pb"
    proto = Proto.FromString(file.read_bytes())
    proto.meta_graphs[0].meta_info_def.tags.append("edge")
    file.write_bytes(proto.SerializeToString())
    tfq.quantize_saved_model(file, tmp_path / "out", None, IMAGES)
    assert list(load(tmp_path / "out", ["edge", "serve"])) == ["serving_default"]


@pytest.fixture
def used(source, tmp_path):
    """An output folder that holds another SavedModel, and a file of the user's."""
    folder = shutil.copytree(source, tmp_path / "out")
    (folder / "notes.txt").write_text("mine")
    assert {"variables/variables.index", "fingerprint.pb"} < set(names_in(folder))
    return folder


def test_an_older_saved_model_is_replaced_whole(source, used):
    tfq.quantize_saved_model(source, used, None, IMAGES, overwrite_output_directory=True)
    assert names_in(used) == ["assets", "notes.txt", "saved_model.pb", "serving_default.onnx"]
    assert list(load(used)) == ["serving_default"]


def test_variables_behind_a_link_are_left_to_their_owner(source, used, tmp_path):
    theirs = (used / "variables").rename(tmp_path / "theirs")
    (used / "variables").symlink_to(theirs)
    tfq.quantize_saved_model(source, used, None, IMAGES, overwrite_output_directory=True)
    assert names_in(theirs) == names_in(source / "variables")
    assert not (used / "variables").exists()


def test_a_failed_write_replaces_nothing(source, used, monkeypatch):
    def fail(*_):
        raise OSError(28, "No space left on device")

    before = names_in(used), (used / "saved_model.pb").read_bytes()
    monkeypatch.setattr(ef.QuantizedModel, "save", fail)
    with pytest.raises(ef.EightfoldError, match="No space left"):
        tfq.quantize_saved_model(source, used, None, IMAGES, overwrite_output_directory=True)
    assert before == (names_in(used), (used / "saved_model.pb").read_bytes())


@pytest.mark.parametrize("overwrite", [False, True])
def test_the_source_is_refused_as_the_output(used, overwrite, tmp_path):
    (tmp_path / "link").symlink_to(used)
    for given, output in ((used, used), (used / "saved_model.pb", tmp_path / "link")):
        with pytest.raises(ef.EightfoldError, match="holds the SavedModel that is being quantized"):
            tfq.quantize_saved_model(
                given, output, None, IMAGES, overwrite_output_directory=overwrite
            )


def test_an_operator_that_cannot_be_written_costs_only_the_saved_model(used, tmp_path):
    import tensorflow as tf

    def determinant(x):
        return tf.linalg.det(tf.reshape(tf.matmul(x, normal(8, 4)), [-1, 2, 2]), name="volume")

    odd = save(tmp_path / "odd", serving_default=(determinant, tf.TensorSpec((None, 8))))
    with pytest.warns(ef.EightfoldWarning, match="(?s)no SavedModel.*volume") as caught:
        tfq.quantize_saved_model(odd, used, None, normal(16, 8), overwrite_output_directory=True)
    assert caught[-1].filename == __file__
    assert names_in(used) == ["assets", "notes.txt", "serving_default.onnx"]


@pytest.mark.parametrize(
    ("step", "error"),
    [
        ("eightfold.compat.tf_quantization.saved_models._for_litert", KeyError),
        ("eightfold.compat.tf_quantization.writer.graph.SavedGraph.add", ef.ModelError),
    ],
)
def test_a_fault_of_ours_is_an_error_and_replaces_nothing(source, used, step, error, monkeypatch):
    def fail(*_):
        raise error("ours")

    before = names_in(used)
    monkeypatch.setattr(step, fail)
    with pytest.raises(error, match="ours"):
        tfq.quantize_saved_model(source, used, None, IMAGES, overwrite_output_directory=True)
    assert names_in(used) == before


def test_a_saved_model_that_alone_is_ruined_is_not_written(source, tmp_path, monkeypatch):
    def session(*_):
        return lambda feeds: [normal(len(feeds["image"]), WIDE // 16)]

    monkeypatch.setattr("eightfold.compat.tf_quantization.writer.graph.SavedGraph.session", session)
    with pytest.raises(ef.AccuracyError, match="SavedModel's signature 'serving_default'"):
        tfq.quantize_saved_model(source, tmp_path / "out", None, IMAGES)
    assert not any(tmp_path.iterdir())
