"""DistilBERT in PyTorch, distilled from its float model by the recipes of docs/qat.md."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import torch
import transformers

import eightfold as ef
from benchmarks import samples
from benchmarks.models import DISTILBERT
from benchmarks.modules import distilbert, sentiment
from benchmarks.page import Row
from tests.frontends.eager.networks import in_torch, outputs
from tests.support import session, sqnr

STEPS = 80


def spliced(data: Path) -> Iterator[dict]:
    """Endless batches of two phrases joined. The 512 whole sentences are too few."""
    texts = [row["sentence"] for row in samples.table(data, "sst2_calibration")]
    for row in samples.table(data, "stsb_calibration"):
        texts += [row["sentence1"], row["sentence2"]]
    encode, rng = transformers.AutoTokenizer.from_pretrained(DISTILBERT), np.random.default_rng(0)

    def phrase(may_end: bool) -> list[str]:
        words, length = texts[rng.integers(len(texts))].split(), rng.integers(3, 8)
        if may_end and rng.random() < 0.7:  # Most real texts end in a full stop.
            return words[-length:]
        return words[rng.integers(max(len(words) - length, 0) + 1) :][:length]

    while True:
        joined = [" ".join(phrase(False) + phrase(True)) for _ in range(8 * 32)]
        joined.sort(key=lambda text: len(encode(text).input_ids))  # Padding only costs time.
        for at in rng.permutation(8):
            batch = joined[32 * at : 32 * at + 32]
            yield encode(batch, padding=True, return_tensors="pt", return_token_type_ids=False)


def minimize(loss_of, parameters, rate: float, items: list) -> None:
    optimizer = torch.optim.Adam(parameters, rate)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, len(items))
    for item in items:
        loss_of(item).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()


def distil(qat, model, batches: list, rate: float) -> None:
    """Trains the vectors alone. So few steps on the matrices would only spoil GPTQ's codes."""

    def loss_of(batch):
        with torch.no_grad():
            taught = model(**batch, output_hidden_states=True)
        found, is_real = qat(**batch, output_hidden_states=True), batch["attention_mask"] > 0
        states = (each.hidden_states[-1][is_real] for each in (found, taught))
        distance = torch.nn.functional.mse_loss
        return distance(found.logits, taught.logits) + 10 * distance(*states)

    for parameter in qat.parameters():
        parameter.requires_grad_(parameter.ndim < 2)
    minimize(loss_of, qat.train().parameters(), rate, batches)


def sensitivity(model, batches: list):
    """The second moment of the gradient of the model's decision by a token's embedding."""
    total = 0
    for batch in batches:
        mask = batch["attention_mask"]
        embedded = model.get_input_embeddings()(batch["input_ids"]).detach().requires_grad_()
        logits = model(inputs_embeds=embedded, attention_mask=mask).logits
        gradient = torch.autograd.grad(logits.diff().sum(), embedded)[0][mask > 0]
        # A few ambiguous texts have most of the gradient, and must not decide alone.
        gradient = gradient / gradient.norm(dim=1, keepdim=True).sqrt()
        total = total + gradient.T @ gradient
    return total


def train_table(table, wanted, moment) -> None:
    """Moves every row's rounding error into directions that matter little, in the text or not."""

    def loss_of(ids):
        error = table(ids) - wanted
        return (error * (error.detach() @ moment)).sum()

    minimize(loss_of, table.parameters(), 2e-4, [torch.arange(len(wanted))] * 30)


def four_bits(data: Path) -> Iterator[Row]:
    model = distilbert(dropout=0.0, attention_dropout=0.0, seq_classif_dropout=0.0)
    calibration = sentiment(data, "sst2_calibration")[0][:8]
    batches = list(islice(spliced(data), STEPS))
    rows = sorted(samples.table(data, "sst2_dev"), key=lambda row: len(row["sentence"]))
    labels = np.array([int(row["label"]) for row in rows])
    unseen = sorted(samples.sentences(data, "test", 800), key=len)  # These chose no recipe.
    parts = [
        samples.tokenized(DISTILBERT, texts, list(calibration[0]))
        for texts in ([row["sentence"] for row in rows], unseen)
    ]
    nn = in_torch()
    wanted, wanted_too = (np.concatenate([outputs(nn, model, x)[0] for x in xs]) for xs in parts)

    def row(name: str, result) -> Row:
        file = session(result)
        found, found_too = (np.concatenate([file.run(None, x)[0] for x in xs]) for xs in parts)
        return {
            "File": name,
            "SQNR": f"{sqnr(wanted, found):.1f}",
            "Accuracy": f"{np.mean(found.argmax(1) == labels):.1%}",
            "Labels as float": f"{np.mean(found.argmax(1) == wanted.argmax(1)):.1%}",
            "SQNR on STS": f"{sqnr(wanted_too, found_too):.1f}",
            "Changed on STS": str(np.sum(found_too.argmax(1) != wanted_too.argmax(1))),
        }

    qat = ef.prepare_qat(model, calibration)
    yield row("8 bits, at step 0", ef.convert(qat))
    # The control changes nothing that matters in float, but tips roundings, as any training does.
    bias = qat.distilbert.embeddings.LayerNorm.bias.data
    original = bias.clone()
    bias += 1e-5 * torch.randn(len(bias), generator=torch.Generator().manual_seed(0))
    yield row("8 bits, at step 0, with noise of 1e-5 on one bias", ef.convert(qat))
    bias.copy_(original)
    distil(qat, model, batches[:20], 1e-5)
    yield row("8 bits, after 20 steps", ef.convert(qat))

    config = ef.QuantConfig(weight=ef.quanters.Auto(bits=4))
    yield row("4 bits, `quantize`", ef.quantize(model, calibration, config=config))
    qat = ef.prepare_qat(model, calibration, config=config, effort="high")
    yield row("4 bits, high effort, at step 0", ef.convert(qat))
    moment = sensitivity(model, batches[:16])
    for name in ("word_embeddings", "position_embeddings"):
        table, source = (getattr(x.distilbert.embeddings, name) for x in (qat, model))
        train_table(table, source.weight.detach(), moment)
    distil(qat, model, batches, 6e-4)
    yield row("4 bits, trained", ef.convert(qat))

    config.add_type_config(torch.nn.Embedding, weight=ef.quanters.Auto(bits=8))
    yield row(
        "4 bits with 8-bit tables, `quantize`", ef.quantize(model, calibration, config=config)
    )
    qat = ef.prepare_qat(model, calibration, config=config, effort="high")
    distil(qat, model, batches, 6e-4)
    yield row("4 bits with 8-bit tables, trained", ef.convert(qat))
