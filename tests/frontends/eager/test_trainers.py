"""Under each trainer, with a resume, the converted file has the trained model's loss."""

import sys

import numpy as np
import pytest

import eightfold as ef
from tests.frontends.eager.networks import IDS, run_on_two_ranks
from tests.support import float_kernels
from tests.support.packages import need

pytestmark = pytest.mark.extras
torch = need("torch")
nn, F = torch.nn, torch.nn.functional
X = torch.randn(64, 16, generator=torch.Generator().manual_seed(0))
Y = X[:, :4].argmax(1)
TEXTS = {"input_ids": IDS, "attention_mask": (IDS > 3).astype(int)}
FOUR_BITS = ef.QuantConfig(weight=ef.quanters.Auto(bits=4))


def assert_ships_as_trained(qat, logits_of, feeds, labels):
    """The file's loss is the trained model's, and far nearer to it than the float model's is."""

    def loss(logits):
        return float(F.cross_entropy(torch.as_tensor(logits), torch.as_tensor(labels)))

    result = ef.convert(qat)
    with torch.no_grad():
        shipped, trained = torch.tensor(result.predict(feeds)[0]), logits_of(qat.eval())
        ef.qat.set_enabled(qat, False)
        assert (shipped - trained).norm() < 0.2 * (logits_of(qat) - trained).norm()
    assert loss(shipped) == pytest.approx(loss(trained), abs=2e-3)
    return result


def test_lightning(tmp_path):
    lightning = need("lightning")

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 32))
            self.head = nn.Linear(32, 4)

        def forward(self, x):
            return self.head(F.relu(self.encoder(x)))

        def training_step(self, batch):
            return F.cross_entropy(self.head(F.relu(self.encoder(batch[0]))), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 1e-2)

    def fitted(epochs, data, **options):
        torch.manual_seed(0)
        qat = ef.prepare_qat(Classifier(), data, config=FOUR_BITS).train()
        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(max_epochs=epochs, default_root_dir=tmp_path, **quiet)
        trainer.fit(qat, torch.utils.data.DataLoader([*zip(X, Y, strict=True)], 16), **options)
        return qat, trainer.checkpoint_callback.best_model_path

    resumed, _ = fitted(4, X[:4], ckpt_path=fitted(2, X)[1])
    torch.testing.assert_close(resumed.state_dict(), fitted(4, X)[0].state_dict())
    assert_ships_as_trained(resumed, lambda model: model(X), X.numpy(), Y)


@pytest.mark.parametrize("adapter", [None, "before", "after"])
def test_hugging_faces_trainer_and_lora(adapter, tmp_path):
    transformers, peft = need("transformers"), need("peft")
    labels = np.arange(len(IDS)) % 2
    rows = [{**{k: x[i] for k, x in TEXTS.items()}, "labels": y} for i, y in enumerate(labels)]

    def prepared():
        torch.manual_seed(0)
        sizes = {"vocab_size": 40, "dim": 16, "hidden_dim": 32, "n_heads": 2, "n_layers": 1}
        config = transformers.DistilBertConfig(**sizes, initializer_range=0.2)
        model = transformers.DistilBertForSequenceClassification(config)
        lora = peft.LoraConfig("SEQ_CLS", target_modules=["q_lin", "lin1"])
        model = peft.get_peft_model(model, lora) if adapter == "before" else model
        model = ef.prepare_qat(model, TEXTS, config=FOUR_BITS, effort="fast")
        return peft.get_peft_model(model, lora) if adapter == "after" else model

    options = {"max_steps": 4, "save_steps": 2, "learning_rate": 1e-2, "use_cpu": True}
    arguments = transformers.TrainingArguments(tmp_path, report_to=[], **options)
    whole, resumed = prepared(), prepared()
    transformers.Trainer(whole, arguments, train_dataset=rows).train()
    transformers.Trainer(resumed, arguments, train_dataset=rows).train(
        str(tmp_path / "checkpoint-2")
    )
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict())
    assert all(x.any() for name, x in resumed.named_parameters() if "lora_B" in name)

    tensors = {name: torch.tensor(x) for name, x in TEXTS.items()}
    result = assert_ships_as_trained(resumed, lambda model: model(**tensors).logits, TEXTS, labels)
    assert float_kernels(result) == 2  # The products of two activations, and none for an adapter.
    assert not [node.name for node in result.model.graph.node if "lora" in node.name]


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(16, 32), nn.BatchNorm1d(32), nn.ReLU())
        self.head, self.spare = nn.Linear(32, 4), nn.Linear(32, 4)

    def forward(self, x, uses_spare=False):
        return self.spare(self.body(x)) if uses_spare else self.head(self.body(x))


