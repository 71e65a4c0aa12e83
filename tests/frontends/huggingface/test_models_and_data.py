"""Encoders with their heads, raw data in each form, and models that cannot be opened."""

import json
import shutil

import numpy as np
import pytest
from PIL import Image

import eightfold as ef
from eightfold.cli import main
from tests.support import run, sqnr
from tests.support.packages import need

pytestmark = [pytest.mark.extras, pytest.mark.filterwarnings("ignore:The calibration data varies")]
torch, transformers, hub = need("torch"), need("transformers"), need("huggingface_hub")
RANDOM = np.random.default_rng(0)
TEXTS = ["".join(RANDOM.choice([*"abcdefgh éß日"], 10 + at)) for at in range(24)]
CHAT = [{"role": "user", "content": "Hi"}]


def assert_same(model, folder, inputs):
    actual = run(folder / "onnx/model_quantized.onnx", {k: x.numpy() for k, x in inputs.items()})
    assert sqnr(model(**inputs).logits.detach(), actual) > 20


def test_a_text_classifier_in_one_command(folders, tmp_path, capfd):
    from tests.support.pretrained import made

    texts, out, source = tmp_path / "texts.txt", tmp_path / "out", folders("bert")
    texts.write_text("\r\n".join(TEXTS), "utf-8-sig")
    assert main(["quantize", str(source), "--data", str(texts), "-o", f"{out}/", "--json"]) == 0
    assert json.loads(capfd.readouterr().out)["verdict"] == "good"
    tokenizer = transformers.AutoTokenizer.from_pretrained(out)
    assert_same(made("bert")[0], out, tokenizer(["ab", "c d e"], padding=True, return_tensors="pt"))
    assert main(["inspect", str(out)]) == 0
    assert "bert.encoder.layer.0.output.dense/MatMul" in capfd.readouterr().out


def test_a_model_object_is_left_as_it_was(tmp_path):
    from tests.support.pretrained import made

    model, processor = made("vit")
    photos = [Image.fromarray(x) for x in RANDOM.integers(0, 256, (16, 40, 50, 3), "u1")]
    model.train().to(torch.bfloat16)
    ef.quantize((model, processor), photos).save(tmp_path / "out")
    assert model.training and model.dtype == torch.bfloat16
    assert model.config._attn_implementation == "sdpa"
    assert_same(model.float().eval(), tmp_path / "out", processor(photos[:3], return_tensors="pt"))
    assert (tmp_path / "out/preprocessor_config.json").is_file()
    with pytest.raises(ef.ModelError, match=r"pass both: ef.quantize\(\(model, tokenizer\)"):
        ef.quantize(model, photos)


def test_a_sound_encoder_takes_any_length_and_needs_no_data(loaded, tmp_path):
    from tests.support.pretrained import made

    model, extractor = made("wav2vec2")
    ef.quantize(loaded("wav2vec2")).save(tmp_path / "out")
    sound = RANDOM.normal(0, 0.1, 5000).astype("f")
    assert_same(model, tmp_path / "out", extractor(sound, sampling_rate=16000, return_tensors="pt"))


def test_labels_statistics_and_an_empty_first_text(loaded, folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    np.save("other.npy", np.zeros(3))
    model, texts = loaded("bert"), ["", *TEXTS]
    result = ef.quantize(model, texts)
    again = ef.quantize(model, statistics=ef.collect_statistics(model, texts))
    assert {x.format for x in again.plan.sites} == {x.format for x in result.plan.sites}
    classes = [int(result.predict(text)[0].argmax()) for text in TEXTS]
    labels = [f"label_{(x + (at < 6)) % 3}" for at, x in enumerate(classes)]
    assert result.verify({"text": TEXTS, "label": labels}).quantized_accuracy == 0.75
    assert result.verify(list(zip(TEXTS, classes, strict=True))).quantized_accuracy == 1


def test_labels_are_read_as_tools_write_them_and_an_unknown_one_is_named(loaded, caplog):
    records = [{"text": "a", "label": x} for x in (1.0, " Label_2 ", "good", "bad")]
    found = loaded("bert").model.reader.labelled(records)
    assert [label for _, label in found] == [1, 2, None, None]
    assert "Sample 3 has the label 'good'" in caplog.text and "'bad'" not in caplog.text


def test_photos_by_folder_or_record_have_their_labels(loaded, tmp_path):
    for name in ("1/a.png", "LABEL_3/b.png"):
        (tmp_path / name).parent.mkdir()
        Image.new("L", (9, 9)).save(tmp_path / name)
    (tmp_path / "list.jsonl").write_text('{"image": "1/a.png", "label": 4}')
    reader = loaded("vit").model.reader
    assert [label for _, label in reader.labelled(tmp_path)] == [1, 3]
    assert [label for _, label in reader.labelled(tmp_path / "list.jsonl")] == [4]


def test_other_frameworks_and_prepared_data_keep_their_own_front_ends(folders, tmp_path):
    from eightfold.frontends.huggingface import Request, requested
    from tests.support.pretrained import made

    shutil.copy(folders("bert") / "config.json", tmp_path)
    (tmp_path / "saved_model.pb").touch()
    model, rows = made("vit")[0], [{"image": None, "pixel_values": torch.zeros(3, 32, 32)}]
    assert requested(tmp_path, None)[0] == tmp_path
    assert requested(model, torch.utils.data.Subset(rows, [0]))[0] is model
    assert requested(model, [{"image": torch.zeros(1, 3, 32, 32)}])[0] is model
    request, texts = requested(model, iter(TEXTS))
    assert isinstance(request, Request) and list(texts) == TEXTS


def test_the_built_in_chats_suit_a_template_that_refuses_them():
    from eightfold.frontends.huggingface.samples import Texts
    from tests.support.pretrained import made

    model, tokenizer = made("llama")
    tokenizer.chat_template = "{{ raise_exception('System role not supported') }}"
    texts = tokenizer.batch_decode([x["input_ids"][0] for x in Texts(model, tokenizer).built_in()])
    assert len(texts) == 36 and texts[4].startswith("How do I get a coffee stain")


def test_every_form_of_text_gives_the_same_tokens(loaded, tmp_path):
    reader = loaded("llama").model.reader
    records = [{"text": "one", "id": 1}, "two", {"messages": CHAT}, CHAT]
    (tmp_path / "a.jsonl").write_text("\n\n".join(map(json.dumps, records)))
    texts = ["one", "two", "[user]Hi[assistant]", "[user]Hi[assistant]"]
    for data in (tmp_path / "a.jsonl", tmp_path, records, iter(texts)):
        found = [x["input_ids"][0] for x in reader.read(data)]
        assert loaded("llama").model.processor.batch_decode(found) == texts


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "a"}\n{oops', "one JSON value on each line"),
        ("a.jsonl", b'{"body": "a"}', "Sample 1 has the fields 'body'"),
        ("a.jsonl", b'"a"\n5', "Sample 2, a int, is not one of the texts"),
        ("a.txt", "é".encode("utf-16"), "not UTF-8"),
        ("a.txt", b"\n \n", "holds no text"),
        ("a.png", b"x", "holds no texts or chats"),
    ],
)
def test_bad_data_is_named_before_any_export(name, content, message, folders, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ef.DataError, match=message):
        ef.quantize(folders("llama"), tmp_path / name)


