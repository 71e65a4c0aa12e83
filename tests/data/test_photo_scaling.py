"""A folder of photos with no `mean` or `std` serves only a model that is seen to take 0 to 255."""

import numpy as np
import onnx
import pytest
from PIL import Image

import eightfold as ef
from eightfold.cli import main
from eightfold.compat import tf_lite
from tests.frontends.tflite.nets import Net
from tests.support import Graph, model_from, normal, run, sqnr
from tests.support.litert import content_of
from tests.support.packages import need

PIXELS = np.random.default_rng(0).integers(256, size=(8, 8, 8, 3), dtype=np.uint8)
PLANES = np.moveaxis(PIXELS, -1, 1).astype("f")
ASKS = r"mean=.*std=.*--mean and --std.*std=255.*std=1\."


@pytest.fixture
def folder(tmp_path):
    (photos := tmp_path / "photos").mkdir()
    for number, photo in enumerate(PIXELS):
        Image.fromarray(photo).save(photos / f"{number}.png")
    return photos


def network(first="a = Identity(x)", kind="float"):
    text = f"m ({kind}[N, 3, 8, 8] x) => (float[N, 8, 6, 6] y) {{ {first} y = Conv(a, w) }}"
    return model_from(
        text,
        w=(8, 3, 3, 3),
        full=np.float32(255),
        inverse=np.float32(1 / 255),
        half=np.float32(0.5),
        mean=np.float32([123, 117, 104]).reshape(3, 1, 1),
        ones=np.ones(3, "f"),
        means=np.float32([120] * 3),
        variances=np.float32([3600] * 3),
    )


def quantized():
    return ef.quantize(network(), PLANES / 255)


@pytest.mark.parametrize(
    "call",
    [
        ef.quantize,
        ef.collect_statistics,
        lambda model, data: ef.quantize(model, data, target="litert", effort="fast"),
        lambda model, data: ef.quantize(model, data, config=ef.QuantConfig(calibration_share=0.5)),
        lambda model, data: ef.quantize(model, ef.PhotoFolder(data, resize=8)),
        lambda model, data: ef.tune(model, data, min_sqnr=20),
        lambda model, data: ef.verify(model, quantized().model, data),
        lambda model, data: quantized().verify(data),
        lambda model, data: ef.QuantizationDebugger(model, data).run(),
        lambda model, data: ef.QuantizationDebugger(model, data, quantized_model=quantized()).run(),
    ],
)
def test_every_entry_point_asks_for_mean_and_std(call, folder):
    with pytest.raises(ef.DataError, match=ASKS):
        call(network(), folder)


@pytest.mark.parametrize(
    "command",
    [
        "quantize model.onnx -o out.onnx",
        "quantize model.onnx -o out.onnx --resize 8",
        "tune model.onnx -o out.onnx --min-sqnr 20",
        "verify model.onnx int8.onnx",
        "debug model.onnx",
    ],
)
def test_every_command_asks_for_mean_and_std(command, folder, monkeypatch, capfd):
    monkeypatch.chdir(folder.parent)
    onnx.save(network(), "model.onnx")
    quantized().save("int8.onnx")
    assert main([*command.split(), "--data", "photos"]) == 2
    assert "--std" in capfd.readouterr().err and not (folder.parent / "out.onnx").exists()
    assert main([*command.split(), "--data", "photos", "--std", "255"]) == 0


@pytest.mark.parametrize(
    "first",
    [
        "a = Sub(x, half)",
        "b = Sub(x, half) a = Div(b, half)",
        "b = Mul(x, full) a = Sub(b, mean)",
        "b = Mul(x, full) a = Div(b, full)",
        "a = BatchNormalization(x, ones, means, ones, ones)",
    ],
)
def test_arithmetic_that_suits_small_numbers_is_no_rescaling(first, folder):
    with pytest.raises(ef.DataError, match=ASKS):
        ef.quantize(network(first), folder)