def branching(data=X):
    torch.manual_seed(0)
    config = ef.QuantConfig(weight=ef.quanters.LearnedStep(bits=4))
    return ef.prepare_qat(Branching(), data, config=config, effort="fast").train()


def train_on_rank(rank, folder):
    from torch.distributed.checkpoint import load, save, state_dict
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def step(model, optimizer, **options):
        F.cross_entropy(model(X[rank::2], **options), Y[rank::2]).backward()
        optimizer.step()
        optimizer.zero_grad()

    def sharded():
        qat, mesh = branching(), init_device_mesh("cpu", (2,))
        for module in (qat.body[0], qat.body[1], qat.head, qat):
            fully_shard(module, mesh=mesh)
        return qat

    torch.set_num_threads(1)
    torch.distributed.init_process_group("gloo", f"file://{folder}/store", world_size=2, rank=rank)
    qat = branching()
    ddp = nn.parallel.DistributedDataParallel(qat, find_unused_parameters=True)
    optimizer = torch.optim.Adam(ddp.parameters(), 1e-2)
    with ddp.join():
        for _ in range(2 + 3 * rank):
            step(ddp, optimizer)
    with ddp.no_sync():
        ddp(X[rank::2]).sum().backward()
    step(ddp, optimizer, uses_spare=bool(rank))
    if rank == 0:
        qat(X)  # One rank alone may run the model, and must not wait for the other.
        torch.save(qat.state_dict(), f"{folder}/ddp.pt")

    qat = sharded()
    optimizer = torch.optim.Adam(qat.parameters(), 1e-2)
    for _ in range(3):
        step(qat, optimizer)
    with pytest.raises(ef.ModelError, match="sharded by FSDP"):
        ef.convert(qat)
    save(state_dict.get_model_state_dict(qat), checkpoint_id=f"{folder}/shards")
    resumed = sharded()
    load(state := state_dict.get_model_state_dict(resumed), checkpoint_id=f"{folder}/shards")
    state_dict.set_model_state_dict(resumed, state)
    assert torch.equal(resumed.eightfold_ranges, qat.eightfold_ranges)
    assert torch.equal(*(x.eightfold_steps.full_tensor() for x in (resumed, qat)))
    with torch.no_grad():  # Not `qat`'s, since each rank has normalization statistics of its own.
        logits = resumed.eval()(X)
    options = state_dict.StateDictOptions(full_state_dict=True)
    state = state_dict.get_model_state_dict(resumed, options=options)
    torch.save({"state": state, "logits": logits}, f"{folder}/fsdp{rank}.pt")
    torch.distributed.destroy_process_group()


def test_ddp_and_fsdp_on_two_processes(tmp_path):
    run_on_two_ranks("test_trainers", tmp_path)
    first, second = (torch.load(tmp_path / f"fsdp{rank}.pt") for rank in range(2))
    assert torch.equal(*(x["state"]["eightfold_ranges"] for x in (first, second)))
    for state in (torch.load(tmp_path / "ddp.pt"), first["state"]):
        qat = branching(X[:4])
        qat.load_state_dict(state)
        if state is first["state"]:
            torch.testing.assert_close(qat.eval()(X), first["logits"])
        assert_ships_as_trained(qat, lambda model: model(X), X.numpy(), Y)


if __name__ == "__main__":
    train_on_rank(int(sys.argv[1]), sys.argv[2])
