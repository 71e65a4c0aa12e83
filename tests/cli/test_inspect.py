import numpy as np
import onnx
import pytest

from tests.support import model_from, residual_network


def layers(finished):
    return {layer["name"]: layer for layer in finished.json["layers"]}


def test_shows_the_plan_of_our_own_file(eightfold):
    rows = {
        line.split()[0]: line for line in eightfold("inspect int8.onnx").out.splitlines() if line
    }
    for word in ("Conv", "integer", "uint8", "per channel"):
        assert word in rows["conv1"]


def test_a_float_model_shows_the_plan_that_quantize_then_follows(eightfold):
    preview = eightfold("inspect model.onnx --exclude conv2 --json")
    eightfold("quantize model.onnx --data data.npy --exclude conv2 -o out.onnx")
    written = eightfold("inspect out.onnx --json")
    assert (preview.json["kind"], written.json["kind"]) == ("float", "eightfold")
    assert layers(preview) == layers(written)
    excluded = layers(written)["conv2"]
    assert (excluded["status"], excluded["weights"]) == ("float", "")
    assert "conv2" in excluded["reason"]
    assert excluded["reason"] in eightfold("inspect out.onnx").out


def test_a_foreign_file_shows_what_the_runtime_fuses(eightfold):
    model = model_from(
        """net (float[N, 4, 8, 8] x) => (float[N, 4, 8, 8] plain) {
            xq = QuantizeLinear(x, scale, zero)
            xd = DequantizeLinear(xq, scale, zero)
            wd = DequantizeLinear<axis = 0>(codes, scales, zeros)
            fused = Conv(xd, wd)
            yq = QuantizeLinear(fused, scale, zero)
            yd = DequantizeLinear(yq, scale, zero)
            bent = Erf(yd)
            vd = DequantizeLinear<axis = 0>(codes, scales, zeros)
            rounded = Conv(bent, vd)
            plain = Conv(rounded, w)
        }""",
        scale=np.float32(0.1),
        zero=np.uint8(128),
        codes=np.ones((4, 4, 1, 1), np.int8),
        scales=np.full(4, 0.1, np.float32),
        zeros=np.zeros(4, np.int8),
        w=(4, 4, 1, 1),
    )
    onnx.save(model, "foreign.onnx")
    found = layers(eightfold("inspect foreign.onnx --json"))
    statuses = {name: layer["status"] for name, layer in found.items()}
    assert statuses == {"fused": "integer", "rounded": "partial", "plain": "float"}
    assert (found["fused"]["inputs"], found["fused"]["weights"]) == ("uint8", "int8 per channel")


def test_settings_cannot_change_a_quantized_file(eightfold):
    eightfold("inspect int8.onnx --exclude conv1").refused("already quantized")


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("[bold]a[/red] :smile:", "[bold]a[/red] :smile:"),
        ("a\x1b[2Jb\nc\u202e", r"a\x1b[2Jb\nc\u202e"),
        ("couche/" * 40 + "é", "couche/" * 40 + "é"),
    ],
)
def test_names_are_shown_whole_and_as_text(eightfold, name, shown):
    model = residual_network()
    model.graph.node[0].name = name
    onnx.save(model, "named.onnx")
    assert shown in eightfold("inspect named.onnx").out
    assert name in layers(eightfold("inspect named.onnx --json"))
