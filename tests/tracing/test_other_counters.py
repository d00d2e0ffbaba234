"""Third-party counters work on one rank inside a dry run, as docs/counting.md says, and the job goes on.

They are imported inside the ranks, so that collecting this file does not need them.
"""

import copy

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

import torch_ext
from tests.ranks import run_ranks

from .cases import reduced

pytestmark = pytest.mark.stacks


class Gathers(nn.Module):
    """The second layer sees the rows of all ranks."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 8, bias=False), nn.Sequential(nn.Linear(8, 3, bias=False))
        self.register_buffer("queue", torch.zeros(2, 8))

    def forward(self, x):
        keys = self.first(x)
        torch.distributed.all_gather(list(self.queue.split(1)), keys.detach())
        return self.second(self.queue + keys)


def by_thop(model, x):
    import thop

    return thop.profile(model, (x,), verbose=False)[0]


def by_ptflops(model, x):
    from ptflops import get_model_complexity_info

    return get_model_complexity_info(model, (4,), as_strings=False, print_per_layer_stat=False)[0]


def by_calflops(model, x):
    from calflops import calculate_flops

    return calculate_flops(model, tuple(x.shape), print_results=False, output_as_string=False)[1]


def by_torchinfo(model, x):
    from torchinfo import summary

    return summary(model, input_data=x, verbose=0).total_mult_adds


def by_deepspeed(model, x):
    from deepspeed.profiling.flops_profiler import get_model_profile

    return get_model_profile(model, args=[x], print_profile=False, as_string=False)[1]


def by_torch(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops() // 2


COUNTERS = (by_thop, by_ptflops, by_calflops, by_torchinfo, by_deepspeed, by_torch)


def take_a_step(model, rank):
    model(torch.full((1, 4), rank + 1.0)).sum().backward()
    gradient = model.module.first.weight.grad
    torch.testing.assert_close(reduced(gradient), 2 * gradient)


def test_each_counts_a_copy_on_one_rank():
    def body(rank):
        model, counts = DistributedDataParallel(Gathers()), {}
        for counter in COUNTERS if rank == 0 else ():
            with torch_ext.dry_run():
                counts[counter.__name__] = counter(copy.deepcopy(model.module), torch.ones(1, 4))
        assert not model.module.queue.any()
        take_a_step(model, rank)
        return counts

    expected = {counter.__name__: 4 * 8 + 2 * 8 * 3 for counter in COUNTERS}
    assert run_ranks(body, 2, group_timeout=500, timeout=500) == [expected, {}]


def test_thops_buffers_can_be_removed_from_the_model_itself():
    def body(rank):
        model = DistributedDataParallel(Gathers())
        if rank == 0:
            with torch_ext.dry_run():
                by_thop(model.module, torch.ones(1, 4))
            assert "total_ops" in model.module.state_dict()
            for module in model.modules():
                for name in {"total_ops", "total_params"} & dict(module.named_buffers(recurse=False)).keys():
                    delattr(module, name)
        take_a_step(model, rank)
        return sorted(model.module.state_dict())

    assert run_ranks(body, 2) == [["first.weight", "queue", "second.0.weight"]] * 2
