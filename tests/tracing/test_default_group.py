"""ensure_process_group keeps, joins or makes the default group."""

import io

import pytest
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import torch_ext
from tests.ranks import run_ranks

from .jobs import run_python


def test_a_pickled_ddp_model_loads_without_a_job():
    def save(rank):
        file = io.BytesIO()
        model = DistributedDataParallel(torch.nn.Linear(2, 1))
        torch.save(model, file)
        return file.getvalue(), model(torch.ones(2)).item()

    data, expected = run_ranks(save, 2, backend="gloo")[0]

    def load(rank):
        group = torch_ext.ensure_process_group()
        assert torch_ext.ensure_process_group() is group is dist.group.WORLD
        model = torch.load(io.BytesIO(data), weights_only=False)
        return dist.get_backend(), dist.get_world_size(), model(torch.ones(2)).item()

    assert run_ranks(load, 1, backend=None) == [("myext", 1, expected)]


def test_an_existing_group_is_kept():
    def body(rank):
        before = dist.group.WORLD
        return torch_ext.ensure_process_group() is before, dist.get_backend()

    assert run_ranks(body, 2, backend="gloo") == [(True, "gloo")] * 2


def test_torchrun_is_joined(tmp_path):
    script = tmp_path / "main.py"
    script.write_text(
        "import torch, torch.distributed as dist, torch_ext\n"
        "total = torch.tensor(torch_ext.ensure_process_group().rank() + 1)\n"
        "dist.all_reduce(total)\n"
        "if dist.get_rank() == 0:\n"
        "    print(dist.get_backend(), total.item())\n"
        "dist.destroy_process_group()\n"
    )
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    assert run_python("-m", "torch.distributed.run", "--nproc-per-node=2", *rendezvous, script) == "myext 3\n"


def test_one_of_several_ranks_does_not_carry_on_alone():
    def body(rank):
        with pytest.raises(ValueError, match="MASTER_ADDR"):
            torch_ext.ensure_process_group()
        return dist.is_initialized()

    assert run_ranks(body, 1, backend=None, env={"RANK": "1", "WORLD_SIZE": "2", "MASTER_ADDR": ""}) == [
        False
    ]
