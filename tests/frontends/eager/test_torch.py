"""A QAT module among PyTorch's own tools."""

import contextlib
import copy
import io
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

import eightfold as ef
from tests.frontends.eager.networks import (
    IDS,
    IMAGES,
    in_torch,
    made,
    outputs,
    residual,
    run_on_two_ranks,
    state_of,
    steps_apart,
    train,
)
from tests.support import float_kernels, normal, run_all, sqnr
from tests.support.packages import need

pytestmark = pytest.mark.extras


@pytest.fixture(scope="module")
def torch():
    return need("torch")


@pytest.fixture(scope="module")
def source():
    return made(in_torch(), residual)[0]


@pytest.fixture(scope="module")
def prepared(torch, source):
    labelled = torch.utils.data.TensorDataset(torch.tensor(IMAGES), torch.arange(32) % 5)
    return ef.prepare_qat(source, torch.utils.data.DataLoader(labelled, 8)).train()


def after_a_step(torch, qat, wrapped=lambda model: model):
    """The gradients and the ranges."""
    qat = copy.deepcopy(qat)
    wrapped(qat)(2 * torch.tensor(IMAGES)).float().square().mean().backward()
    return torch.cat([x.grad.ravel() for x in qat.parameters()]), qat.eightfold_ranges


def test_autocast(torch, prepared):
    mixed = after_a_step(torch, prepared, torch.autocast("cpu", torch.bfloat16))
    plain = after_a_step(torch, prepared)
    assert sqnr(plain[0], mixed[0]) > 15 and sqnr(plain[1][:2], mixed[1][:2]) > 50


def test_compile_makes_one_graph(torch, prepared):
    compiled = after_a_step(
        torch, prepared, lambda x: torch.compile(x, backend="aot_eager", fullgraph=True)
    )
    torch.testing.assert_close(compiled, after_a_step(torch, prepared))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(torch, prepared, reentrant):
    def checkpointed(qat):
        for block in qat.blocks:
            block.norm.momentum, own = 0.0, block.forward
            block.forward = lambda x, own=own: torch.utils.checkpoint.checkpoint(
                own, x, use_reentrant=reentrant
            )
        return qat

    found = after_a_step(torch, prepared, checkpointed)
    torch.testing.assert_close(found, after_a_step(torch, prepared), rtol=0, atol=0)


def test_threads_share_a_model(torch, prepared):
    qat, x, interval = copy.deepcopy(prepared).eval(), torch.tensor(IMAGES), sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(3) as pool:
            found = list(pool.map(lambda _: qat(x[:1]), range(45)))
    finally:
        sys.setswitchinterval(interval)
    torch.testing.assert_close(found, [qat(x[:1])] * 45)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_moving_average_of_the_state_loads(torch, prepared, in_place):
    average, resumed = copy.deepcopy(prepared), copy.deepcopy(prepared)
    state = average.state_dict()
    for name, x in prepared.state_dict().items():
        mean = 0.9999 * state[name] + (1 - 0.9999) * x
        state[name] = state[name].copy_(mean) if in_place else mean
    resumed.load_state_dict(average.state_dict() if in_place else state)
    torch.testing.assert_close(resumed.eightfold_quantizers, prepared.eightfold_quantizers)


def test_masks_and_cross_attention_prepared_in_inference_mode(torch):
    class Net(torch.nn.Module):
        def __init__(self):
            super().__init__()
            layer = torch.nn.TransformerEncoderLayer(8, 2, 8, 0.0, batch_first=True)
            self.encoder = torch.nn.TransformerEncoder(layer, 1)
            self.cross = torch.nn.MultiheadAttention(8, 2, batch_first=True)

        def forward(self, x, padding):
            memory = self.encoder(x, src_key_padding_mask=padding)
            x = self.encoder(x, torch.ones(5, 5, dtype=torch.bool).triu(1))
            return self.cross(x, memory, memory)[0]

    torch.manual_seed(0)
    model, padding = Net().eval(), np.arange(5) > 2 + np.arange(8)[:, None] % 3
    feeds = {"x": normal(8, 5, 8), "padding": padding}
    with torch.inference_mode():
        qat = ef.prepare_qat(model, feeds, effort="fast")
    assert sqnr(outputs(in_torch(), model, feeds)[0], outputs(in_torch(), qat, feeds)[0]) > 25
    result = ef.convert(train(in_torch(), qat, feeds, steps=1))
    assert float_kernels(result) == 6  # Two products of activations in each attention.
    assert steps_apart(outputs(in_torch(), qat, feeds), run_all(result, feeds)) < 1


def test_the_ranges_agree_on_every_rank(tmp_path):
    run_on_two_ranks("replicas", tmp_path)
    first, second = (np.load(tmp_path / f"{rank}.npz") for rank in range(2))
    for name in ("eightfold_ranges", "eightfold_quantizers", "head.weight"):
        np.testing.assert_array_equal(first[name], second[name])
    # The second rank's inputs are ten times as large, and have widened the first's range.
    assert first["eightfold_ranges"][1, 0] > 1.2 * first["start"][1, 0]


def test_data_parallel_and_exporters_are_refused(torch, source, prepared):
    with pytest.raises(ef.ModelError, match="DataParallel.*DistributedDataParallel"):
        ef.quantize(torch.nn.DataParallel(source), IMAGES)
    with pytest.raises(ef.ModelError, match="DataParallel"):
        prepared._replicate_for_data_parallel()
    with pytest.raises(ef.ModelError, match="eightfold.convert"):
        torch.export.export(prepared, (torch.tensor(IMAGES),))


