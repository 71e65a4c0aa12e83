"""The sizes, the latency and the profile that `verify` reports."""

import itertools
import math

import numpy as np
import onnx
import onnx_ir as ir
import pytest

import eightfold as ef
from eightfold.backends.onnxruntime import OnnxRuntimeArtifact
from eightfold.evaluate import timing
from eightfold.graph.storage import source_bytes, stored_bytes
from tests.support import model_from, normal, residual_network
from tests.support.packages import need

X = normal(8, 3, 16, 16)


def in_float16():
    return model_from(
        "m (float16[N, 64] x) => (float16[N, 64] y) { y = MatMul(x, w) }",
        w=normal(64, 64).astype(np.float16),
        unused=normal(500),
    )


def test_sizes_are_those_of_the_files_on_disk_with_their_external_data(tmp_path):
    def saved(model, name):
        (folder := tmp_path / name).mkdir()
        onnx.save(model, folder / "m.onnx", save_as_external_data=True, size_threshold=1024)
        return folder / "m.onnx", sum(file.stat().st_size for file in folder.iterdir())

    x, (path, size) = normal(8, 64), saved(in_float16(), "float")
    result = ef.quantize(path, x)
    int8_path, int8_size = saved(result.model, "int8")
    report, own = ef.verify(path, int8_path, x), result.verify(x)
    assert (report.float_bytes, report.quantized_bytes) == (size, int8_size)
    assert (own.float_bytes, own.quantized_bytes) == (size, result.model.ByteSize())


def test_a_protos_size_is_its_own_and_not_that_of_its_float32_copy():
    report = ef.quantize(in_float16(), normal(8, 64)).verify(normal(8, 64))
    assert report.float_bytes == in_float16().ByteSize()


def test_weights_that_an_export_repeats_count_once_even_if_transposed():
    table, other = normal(50, 20), normal(50, 20, seed=1)
    text = "m (float[N, 50] x) => (y) { y = MatMul(x, a) }"
    model = ir.from_proto(model_from(text, a=table, b=table, c=table.T.copy(), d=other))
    assert source_bytes(model) == stored_bytes(model) - 2 * table.nbytes


def test_a_shared_keras_layer_counts_once():
    keras = need("keras")
    shared, x = keras.layers.Dense(128), keras.Input((128,))
    model, data = keras.Model(x, shared(keras.layers.ReLU()(shared(x)))), normal(8, 128)
    for report in (
        (result := ef.quantize(model, data)).verify(data),
        ef.verify(model, result, data),
    ):
        assert report.float_bytes == pytest.approx(4 * model.count_params(), rel=0.03)


class Clocks:
    """Stands in for `time`, on a machine where a run waits `waits[turn]` seconds for its core."""

    def __init__(self, tick):
        self.wall, self.cpu, self.tick = 0.0, 0.0, tick

    def run(self, work, waits):
        def once():
            self.wall, self.cpu = self.wall + work + next(waits), self.cpu + work

        return once

    def perf_counter(self):
        return self.wall

    def process_time(self):
        return self.cpu // self.tick * self.tick


@pytest.mark.parametrize(
    ("work", "waits", "tick"),
    [(0.05, [0.04, 0.09, 0.06], 1e-9), (1e-6, [0, 0, 0.004], 0.0156)],
    ids=["every long run waits", "a few short runs wait, and the CPU clock is coarse"],
)
def test_waiting_for_a_busy_core_is_not_latency(work, waits, tick, monkeypatch):
    monkeypatch.setattr(timing, "time", clocks := Clocks(tick))
    runs = [clocks.run(size * work, itertools.cycle(waits)) for size in (2, 1)]
    assert timing.idle_times(runs) == pytest.approx([2000 * work, 1000 * work], rel=1e-3)


@pytest.mark.parametrize(
    ("target", "convolution"),
    [
        ("onnxruntime", "QLinearConv"),
        pytest.param("openvino", "Convolution", marks=pytest.mark.extras),
    ],
)
def test_a_slow_file_names_the_operators_that_the_runtime_runs(target, convolution, monkeypatch):
    text = "m (float[N, 32, 48, 48] x) => (y) { a = Conv(x, w) y = Conv(a, w) }"
    x = normal(2, 32, 48, 48)
    result = ef.quantize(model_from(text, w=(32, 32, 5, 5)), x, target=target)
    monkeypatch.setattr(timing, "idle_times", lambda runs: [1.0, 1.5])
    report = result.verify(x)
    assert convolution in report.slowest_operators and "Conv" not in report.slowest_operators
    assert 0.5 < sum(report.slowest_operators.values()) < 1.001
    assert any("slower than float" in w and convolution in w for w in report.warnings)
    monkeypatch.setattr(timing, "idle_times", lambda runs: [1.0, 0.5])
    assert not result.verify(x).slowest_operators


@pytest.mark.parametrize(
    ("name", "owner", "method"),
    [
        ("latency", timing, "idle_times"),
        ("profile", OnnxRuntimeArtifact, "operator_times"),
        ("kernels", OnnxRuntimeArtifact, "kernels"),
    ],
)
def test_a_failed_measurement_costs_no_other_figure(name, owner, method, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(timing, "idle_times", lambda runs: [1.0, 1.5])
    result = ef.quantize(residual_network(), X)
    whole = result.verify(X)
    monkeypatch.setattr(owner, method, fail)
    report = result.verify(X)
    assert report.unmeasured == {name: "No space left on device"}
    assert f"The {name} could not be measured. No space" in str(report) and "nan" not in str(report)
    assert (report.sqnr, report.size_ratio) == (whole.sqnr, whole.size_ratio)
    assert math.isnan(report.latency_ratio) == (name == "latency")
    assert report.integer_kernels == (0 if name == "kernels" else 4)
