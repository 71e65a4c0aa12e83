"""Models that generate: their folders, in the clients that users ship to."""

import json
import os
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest

import eightfold as ef
from tests.support import kernels, session
from tests.support.examples import run_example
from tests.support.packages import need, need_program

pytestmark = pytest.mark.extras
torch, transformers = need("torch"), need("transformers")
PROMPT, STEPS = "A long time ago", 24
TEXTS = [f"{word} is the word of day {at}, or so they say." for at, word in enumerate("abcdefgh")]


def ids_of(folder):
    return transformers.AutoTokenizer.from_pretrained(folder)(PROMPT).input_ids


def greedy(folder):
    """Plain ONNX Runtime: the tokens, and the logits from which each new one was taken."""
    run, tokens, found = session(folder / "onnx/model_quantized.onnx"), ids_of(folder), []
    past = {x.name: np.zeros((1, x.shape[1], 0, x.shape[3]), "f") for x in run.get_inputs()[3:]}
    new = list(tokens)
    for _ in range(STEPS):
        positions = np.arange(len(tokens) - len(new), len(tokens))[None]
        feeds = {"input_ids": [new], "attention_mask": [[1] * len(tokens)], **past}
        logits, *present = run.run(None, feeds | {"position_ids": positions})
        past, new = dict(zip(past, present, strict=True)), [int(logits[0, -1].argmax())]
        tokens, found = tokens + new, [*found, logits[0, -1]]
    return tokens, np.array(found)


def in_transformers_js(folder, task):
    modules = os.environ.get("TRANSFORMERS_JS")
    if not modules:
        (pytest.fail if os.environ.get("REQUIRE_EXTRAS") else pytest.skip)("needs Transformers.js")
    script = Path(__file__).with_name("generate.mjs")
    command = [need_program("node"), script, modules, folder, task, PROMPT]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "mixtral"])
def test_a_decoder_generates_as_in_pytorch(kind, folders, quantized):
    result, folder = quantized(kind)
    tokens, logits = greedy(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folders(kind))
    expected = model(torch.tensor([tokens])).logits[0, -STEPS - 1 : -1].detach().log_softmax(-1)
    kl = (expected.exp() * (expected - torch.tensor(logits).log_softmax(-1))).sum(-1).mean()
    assert kl < 0.005 and 0 < result.check.generation.kl_divergence < 0.005
    assert result.check.verdict == "good" and result.check.held_out
    weights = onnx.load(folder / "onnx/model_quantized.onnx").graph.initializer
    assert not [x.name for x in weights if x.data_type == x.FLOAT and np.prod(x.dims) > 2048]


def test_the_cache_is_not_copied_for_each_head_and_the_table_is_stored_once(quantized):
    result, _ = quantized("llama")
    graph = result.model.graph
    made_by = {name: node for node in graph.node for name in node.output}
    readers = {x.op_type for x in graph.node if any(n.startswith("present") for n in x.input)}
    assert readers == {"MatMul", "Transpose"} and made_by["present.0.key"].op_type == "Concat"
    assert kernels(result)["SimplifiedLayerNormalization"] >= 1
    assert sum(np.prod(x.dims) == 260 * 64 for x in graph.initializer) == 1


def test_transformers_js_writes_the_same_text(quantized):
    _, folder = quantized("llama")
    assert in_transformers_js(folder, "AutoModelForCausalLM") == greedy(folder)[0]


def test_genai_writes_the_same_text(quantized):
    genai, (_, folder) = need("onnxruntime_genai"), quantized("llama")
    model, ids = genai.Model(str(folder)), ids_of(folder)
    options = genai.GeneratorParams(model)
    options.set_search_options(max_length=len(ids) + STEPS, do_sample=False)
    generator = genai.Generator(model, options)
    generator.append_tokens(ids)
    while not generator.is_done():
        generator.generate_next_token()
    assert generator.get_sequence(0).tolist() == greedy(folder)[0]


def test_the_example_generates_text(folders, tmp_path):
    need("onnxruntime_genai")
    arguments = "--model", folders("llama"), "--prompt", "the", "--output", tmp_path / "int8"
    divergence, text = run_example("language_model", *arguments)
    assert 0 < divergence < 0.05 and len(text) > len("the") + 10


