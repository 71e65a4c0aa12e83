"""What firmware needs: the C++ array, the limits of tflite-micro's kernels, and 4-bit weights."""

import shutil
import subprocess

import numpy as np
import pytest

import eightfold as ef
from eightfold.backends.litert.interpreter import has_micro
from eightfold.backends.litert.parsing import parse
from eightfold.cli import main
from eightfold.quanters import Auto
from tests.support import model_from, normal, run, sqnr
from tests.support.litert import content_of, float_layers, operators, run_lite

IMAGES = normal(16, 8, 8, 8)
PROGRAM = """
#include <cstdint>
#include <cstdio>
#include "wake word.h"
struct Resolver {
  int count = 0;
  int AddConv2D() { return ++count, 0; }
  int AddMean() { return ++count, 0; }
  int AddReshape() { return ++count, 0; }
  int AddTranspose() { return ++count, 0; }
};
int main() {
  Resolver resolver;
  bool is_whole = g_wake_word_register_operators(resolver);
  is_whole = is_whole && resolver.count == static_cast<int>(g_wake_word_operator_count);
  std::fwrite(g_wake_word_data, 1, g_wake_word_data_size, stdout);
  return !is_whole || reinterpret_cast<std::uintptr_t>(g_wake_word_data) % 16;
}
"""


def classifier(width=32):
    return model_from(
        """g (float[N, 8, 8, 8] x) => (float[N, 5] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, w0) r = Relu(a) p = GlobalAveragePool(r) f = Flatten(p)
            hidden = Gemm(f, w1, b) h = Relu(hidden) y = MatMul(h, w2) }""",
        w0=(width, 8, 3, 3),
        w1=normal(width, 33, scale=0.2) * np.geomspace(0.05, 1, 33, dtype="f"),
        b=normal(33, scale=0.1),
        w2=(33, 5),
    )


@pytest.fixture(scope="module")
def result():
    model = classifier()
    model.graph.input[0].name = model.graph.node[0].input[0] = name = "x\n#error é \\"
    return ef.quantize(model, {name: IMAGES}, target="litert-micro")


@pytest.mark.skipif(not shutil.which("g++"), reason="It needs a C++ compiler.")
def test_the_array_compiles_and_holds_the_model_without_our_metadata(result, tmp_path):
    result.save(tmp_path / "wake word.cc")
    (tmp_path / "main.cc").write_text(PROGRAM)
    command = ["g++", "-Wall", "-Wextra", "-Werror", "main.cc", "wake word.cc", "-o", "firmware"]
    subprocess.run(command, cwd=tmp_path, check=True)
    content = subprocess.run([tmp_path / "firmware"], capture_output=True, check=True).stdout
    assert b"eightfold." not in content and b"eightfold." not in content_of(result)
    codes = np.random.default_rng(0).integers(-128, 128, (1, 8, 8, 8), np.int8)
    np.testing.assert_array_equal(run_lite(content, codes)["y"], run_lite(result, codes)["y"])
    assert result.verify(IMAGES[:2]).firmware_bytes["flash"] == len(content)


def test_saving_replaces_no_source_file_of_the_users(result, tmp_path):
    for _ in range(2):
        result.save(tmp_path / "model.cc")
    (tmp_path / "main.h").write_text("// Mine.")
    with pytest.raises(ef.EightfoldError, match=r"main\.h, which Eightfold did not write"):
        result.save(tmp_path / "main.cc")
    assert {x.name for x in tmp_path.iterdir()} == {"model.cc", "model.h", "main.h"}


def test_other_targets_write_no_array(tmp_path):
    with pytest.raises(ef.EightfoldError, match="litert-micro"):
        ef.quantize(classifier(), IMAGES).save(tmp_path / "model.cc")


def test_the_command_takes_the_target_from_the_suffix(tmp_path, capfd):
    (tmp_path / "m.onnx").write_bytes(classifier().SerializeToString())
    np.save(tmp_path / "x.npy", IMAGES)
    paths = (str(tmp_path / name) for name in ("m.onnx", "x.npy", "m.cc"))
    assert not main(["quantize", next(paths), "--data", next(paths), "-o", next(paths)])
    printed = capfd.readouterr().out
    assert "Flash" in printed and "CONV_2D, MEAN" in printed and (tmp_path / "m.h").exists()
    assert ("Arena" in printed) == has_micro()


def test_dense_layers_need_no_kernel_that_older_firmware_gets_wrong(result):
    assert "FULLY_CONNECTED" not in operators(result)
    assert sqnr(run(classifier(), IMAGES), result.predict(IMAGES)[0]) > 30
    debugger = ef.QuantizationDebugger(classifier(), IMAGES, target="litert-micro")
    assert {x.name for x in debugger.ranking()} >= {"a", "hidden", "y"}
    config = ef.QuantConfig(weight=Auto(per_channel=False), target="litert-micro")
    assert operators(ef.quantize(classifier(), IMAGES, config=config))["FULLY_CONNECTED"] == 2


def test_many_tensors_are_joined_ten_at_a_time():
    parts = [f"p{at}" for at in range(21)]
    layers = " ".join(f"{part} = Conv(x, k{part})" for part in parts)
    model = model_from(
        f"""g (float[1, 8, 8, 8] x) => (float[1, 4, 16, 16] y) {{
            {layers} all = Concat<axis = 1>({", ".join(parts)}) up = Resize(all, , twice)
            y = Conv(up, w) }}""",
        **{f"k{part}": (2, 8, 1, 1) for part in parts},
        w=(4, 42, 1, 1),
        twice=np.float32([1, 1, 2, 2]),
    )
    result = ef.quantize(model, IMAGES, target="litert-micro")
    found = parse(content_of(result)).operators
    assert [len(x.inputs) for x in found if x.kind == "CONCATENATION"] == [10, 10, 3]
    assert "RESIZE_NEAREST_NEIGHBOR" in operators(result)
    assert sqnr(run(model, IMAGES[:1]), result.predict(IMAGES[:1])[0]) > 25


@pytest.mark.parametrize("target", ["litert", "litert-micro"])
def test_4_bit_weights_take_half_a_byte(target):
    model = classifier(width=511)
    eight, four = (
        ef.quantize(
            model, IMAGES, config=ef.QuantConfig(weight=Auto(bits=x), target=target, repair=False)
        )
        for x in (8, 4)
    )
    weights = 511 * (72 + 33) + 33 * 5
    assert len(content_of(eight)) - len(content_of(four)) == pytest.approx(weights / 2, rel=0.06)
    assert not four.verify(IMAGES[:2]).violations and float_layers(four) == 0
    simulated = run(four.model, IMAGES) if target == "litert" else None
    shipped = four.predict(IMAGES)[0]
    assert sqnr(run(model, IMAGES), shipped) > 15
    assert simulated is None or sqnr(simulated, shipped) > 35