def test_the_tokenizers_settings_are_whole_and_no_other_file_is_copied(folders, tmp_path):
    from eightfold.cli.options import load_model

    folder = with_config(folders("bert"), tmp_path / "model")
    (folder / "tokenizer_config.json").write_text('{"model_max_length": 50}')
    (folder / "customers.txt").write_text("private")
    files = load_model(folder, trust=False).model.folder.side_files
    settings = json.loads(files["tokenizer_config.json"])
    assert (settings["pad_token"], settings["model_max_length"]) == ("[PAD]", 50)
    assert "customers.txt" not in files and "model.safetensors" not in files


def with_config(source, folder, **changes):
    shutil.copytree(source, folder)
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | changes))
    return folder


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["NextBigThing"]}, "not supported: Transformers .* has no NextBigThing"),
        ({"quantization_config": {}}, "quantized already"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "lacks the weights 'score.weight'"),
    ],
)
def test_a_folder_that_cannot_be_right_is_refused(changes, message, folders, tmp_path):
    with pytest.raises(ef.ModelError, match=message):
        ef.quantize(with_config(folders("llama"), tmp_path / "model", **changes))


def test_a_sentence_encoder_needs_no_head_of_its_pretraining(folders, tmp_path):
    folder = with_config(folders("bert"), tmp_path / "model", architectures=["BertForMaskedLM"])
    (folder / "modules.json").write_text("[]")
    outputs = ef.quantize(folder, TEXTS).model.graph.output
    assert outputs[0].name == "last_hidden_state"


def test_a_cache_of_another_kind_is_refused(folders):
    with pytest.raises(ef.ModelError, match="MambaForCausalLM is not supported: its cache"):
        ef.quantize(folders("mamba"))


def test_a_models_own_code_runs_only_if_it_is_trusted(folders, tmp_path, monkeypatch):
    from eightfold.cli.options import load_model

    own = {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "own.Own"}}
    folder, mark = with_config(folders("llama"), tmp_path / "model", **own), tmp_path / "ran"
    code = "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n"
    (folder / "own.py").write_text(f"{code}open({str(mark)!r}, 'w').close()")
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ef.ModelError, match="code of its own.*--trust"):
        ef.quantize(folder)
    assert not mark.exists()
    assert type(load_model(folder, trust=True).model.model).__name__ == "Own" and mark.exists()


@pytest.mark.parametrize(
    ("error", "message"),
    [("GatedRepoError", "it is gated"), ("RepositoryNotFoundError", "there is no such model")],
)
def test_the_hub_is_asked_only_for_a_name(error, message, folders, monkeypatch):
    def refuse(name, **options):
        kind = getattr(hub.errors, error)
        raise kind.__new__(kind, name)

    monkeypatch.setattr(hub, "snapshot_download", refuse)
    with pytest.raises(ef.ModelError, match=f"Cannot download hf://org/name: {message}"):
        ef.quantize("hf://org/name")
    with pytest.raises(ef.ModelError, match="does not exist"):
        ef.quantize("org/name")


def test_as_a_quantizer_of_the_exporter():
    from eightfold.compat.transformers import EightfoldQuantizer
    from tests.support.pretrained import made

    model, tokenizer = made("bert")
    batches = [tokenizer([x, x[::-1]], padding=True, return_tensors="pt") for x in TEXTS]
    quantizer = EightfoldQuantizer(calibration_dataset=batches[1:])
    config = transformers.exporters.OnnxConfig(dynamic=True, quantizer=quantizer)
    exported = transformers.exporters.OnnxExporter().export(model, dict(batches[0]), config=config)
    assert any(node.op_type == "QuantizeLinear" for node in exported.program.graph)
    assert 20 < sqnr(model(**batches[0]).logits.detach(), exported(**batches[0]).logits) < 80