def test_an_encoder_decoder_generates_in_transformers_js(folders, quantized):
    result, folder = quantized("t5")
    assert list(result.parts) == ["encoder_model", "decoder_model_merged"]
    tokens = in_transformers_js(folder, "AutoModelForSeq2SeqLM")
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folders("t5"))
    logits = model(torch.tensor([ids_of(folder)]), decoder_input_ids=torch.tensor([tokens])).logits
    chosen = logits[0, :-1].gather(1, torch.tensor(tokens[1:])[:, None])[:, 0]
    assert len(tokens) > 8 and (logits[0, :-1].amax(1) - chosen).max() < 0.1
    # The first step has 10 matrices, and the later ones, the head and the table share them.
    graph = onnx.load(folder / "onnx/decoder_model_merged_quantized.onnx").graph
    cache = [f"past_key_values.0.{x}.{y}" for x in ("decoder", "encoder") for y in ("key", "value")]
    assert [x.name for x in graph.input][3:] == [*cache, "use_cache_branch"]
    branches = [attribute.g for node in graph.node for attribute in node.attribute]
    weights = [x for each in (graph, *branches) for x in each.initializer]
    assert sum(x.data_type == x.INT8 and np.prod(x.dims) >= 4096 for x in weights) == 11


def test_speech_from_sound_files(loaded, tmp_path):
    soundfile, random = need("soundfile"), np.random.default_rng(0)
    for at in range(8):
        soundfile.write(tmp_path / f"{at}.wav", random.normal(0, 0.1, (20000, 2)), 22050)
    result = ef.quantize(loaded("whisper"), tmp_path)
    assert result.check.held_out and result.check.generation.kl_divergence < 0.005
    unchecked = pytest.warns(ef.EightfoldWarning, match="not checked. Pass some sounds")
    with unchecked:
        without_data = ef.quantize(loaded("whisper"))
    assert without_data.verify(tmp_path).kl_divergence < 0.005


def test_the_figures_are_those_of_the_file_and_pytorch(folders, quantized):
    result, folder = quantized("llama")
    ids, run = np.array([ids_of(folder)]), session(result)
    feeds = {x.name: np.zeros((1, 2, 0, 16), "f") for x in run.get_inputs()[3:]}
    feeds |= {
        "input_ids": ids,
        "attention_mask": 0 * ids + 1,
        "position_ids": (0 * ids + 1).cumsum(1) - 1,
    }
    ours = torch.tensor(run.run(["logits"], feeds)[0][0]).log_softmax(-1)
    model = transformers.AutoModelForCausalLM.from_pretrained(folders("llama"))
    theirs = model(torch.tensor(ids), labels=torch.tensor(ids))
    expected, found = theirs.logits[0].detach().log_softmax(-1), result.verify([PROMPT]).generation
    kl = float((expected.exp() * (expected - ours)).sum(-1).mean())
    assert found.kl_divergence == pytest.approx(kl, 0.4)  # Single steps have narrower ranges.
    assert found.float_perplexity == pytest.approx(float(theirs.loss.detach().exp()), 1e-4)


def test_verify_sees_a_folder_that_is_not_the_models(loaded, quantized):
    _, folder = quantized("llama")
    right, wrong = (ef.verify(loaded(kind), folder, TEXTS) for kind in ("llama", "mistral"))
    assert (right.verdict, right.samples, right.generation.tokens) == ("good", 8, 8 * 39)
    assert right.generation.perplexity == pytest.approx(right.generation.float_perplexity, 0.02)
    assert right.generation.step_speed > 0 and not right.float_layers
    assert wrong.verdict == "ruined" and wrong.top1_agreement < 0.2
    with pytest.raises(ef.ModelError, match="has the graphs 'encoder_model'"):
        ef.verify(loaded("t5"), folder, TEXTS)
    with pytest.raises(ef.ModelError, match="no decoder with a cache for this Llama"):
        ef.verify(loaded("llama"), quantized("t5")[0].parts["decoder_model_merged"], TEXTS)


def test_the_debugger_and_rules_know_layers_by_module(loaded, quantized):
    config = ef.QuantConfig()
    config.add_name_config("model.layers.1.mlp.down_proj", ef.AUTO, ef.quanters.Auto(bits=2))
    result = ef.quantize(loaded("llama"), TEXTS, config=config)
    debugger = ef.QuantizationDebugger(loaded("llama"), TEXTS, quantized_model=result)
    assert debugger.ranking()[0].name == "model.layers.1.mlp.down_proj/MatMul"


def test_the_debugger_knows_the_corrected_biases_as_the_models_own(loaded, quantized):
    debugger = ef.QuantizationDebugger(loaded("gpt2"), TEXTS, quantized_model=quantized("gpt2")[1])
    assert debugger.verdict().healthy and not debugger.verdict().notes


