"""A SavedModel is read as the function that TensorFlow runs, or refused by name."""

import pickle
import shutil
import warnings

import numpy as np
import pytest

import eightfold as ef
from eightfold.compat import tf_quantization as tfq
from eightfold.errors import ModelError
from eightfold.frontends import open_model, open_onnx, saved_model, tf2onnx_fixes
from eightfold.graph.session import Session
from tests.support import normal, sqnr
from tests.support.packages import need

pytestmark = pytest.mark.extras
tf = need("tensorflow")

X, KERNEL = normal(16, 64, scale=2), normal(64, 64, seed=1, scale=0.1)
WEIGHT_ONLY = ef.QuantConfig(activation=None)


def save(folder, function, net=None, spec=None):
    net = net or tf.Module()
    net.kernel = tf.Variable(KERNEL)
    spec = spec or tf.TensorSpec((None, 64))
    serve = tf.function(lambda x: {"y": function(x, net)}, [spec], autograph=False)
    tf.saved_model.save(net, str(folder), serve)
    return folder


def whole(x):
    return tf.cast(3 * x, tf.int32)


def buckets(x, net):
    return tf.cast(tf.math.floordiv(whole(x), 3, name="bucket"), tf.float32) @ net.kernel


STEPS = {
    "floor division": lambda x: tf.stack([whole(x) // 3, whole(x) // -3]),
    "remainder": lambda x: tf.stack([whole(x) % 3, whole(x) % -3, tf.truncatemod(whole(x), 3)]),
    "of floats": lambda x: tf.stack([x // 0.7, x % -0.7, tf.truncatediv(x, 0.7)]),
    "negative one-hot": lambda x: tf.one_hot(whole(x), 4),
    "where beside NaN": lambda x: tf.where(x > 0, tf.math.log(x), 0.0),
    "repeated indices": lambda x: tf.scatter_nd([[0], [0]], x[:2], [3, 64]),
    "log1p and expm1": lambda x: tf.math.log1p(tf.abs(x)) + tf.math.expm1(x),
}


@pytest.mark.parametrize("step", STEPS.values(), ids=STEPS)
def test_operations_that_tf2onnx_gets_wrong(step, tmp_path):
    (y,) = Session(open_onnx(save(tmp_path, lambda x, _: step(x))))({"x": X})
    np.testing.assert_allclose(y, step(tf.constant(X)), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("is_centred", [False, True])
def test_both_bicubic_kernels(is_centred, tmp_path):
    def resize(x, _=None):
        images = tf.reshape(x, [-1, 4, 8, 2])
        return tf.raw_ops.ResizeBicubic(images=images, size=[7, 13], half_pixel_centers=is_centred)

    (y,) = Session(open_onnx(save(tmp_path, resize)))({"x": X})
    assert sqnr(resize(X).numpy(), y) > 55


@pytest.mark.parametrize(
    "call",
    [
        lambda folder: ef.quantize(folder, X),
        lambda folder: ef.quantize(folder, config=WEIGHT_ONLY),
        lambda folder: ef.tune(folder, X, min_sqnr=20),
        lambda folder: ef.QuantizationDebugger(folder, X),
        lambda folder: tfq.quantize_saved_model(folder, None, None, X),
        open_onnx,
    ],
    ids=["static", "weight-only", "tune", "debugger", "compat", "float"],
)
def test_a_wrong_conversion_is_refused_by_name(call, tmp_path, monkeypatch):
    monkeypatch.delitem(tf2onnx_fixes._CONVERSIONS, "FloorDiv")
    with pytest.raises(ModelError, match="differs from TensorFlow.*FloorDiv operation '.*bucket'"):
        call(save(tmp_path, buckets))


def test_the_reference_is_tensorflow(tmp_path):
    """The late samples meet a mistake that the first ones and the made-up ones do not."""

    def rare(x, net):
        images = tf.reshape(tf.nn.relu(x - 100), [-1, 8, 8, 1])
        return x @ net.kernel + tf.tile(tf.image.resize(images, [1, 1], "area")[:, 0, 0], [1, 64])

    folder, spikes = save(tmp_path, rare), X.copy()
    spikes[8:, 5] = 1e4
    result = ef.quantize(folder, config=WEIGHT_ONLY)
    expected = tf.saved_model.load(str(folder)).signatures["serving_default"](x=spikes)["y"]
    true = sqnr(expected.numpy(), result.predict(spikes)[0])
    assert true < 25
    assert result.verify(spikes).sqnr == pytest.approx(true, abs=0.1)
    assert ef.verify(folder, result, spikes).sqnr == pytest.approx(true, abs=0.1)


def test_a_result_can_be_pickled_and_spares_its_source(tmp_path):
    result = ef.quantize(save(tmp_path, buckets), X)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(result)).predict(X), result.predict(X))
    with pytest.raises(ef.EightfoldError, match="also an input"):
        result.save(tmp_path / "variables/variables.index")


def test_the_rounding_of_float16_is_no_mistake(tmp_path):
    def half(x, net):
        x = tf.cast(x, tf.float16)
        for _ in range(4):
            x = tf.tanh(x @ tf.cast(2 * net.kernel, tf.float16))
        return tf.cast(x, tf.float32)

    assert ef.quantize(save(tmp_path, half), X).check.sqnr > 20


def test_a_model_that_draws_noise_is_not_refused(tmp_path):
    folder = save(tmp_path, lambda x, net: x @ net.kernel + tf.random.normal(tf.shape(x)))
    assert ef.quantize(folder, X).check.sqnr > 25


@pytest.mark.parametrize(
    "update",
    [
        lambda state, y: state.assign(y[0]),
        lambda state, y: state.assign_add(y[0]),
        lambda state, y: state[:2].assign(y[0, :2]),
        lambda state, y: tf.cond(y[0, 0] > 0, lambda: state.assign_sub(y[0]), lambda: y[0]),
    ],
    ids=["assign", "add", "slice", "branch"],
)
def test_a_state_is_refused_by_name(update, tmp_path):
    def step(x, net):
        y = x @ net.kernel + net.state
        update(net.state, y)
        return y

    net = tf.Module()
    net.state = tf.Variable(tf.zeros(64), name="memory")
    with pytest.raises(ModelError, match="changes the variable or table 'memory'"):
        ef.quantize(save(tmp_path, step, net), config=WEIGHT_ONLY)


def test_an_unused_seed_of_keras_is_no_state(tmp_path):
    def step(x, net):
        net.seed.assign(net.seed + 1)
        return x @ net.kernel

    net = tf.Module()
    net.seed = tf.Variable([7, 0], name="seed_generator/seed_generator_state")
    assert ef.quantize(save(tmp_path, step, net), X).check.sqnr > 30


def test_other_signatures_are_kept_or_named(tmp_path):
    net = tf.Module()
    net.kernel, spec = tf.Variable(KERNEL), [tf.TensorSpec((None, 64))]
    serve = tf.function(lambda x: {"y": x @ net.kernel}, spec, autograph=False)
    train = tf.function(lambda x: {"y": net.kernel.assign_add(x[:1] + KERNEL)}, spec, False)
    signatures = {"serving_default": serve, "serve": serve, "train": train}
    tf.saved_model.save(net, str(source := tmp_path / "in"), signatures)
    with pytest.warns(ef.EightfoldWarning, match=r"lacks 'train'\."):
        ef.quantize(source, X)
    with pytest.warns(ef.EightfoldWarning, match=r"lacks 'train'\."):
        tfq.quantize_saved_model(source, tmp_path / "out", None, X)
    written = tf.saved_model.load(str(tmp_path / "out")).signatures
    assert sorted(written) == ["serve", "serving_default"]
    assert sqnr(X @ KERNEL, written["serve"](x=X)["y"].numpy()) > 30
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*lacks")
        tfq.quantize_saved_model(source, None, {"signature_keys": ["serve"]}, X)


def test_a_table_works_in_onnx_and_is_refused_for_a_saved_model(tmp_path):
    (words := tmp_path / "words.txt").write_text("cat\ndog\nfox\n")
    net = tf.Module()
    net.table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(words), tf.string, -2, tf.int64, -1), 3
    )
    folder = save(
        tmp_path / "in",
        lambda x, net: tf.gather(X, net.table.lookup(x)) @ net.kernel,
        net,
        tf.TensorSpec((None,), tf.string),
    )
    (y,) = ef.quantize(folder, config=WEIGHT_ONLY).predict(np.array(["fox", "owl"], object))
    assert sqnr(X[2:4] @ KERNEL, y) > 30
    with pytest.raises(ModelError, match="lookup table, in '.*LookupTableFindV2'"):
        tfq.quantize_saved_model(
            folder, tmp_path / "out", {"quantization_method": {"preset_method": 4}}
        )
    assert not (tmp_path / "out").exists()


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return save(tmp_path_factory.mktemp("plain"), lambda x, net: x @ net.kernel)


@pytest.mark.parametrize(
    "name",
    ["saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"],
)
@pytest.mark.parametrize("damage", ["cut", "gone"])
def test_a_damaged_part_is_named(plain, name, damage, tmp_path, monkeypatch):
    monkeypatch.setattr(saved_model, "rehearse", lambda *_: None)  # It takes seconds.
    file = shutil.copytree(plain, tmp_path / "copy") / name
    content = file.read_bytes()
    file.unlink()
    if damage == "cut":
        file.write_bytes(content[: len(content) // 2])
    with pytest.raises(ModelError, match=file.name.partition("-")[0]):
        open_model(tmp_path / "copy")


def test_only_a_file_that_has_changed_is_rehearsed(plain, tmp_path, monkeypatch):
    monkeypatch.setattr(saved_model, "rehearse", lambda *_: "crashes")
    open_model(plain)
    file = shutil.copytree(plain, tmp_path / "copy") / "saved_model.pb"
    file.write_bytes(file.read_bytes().replace(b"MatMul", b"MatMuk"))
    with pytest.raises(ModelError, match="TensorFlow crashes.*saved_model.pb"):
        open_model(file)
