"""Third-party trainers, entered the way that docs/compatibility.md describes.

They are imported inside the ranks, so that collecting this file does not need them.
"""

import importlib

import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import torch_ext
from tests.integration.launch import run_as_torchrun
from tests.integration.training import (
    CPU_ONLY,
    ROWS,
    STEPS,
    assert_all_match,
    batch,
    calls_served,
    loss_of,
    make_model,
    make_optimizer,
    train,
    weights_of,
)

pytestmark = pytest.mark.stacks

RANKS = 2


def run_framework(body):
    def checked(rank):
        weights = body(rank)
        assert any(call.startswith("all_reduce SUM float32") for call in calls_served())
        return weights

    return run_as_torchrun(checked, RANKS, env={**CPU_ONLY, "HF_HUB_OFFLINE": "1"}, timeout=500)


def make_language_model():
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=40, tie_word_embeddings=True, **sizes))


def sentences():
    tokens = torch.randint(40, (ROWS * len(STEPS), 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in tokens]


def train_language_model(model, optimizer, loader, backward=torch.Tensor.backward):
    for inputs in loader:
        optimizer.zero_grad()
        backward(model(**inputs).loss)
        optimizer.step()
    return weights_of(model)


@pytest.fixture(scope="module")
def one_process_language_model():
    model = make_language_model()
    return train_language_model(model, make_optimizer(model.parameters()), DataLoader(sentences(), ROWS))


def test_a_transformers_model_under_accelerate(one_process_language_model):
    def body(rank):
        from accelerate import Accelerator

        torch_ext.ensure_process_group()
        accelerator = Accelerator(cpu=True)
        model = make_language_model()
        prepared = accelerator.prepare(
            model, make_optimizer(model.parameters()), DataLoader(sentences(), ROWS // RANKS)
        )
        assert accelerator.gather(torch.tensor([rank])).tolist() == list(range(RANKS))
        return train_language_model(*prepared, accelerator.backward)

    assert_all_match(run_framework(body), one_process_language_model)


def test_a_transformers_model_under_trainer(one_process_language_model, tmp_path):
    def body(rank):
        from transformers import Trainer, TrainingArguments

        torch_ext.ensure_process_group()
        arguments = TrainingArguments(
            tmp_path,
            use_cpu=True,
            per_device_train_batch_size=ROWS // RANKS,
            num_train_epochs=1,
            train_sampling_strategy="sequential",
            lr_scheduler_type="constant",
            max_grad_norm=0,
        )
        model = make_language_model()
        optimizers = (make_optimizer(model.parameters()), None)
        Trainer(model, arguments, train_dataset=sentences(), optimizers=optimizers).train()
        return weights_of(model)

    assert_all_match(run_framework(body), one_process_language_model)


def test_lightning_ddp_strategy(tmp_path):
    def body(rank):
        import lightning
        from lightning.pytorch.strategies import DDPStrategy

        class Task(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.model = make_model()

            def training_step(self, inputs_and_targets):
                loss = loss_of(self.model, *inputs_and_targets)
                # An epoch's mean also averages the count of rows, which is an integer.
                self.log("rank", rank, on_epoch=True, sync_dist=True)
                return loss

            def configure_optimizers(self):
                return make_optimizer(self.parameters())

        rows = TensorDataset(*map(torch.cat, zip(*map(batch, STEPS), strict=True)))
        sampler = torch.utils.data.DistributedSampler(rows, RANKS, rank, shuffle=False)
        trainer = lightning.Trainer(
            accelerator="cpu",
            devices=RANKS,
            strategy=DDPStrategy(process_group_backend="myext"),
            max_epochs=1,
            logger=False,
            default_root_dir=tmp_path,
        )
        task = Task()
        trainer.fit(task, DataLoader(rows, ROWS // RANKS, sampler=sampler))
        assert trainer.callback_metrics["rank"] == (RANKS - 1) / 2
        return weights_of(task)

    assert_all_match(run_framework(body), train(make_model()))


@pytest.mark.parametrize("imported", ["before", "after"])
def test_ignites_auto_model(imported):
    def body(rank):
        if imported == "before":
            importlib.import_module("ignite.distributed")
        torch_ext.ensure_process_group()
        model = importlib.import_module("ignite.distributed").auto_model(make_model())
        train(model, rank, RANKS)
        return weights_of(model.module)

    assert_all_match(run_framework(body), train(make_model()))