def test_a_model_that_strays_gets_blocks_where_they_help_most(loaded, quantized, monkeypatch):
    before = quantized("llama")[0].check.generation.kl_divergence
    monkeypatch.setattr("eightfold.generative._NEAR_FLOAT", 0.85 * before)
    result = ef.quantize(loaded("llama"))
    assert result.check.generation.kl_divergence < 0.85 * before
    assert "a range for each block" in result.check.repairs[0]
    assert 0 < kernels(result)["MatMulNBits"] < 10
    assert ef.quantize(loaded("llama"), config=result.config).model == result.model


def test_a_size_budget_gives_a_smaller_folder_that_generates(loaded, quantized, tmp_path):
    kind = "llama"

    def size(folder):
        return sum(file.stat().st_size for file in folder.glob("onnx/*"))

    most = 0.9 * size(quantized(kind)[1]) / loaded(kind).model.float_bytes
    result = ef.tune(loaded(kind), TEXTS, max_size=most)
    result.save(tmp_path / "small")
    assert 0.9 * most < size(tmp_path / "small") / loaded(kind).model.float_bytes <= most
    assert kernels(result)["MatMulNBits"] and result.check.generation.kl_divergence < 0.05
    assert ef.quantize(loaded(kind), TEXTS, config=result.config).model == result.model
    folder = tmp_path / "small"
    assert in_transformers_js(folder, "AutoModelForCausalLM") == greedy(folder)[0]


def test_a_size_budget_covers_an_encoder_and_its_decoder_together(loaded, quantized):
    whole = loaded("t5").model.float_bytes
    size = sum(part.artifact.size() for part in quantized("t5")[0].parts.values()) / whole
    with pytest.raises(ef.ConfigError, match="smallest max_size that can be met"):
        ef.tune(loaded("t5"), TEXTS, max_size=0.1)
    result = ef.tune(loaded("t5"), TEXTS, max_size=min(0.9 * size, 1))
    assert result.size <= 0.9 * size and result.check.generation.kl_divergence < 0.05
    assert any(kernels(part)["MatMulNBits"] for part in result.parts.values())


def test_tuning_gives_up_speed_until_the_budget_is_met(loaded):
    easy = ef.tune(loaded("llama"), TEXTS, min_sqnr=10)
    hard = ef.tune(loaded("llama"), TEXTS, min_sqnr=easy.sqnr + 1.5)
    assert easy.met_budget and len(easy.trials) == 1 and not kernels(easy)["MatMulNBits"]
    assert hard.met_budget and hard.sqnr > easy.sqnr + 1.5 and kernels(hard)["MatMulNBits"]


def test_a_rule_may_name_a_layer_of_either_graph(loaded, quantized):
    config = ef.QuantConfig()
    config.add_name_config("encoder.block.0.layer.1.*")
    floats = ef.quantize(loaded("t5"), config=config).verify(TEXTS[:2]).float_layers
    assert len(floats) == 2 and all(x.startswith("encoder.block.0.layer.1.") for x in floats)
    config.add_name_config("decoder.blok.*")
    with pytest.raises(ef.ConfigError, match="matches nothing"):
        ef.quantize(loaded("t5"), config=config)
    debugger = ef.QuantizationDebugger(
        loaded("t5"), {"encoder_model": TEXTS}, quantized_model=quantized("t5")[1]
    )
    assert debugger.ranking()[0].name.startswith("encoder.")


def test_saving_replaces_only_an_earlier_result(quantized, folders, tmp_path):
    (result, _), out = quantized("llama"), tmp_path / "tiny-0.5b"
    result.save(out)
    result.save(out)
    assert (out / "tokenizer.json").read_bytes() == (
        folders("llama") / "tokenizer.json"
    ).read_bytes()
    (backup := out / "onnx/model_quantized.onnx.bak").write_text("mine")
    for taken in (out, folders("llama")):
        with pytest.raises(ef.OutputError, match="would be lost"):
            result.save(taken)
    assert backup.read_text() == "mine" and [*tmp_path.iterdir()] == [out]
    with pytest.raises(ef.OutputError, match="needs a folder"):
        quantized("t5")[0].save(tmp_path / "t5.onnx")
    encoder = quantized("t5")[0].parts["encoder_model"]
    encoder.save(tmp_path / "encoder.onnx")
    assert onnx.load(tmp_path / "encoder.onnx") == encoder.model
    with pytest.raises(ef.OutputError, match="one graph of a model"):
        encoder.save(tmp_path / "encoder")


def test_a_failed_save_leaves_the_old_folder(quantized, tmp_path, monkeypatch):
    (result, _), out = quantized("llama"), tmp_path / "out"
    result.save(out)
    before = {x: x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()}

    def full(*arguments):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(ef.OutputError, match="No space left"):
        result.save(out)
    assert {x: x.read_bytes() for x in tmp_path.rglob("*") if x.is_file()} == before
