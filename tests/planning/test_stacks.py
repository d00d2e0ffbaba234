"""Scripts for Accelerate, the Trainer and Lightning plan unchanged, and make the calls of two real ranks."""

import json
import os
import runpy
import sys
from pathlib import Path

import pytest
from torch.optim.optimizer import register_optimizer_step_post_hook

from tests.integration.launch import run_as_torchrun
from torch_ext._cli.main import main
from torch_ext._costs.pretend.dry_run import Logger
from torch_ext._costs.pretend.world import World

from .tools import result_of

pytestmark = pytest.mark.stacks
SCRIPTS = Path(__file__).parent / "scripts"


@pytest.fixture
def folder(tmp_path, monkeypatch):
    """With a pretrained model, and a checkpoint that the scripts would overwrite."""
    import tokenizers
    import transformers

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(dict(zip("_abc", range(4), strict=True)), "_"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="_").save_pretrained("pretrained")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    transformers.LlamaForCausalLM(transformers.LlamaConfig(vocab_size=8, **sizes)).save_pretrained(
        "pretrained"
    )
    Path("checkpoint/checkpoint-1").mkdir(parents=True)
    for name in (
        "model.safetensors",
        "optimizer.bin",
        "checkpoint-1/model.safetensors",
        "checkpoint-1/tokenizer.json",
    ):
        Path("checkpoint", name).write_text("three weeks")
    return tmp_path


def let_accelerate_shard_on_the_cpu():
    """It does so only on an accelerator, and would fall back to DDP."""
    from accelerate.state import AcceleratorState, DistributedType, PartialState

    initialize = AcceleratorState.__init__

    def with_fsdp(state, *args, fsdp_plugin=None, **kwargs):
        initialize(state, *args, **kwargs)
        if fsdp_plugin:
            state.distributed_type, state.fsdp_plugin = DistributedType.FSDP, fsdp_plugin
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)
            PartialState().distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = with_fsdp


def described(kind, input_bytes, output_bytes, **_):
    """The rooted calls carry pickles, such as a checkpoint's metadata, which differ between any two runs."""
    return kind if kind in ("broadcast", "gather", "scatter") else (kind, input_bytes, output_bytes)


def calls_of_third_step(folder, command):
    def body(rank):
        os.chdir(folder)
        os.environ["ACCELERATE_USE_CPU"] = "1"
        let_accelerate_shard_on_the_cpu()
        sys.argv, steps = command, []
        logger = Logger(World(2, rank), communicate=True)
        register_optimizer_step_post_hook(lambda *_: steps.append(len(logger.log)))
        with logger:
            runpy.run_path(command[0], run_name="__main__")
        return [described(**vars(call)) for call in logger.log[steps[1] : steps[2]]]

    return run_as_torchrun(body, 2, timeout=300)


def test_safetensors_load_onto_the_gpu_and_are_never_saved(folder):
    def load_and_save():
        from safetensors.torch import load_file, save_file

        weights = load_file("pretrained/model.safetensors", device="cuda")
        for name in ("checkpoint/model.safetensors", "new.safetensors"):
            save_file(weights, name)
        return weights["model.norm.weight"].is_cuda, weights["model.norm.weight"].sum().item()

    assert result_of(load_and_save) == [True, 32]
    assert Path("checkpoint/model.safetensors").read_text() == "three weeks"
    assert not Path("new.safetensors").exists()


@pytest.mark.parametrize("parallel", ["ddp", "fsdp"])
@pytest.mark.parametrize("stack", ["accelerate", "trainer", "lightning"])
def test_a_script_plans_unchanged(stack, parallel, folder, monkeypatch):
    def checkpoint():
        return {path: path.is_file() and path.read_text() for path in Path("checkpoint").rglob("*")}

    script, before = str(SCRIPTS / f"with_{stack}.py"), checkpoint()
    flags = ["--world-size", "2", "--json", "plan.json"]
    monkeypatch.setattr(sys, "argv", ["torch_ext", "plan", script, *flags, "--", parallel])
    assert main() == 0
    plan = json.loads(Path("plan.json").read_text())
    assert (plan["device"], checkpoint()) == ("cuda", before)
    planned = [[described(**call) for call in rank["collectives"]] for rank in plan["ranks"]]
    assert ("reduce_scatter" if parallel == "fsdp" else "all_reduce") in {call[0] for call in planned[0]}
    assert plan["ranks"][0]["memory"]["optimizer_state"] > 10_000
    Path("checkpoint").rename("kept")
    assert planned == calls_of_third_step(folder, [script, parallel])