def test_it_pickles_and_follows_the_model_to_another_device(torch):
    nn = torch.nn
    layers = nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.SiLU(True), nn.Flatten(), nn.Linear(144, 5)
    torch.save(qat := ef.prepare_qat(nn.Sequential(*layers), IMAGES), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.testing.assert_close(after_a_step(torch, loaded), after_a_step(torch, qat))
    # Any constant that stayed on the CPU, and any value read back, would fail here.
    result = loaded.to("meta")(torch.empty(2, 3, 8, 8, device="meta"))
    assert result.is_meta and result.shape == (2, 5)


def test_hugging_faces_trainer(torch, tmp_path):
    transformers = need("transformers")
    sizes = {"vocab_size": 40, "dim": 16, "hidden_dim": 32, "n_heads": 2, "n_layers": 1}
    torch.manual_seed(0)
    model = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**sizes))
    feeds = {"input_ids": IDS, "attention_mask": (IDS > 3).astype(int)}
    rows = [{**{k: x[i] for k, x in feeds.items()}, "labels": i % 2} for i in range(len(IDS))]
    qat = ef.prepare_qat(model, feeds)
    start = state_of(qat)["eightfold_ranges"]
    options = {"max_steps": 3, "save_steps": 2, "gradient_checkpointing": True, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], **options)
    transformers.Trainer(qat, arguments, train_dataset=rows).train()
    assert (state_of(qat)["eightfold_ranges"] != start).any()
    transformers.Trainer(qat, arguments, train_dataset=rows).train(str(tmp_path / "checkpoint-2"))
    result = ef.convert(qat)
    assert [x.name for x in result.model.graph.output] == ["logits"] and float_kernels(result) == 2
    assert steps_apart(outputs(in_torch(), qat.eval(), feeds), run_all(result, feeds)) < 1


def test_an_exported_file_answers_to_its_modules_paths_and_classes(torch, source, tmp_path):
    path = tmp_path / "model.onnx"
    torch.onnx.export(source, (torch.tensor(IMAGES),), path, verbose=False)
    names = [node.name for node in onnx.load(path).graph.node if node.op_type == "Conv"]
    config = ef.QuantConfig(repair=False)
    config.add_name_config(["head*", "blocks.0", names[0]])
    config.add_type_config("Block", ef.AUTO, ef.quanters.MinMax(bits=6))
    sites = ef.quantize(path, IMAGES, config=config).plan.sites
    bits = {site.layer: site.format.bits for site in sites if site.kind == "weight"}
    assert bits == dict.fromkeys(names[3:], 6) and len(bits) == 2
    by_class = ef.QuantConfig()
    by_class.add_type_config(torch.nn.Linear)
    assert "node_linear (Gemm): activation: float" in by_class.details(path)


def test_an_operation_that_onnx_lacks_is_named_with_its_line(torch):
    class Sorted(torch.nn.Linear):
        def forward(self, x):
            return torch.special.bessel_j0(super().forward(x))

    with pytest.raises(ef.ModelError, match=r"bessel_j0.* at .*test_torch.py, line \d+"):
        ef.quantize(Sorted(8, 4), IMAGES)


def test_a_fixed_batch_size_is_named_with_its_line(torch):
    class Fixed(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x.reshape(int(x.shape[0]), -1))

    with pytest.raises(ef.ModelError, match=r"test_torch.py, line \d+.*int\(x.shape"):
        ef.quantize(Fixed(192, 4), IMAGES)


PRECISIONS = """
import pytest, torch, numpy as np, eightfold as ef
b = torch.backends
def read():
    newer = b, b.cuda.matmul, b.cudnn.conv, b.cudnn.rnn, b.mkldnn.matmul
    found = [x.fp32_precision for x in newer]
    for older in (torch.get_float32_matmul_precision, lambda: b.cudnn.allow_tf32):
        try:
            found.append(older())
        except RuntimeError:
            found.append("mixed")
    return found
class Net(torch.nn.Linear):
    def forward(self, x):
        if not torch.compiler.is_exporting():
            assert "tf32" not in (now := read()) and now[5:] == ["highest", False], now
        return super().forward(x)
for setting in [
    "pass",
    "torch.set_float32_matmul_precision('medium'); b.cudnn.allow_tf32 = False",
    "b.cudnn.conv.fp32_precision = 'tf32'; b.cuda.matmul.fp32_precision = 'ieee'",
    "b.fp32_precision = 'tf32'",
]:
    exec(setting)
    before = read()
    ef.quantize(Net(8, 4), np.eye(8, dtype="f"), effort="fast")
    with pytest.raises(ef.ModelError):
        ef.quantize(Net(9, 4), np.eye(8, dtype="f"))
    assert read() == before, setting
"""


def test_the_module_runs_without_tf32_and_the_settings_are_put_back(torch):
    """In a process of its own, since PyTorch has no way back to its first settings."""
    subprocess.run([sys.executable, "-c", PRECISIONS], check=True)


def test_weights_that_a_pass_writes_to_are_put_back(torch):
    model = torch.nn.Sequential(torch.nn.Embedding(40, 8, max_norm=0.5), torch.nn.Linear(8, 4))
    before = state_of(model)
    with contextlib.suppress(ef.ModelError):
        ef.quantize(model, IDS, effort="fast")
    np.testing.assert_equal(state_of(model), before)