@pytest.mark.parametrize(
    ("first", "kind"),
    [
        ("a = Cast<to = 1>(x)", "uint8"),
        ("a = Div(x, full)", "float"),
        ("a = Mul(inverse, x)", "float"),
        ("a = Sub(x, mean)", "float"),
        ("b = Constant<value = int64 {255}>() c = Cast<to = 1>(b) a = Div(x, c)", "float"),
        ("b = MaxPool<kernel_shape = [1, 1]>(x) a = Div(b, full)", "float"),
        ("b = ReduceMax<axes = [1, 2, 3]>(x) a = Div(x, b)", "float"),
        ("a = BatchNormalization(x, ones, ones, means, variances)", "float"),
        ("a = InstanceNormalization(x, ones, ones)", "float"),
    ],
)
def test_a_model_that_takes_bytes_or_rescales_needs_nothing(first, kind, folder):
    model, x = network(first, kind), PLANES.astype("B" if kind == "uint8" else "f")
    result = ef.quantize(model, folder)
    assert sqnr(run(model, x), run(result, x)) > 30
    assert ef.verify(model, result.model, folder).sqnr > 30


@pytest.mark.parametrize(
    ("given", "step"), [({"std": 1}, 1), ({"mean": 0}, 1), ({"std": 255}, 255)]
)
def test_any_stated_scaling_is_taken_at_its_word(given, step, folder):
    result = ef.quantize(network(), ef.PhotoFolder(folder, **given), effort="fast")
    assert Graph(result).scale("y") == pytest.approx(1 / step)


@pytest.mark.keras
@pytest.mark.parametrize("call", [ef.quantize, ef.prepare_qat])
def test_keras_models(call, folder):
    import keras
    from keras import layers

    def model(*first):
        return keras.Sequential([keras.Input((8, 8, 3)), *first, layers.Conv2D(8, 3)])

    for first in ([], [layers.Normalization(mean=0.45, variance=0.05)]):
        with pytest.raises(ef.DataError, match=ASKS):
            call(model(*first), folder, effort="fast")
    for first in (
        [layers.Resizing(6, 6), layers.Rescaling(1 / 127.5, -1)],
        [layers.Normalization(mean=[120] * 3, variance=[3600] * 3)],
    ):
        call(model(*first), folder, effort="fast")


@pytest.mark.keras
def test_a_keras_model_with_a_layer_that_cannot_be_traced(folder):
    import keras

    class Sorted(keras.Layer):
        def call(self, x):
            return keras.ops.sort(x) + keras.ops.logdet(keras.ops.eye(2) + keras.ops.var(x))

    model = keras.Sequential([keras.Input((8, 8, 3)), keras.layers.Conv2D(8, 3), Sorted()])
    with pytest.warns(ef.EightfoldWarning, match="trains in float"):
        ef.prepare_qat(model, normal(8, 8, 8, 3), effort="fast")
        with pytest.raises(ef.DataError, match=ASKS):
            ef.prepare_qat(model, folder, effort="fast")


@pytest.mark.extras
@pytest.mark.parametrize("framework", ["torch", "paddle"])
def test_modules_get_a_bare_folder_channels_first(framework, folder):
    nn = need(f"{framework}.nn")
    convolution = nn.Conv2d if framework == "torch" else nn.Conv2D

    class Rescaling(convolution):
        def forward(self, x):
            return super().forward(x / 255)

    for call in (ef.quantize, ef.prepare_qat):
        with pytest.raises(ef.DataError, match=ASKS):
            call(convolution(3, 8, 3), str(folder), effort="fast")
    assert ef.quantize(Rescaling(3, 8, 3), folder).verify(folder).sqnr > 30


@pytest.mark.parametrize("scale", [1, 255])
def test_tflites_debugger_goes_by_the_range_of_the_files_input(scale, folder):
    n = Net((1, 8, 8, 3))
    source = n.content(n.conv(n.x))
    quantized = content_of(ef.quantize(source, PIXELS.astype("f") / scale, target="litert"))
    debugger = tf_lite.QuantizationDebugger(
        quant_debug_model_content=quantized, float_model_content=source, debug_dataset=folder
    )
    if scale == 1:
        debugger.run()
        assert debugger.layer_statistics
    else:
        with pytest.raises(ef.DataError, match=ASKS):
            debugger.run()
