"""Language models from their names, beside ONNX Runtime's blocks, measured against PyTorch."""

import inspect
import logging
import tempfile
import textwrap
import time
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
import torch
import transformers
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import eightfold as ef
from benchmarks import measuring, samples
from benchmarks.page import Row
from eightfold.cli.options import load_model
from eightfold.evaluate.timing import idle_times

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
OTHERS = ("openai-community/gpt2", "EleutherAI/pythia-160m")
# None of these languages is among the texts that stand in for data.
LANGUAGES = """Het museum is op maandag gesloten, maar de tuin blijft het hele jaar open voor \
bezoekers. W zeszłym tygodniu pojechaliśmy nad jezioro, ale padało przez trzy dni bez przerwy. \
Huomenna lähdemme aikaisin, koska matka kylään kestää ainakin viisi tuntia. Chợ họp từ sáng sớm \
và bán đủ loại rau quả tươi. 주말에는 보통 친구들과 함께 산에 올라갑니다."""


def texts(tokenizer, data: Path | None) -> dict[str, np.ndarray]:
    """Batches of tokens that did not calibrate, by their columns' titles."""
    reviews = data and [row["sentence"] for row in samples.table(data, "sst2_dev")[:300]]
    sentences = " ".join(reviews or samples.sentences(None, "test"))
    prose, code, languages = (
        np.array(tokenizer(text, verbose=False).input_ids)
        for text in (sentences, inspect.getsource(textwrap.TextWrapper), LANGUAGES)
    )
    return {
        "KL": prose[:4096].reshape(32, 128),
        "KL, 1,024 tokens": prose[None, 4096:5120],
        "KL, code": code[None, -256:],
        "KL, other languages": languages[None],
    }


def feeds(session, tokens: np.ndarray, past: int = 0) -> dict:
    total = past + len(tokens)
    given = {"input_ids": tokens, "attention_mask": np.ones(total, np.int64)}
    given["position_ids"] = np.arange(past, total)
    return {
        x.name: given[x.name][None]
        if x.name in given
        else np.ones((1, x.shape[1], past, x.shape[3]), np.float32)
        for x in session.get_inputs()
    }


def kl_divergence(session, batch: np.ndarray, expected: list[torch.Tensor]) -> str:
    """With its margin, where there are several passages."""
    found = []
    for tokens, theirs in zip(batch, expected, strict=True):
        ours = torch.from_numpy(session.run(["logits"], feeds(session, tokens))[0][0])
        found.append((theirs.exp() * (theirs - ours.log_softmax(-1))).sum(-1).mean())
    return measuring.Score.mean(found).shown() if len(found) > 1 else f"{found[0]:.3f}"


def blocks(source: Path, to: Path, bits: int, size: int) -> None:
    options = {"block_size": size, "is_symmetric": bits == 8, "accuracy_level": 4}
    tool = MatMulNBitsQuantizer(str(source), bits=bits, **options)
    tool.process()
    tool.model.save_model_to_file(str(to))


def _rows(name: str, data: Path | None, folder: Path) -> Iterator[Row]:
    """All the tools start from one export, which is in none of their times."""
    model, source = load_model(Path(f"hf://{name}"), trust=False), folder / "float.onnx"
    ir.save(model.model.graph("model").model, source)
    own = samples.sentences(data, "calibration", 256)
    recipes = {
        "ORT, 8-bit blocks of 128": partial(blocks, source, bits=8, size=128),
        "Eightfold, no data": lambda to: ef.quantize(model).save(to),
    }
    if name == SMOLLM2 and data:
        recipes |= {
            "ORT, 4-bit blocks of 32": partial(blocks, source, bits=4, size=32),
            "Eightfold, `max_size=0.17`": lambda to: ef.tune(model, own, max_size=0.17).save(to),
        }
    reference = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    batches = texts(transformers.AutoTokenizer.from_pretrained(name), data)
    with torch.no_grad():
        expected = {
            title: [reference(torch.tensor(x[None])).logits[0].log_softmax(-1) for x in batch]
            for title, batch in batches.items()
        }
    rows, sessions = [], []
    for number, (recipe, job) in enumerate(recipes.items()):
        path, start = folder / f"{number}.onnx", time.process_time()
        job(path)
        seconds = time.process_time() - start
        sessions.append(measuring.session(path))
        row = {"Model": name.partition("/")[2], "File": recipe}
        row |= {x: kl_divergence(sessions[-1], batches[x], expected[x]) for x in batches}
        size = path.stat().st_size / model.model.float_bytes
        rows.append(row | {"Size": f"{size:.3f}", "CPU s": f"{seconds:.0f}"})
    for title, (count, past) in {
        "Prompt": (64, 0),
        "Step": (1, 512),
    }.items():
        runs = [partial(x.run, None, feeds(x, batches["KL"][0, :count], past)) for x in sessions]
        times = idle_times(runs, seconds=3)
        for row, each in zip(rows, times, strict=True):
            row[title] = f"{each / times[0]:.2f}"
    yield from rows


def generation(data: Path | None) -> Iterator[Row]:
    logging.disable(logging.INFO)  # Importing ONNX Runtime's tool turns every logger on.
    warnings.simplefilter("ignore", ef.EightfoldWarning)
    for name in (SMOLLM2, *OTHERS) if data else (SMOLLM2,):
        with tempfile.TemporaryDirectory() as folder:
            yield from _rows(name, data, Path(folder))
