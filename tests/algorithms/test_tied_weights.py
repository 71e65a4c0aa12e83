import numpy as np
import pytest

import eightfold as ef
from eightfold.quanters import Auto
from tests.debugging.cases import debugged
from tests.support import kernels, model_from, normal, run, sqnr

WORDS, WIDTH = 1024, 80
TABLE = normal(WORDS, WIDTH)
IDS = np.random.default_rng(0).integers(-WORDS, WORDS, (24, 16))
# As in GPT-2, a few channels reach the head far larger than the rest.
OUTLIERS = np.where(np.arange(WIDTH) % 40, 1, 300).astype("f")
HEADS = {
    "a transposed copy": ("y = MatMul(h, head)", {"head": TABLE.T.copy()}),
    "a Transpose": ("head = Transpose(table) y = MatMul(h, head)", {}),
    "a Gemm": ("flat = Flatten<axis = 2>(h) y = Gemm<transB = 1>(flat, table)", {}),
}
BLOCKS = Auto(bits=4, block_size=32)


def tied(text, weights, gains=OUTLIERS):
    return model_from(
        f"""f (int64[N, T] ids) => (float[N, T, {WIDTH}] e, float[] y) {{
            rows = Gather(table, ids) e = Sum(rows) t = Tanh(e)
            h = LayerNormalization(t, gains) {text} }}""",
        table=TABLE,
        gains=gains,
        **weights,
    )


def copies(result):
    return sum(np.prod(x.dims) == TABLE.size for x in result.model.graph.initializer)


def test_a_table_stays_tied_to_a_head_that_smoothing_changes_much():
    model = tied(*HEADS["a transposed copy"])
    result = ef.quantize(model, IDS, config=ef.QuantConfig(repair=False))
    assert copies(result) == 1
    assert sqnr(TABLE[IDS], run(result, IDS)) > 20


@pytest.mark.parametrize("effort", ["fast", "high"])
@pytest.mark.parametrize("head", HEADS)
def test_a_table_reads_the_blocks_of_its_head(head, effort):
    model = tied(*HEADS[head], gains=np.geomspace(1, 4, WIDTH, dtype="f"))
    config = ef.QuantConfig(None, BLOCKS, effort=effort, repair=False)
    result = ef.quantize(model, IDS, config=config)
    assert copies(result) == 1 and result.model.ByteSize() < 0.18 * TABLE.nbytes
    # The one DequantizeLinear that runs is that of the rows in use.
    ran = kernels(result)
    assert (ran["MatMulNBits"], ran["DequantizeLinear"], ran["Cast"], ran["Transpose"]) == (
        1,
        1,
        0,
        0,
    )
    assert sqnr(TABLE[IDS], run(result, IDS)) > 19
    assert {node.domain for node in result.model.graph.node} == {""}


def test_a_table_reads_the_4_bit_rows_of_its_head():
    model = tied(*HEADS["a transposed copy"], gains=np.ones(WIDTH, "f"))
    config = ef.QuantConfig(weight=Auto(bits=4), effort="high", repair=False)
    result = ef.quantize(model, IDS, config=config)
    assert copies(result) == 1 and sqnr(TABLE[IDS], run(result, IDS)) > 17


def test_the_debugger_finds_the_error_of_a_table_in_blocks(tmp_path):
    model = tied(*HEADS["a Gemm"], gains=np.geomspace(1, 4, WIDTH, dtype="f"))
    result = ef.quantize(
        model, IDS, config=ef.QuantConfig(None, BLOCKS, effort="high", repair=False)
    )
    result.save(tmp_path / "q.onnx")
    found = debugged(model, IDS, quantized_model=tmp_path / "q.onnx").layer_statistics
    assert found["rows"]["sqnr"] == pytest.approx(sqnr(TABLE[IDS], run(result, IDS)), abs=1.5)
    assert 18 < found["y"]["sqnr"] < 28


@pytest.mark.parametrize("differs", ["its weights", "its rule"])
def test_a_table_keeps_its_own_codes_if_it_differs(differs):
    head = TABLE + (differs == "its weights") * normal(WORDS, WIDTH, seed=1, scale=0.05)
    config = ef.QuantConfig(None, BLOCKS)
    if differs == "its rule":
        config.add_name_config("rows", None, Auto())
    result = ef.quantize(tied("y = MatMul(h, head)", {"head": head.T.copy()}), config=config)
    assert copies(result) == 2 and sqnr(TABLE[IDS], run(result, IDS)) > 40
