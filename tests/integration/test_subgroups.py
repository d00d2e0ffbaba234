from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks.post_localSGD_hook import (
    PostLocalSGDState,
    post_localSGD_hook,
)
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

import torch_ext
from tests.integration.training import CPU_ONLY, batch, loss_of, make_model, make_optimizer, train, weights_of
from tests.ranks import run_ranks


def members_by_all_gather(group):
    members = [None] * dist.get_world_size(group)
    dist.all_gather_object(members, dist.get_rank(), group)
    return members


def test_the_last_subgroup_is_smaller():
    def body(rank):
        mine, subgroups = torch_ext.new_subgroups(2)
        assert subgroups == [
            mine if index == rank // 2 else dist.GroupMember.NON_GROUP_MEMBER for index in range(3)
        ]
        members = members_by_all_gather(mine)
        for subgroup in subgroups:
            dist.destroy_process_group(subgroup)
        return members

    assert run_ranks(body, 5) == [[0, 1], [0, 1], [2, 3], [2, 3], [4]]


def test_a_size_that_divides_the_world_gives_torchs_subgroups():
    def body(rank):
        for size in (1, 2, 4):
            ours, torchs = (split(size)[0] for split in (torch_ext.new_subgroups, dist.new_subgroups))
            assert members_by_all_gather(ours) == members_by_all_gather(torchs)

    run_ranks(body, 4)


def test_torchs_keyword_arguments_apply():
    def body(rank):
        parent = dist.new_group([0, 2, 3])
        if rank == 1:
            with pytest.raises(ValueError, match="rank 1 cannot split a group that it is not in"):
                torch_ext.new_subgroups(2, parent)
            return None
        timeout = timedelta(seconds=77)
        mine, _ = torch_ext.new_subgroups(
            group_size=2, group=parent, timeout=timeout, backend="gloo", group_desc="pairs"
        )
        assert (dist.get_backend(mine), mine.group_desc) == ("gloo", "pairs")
        assert mine._get_backend(torch.device("cpu")).options._timeout == timeout
        return members_by_all_gather(mine)

    assert run_ranks(body, 4) == [[0, 2], None, [0, 2], [3]]


def test_bad_arguments_raise_and_leave_the_group_usable():
    split, averager = torch_ext.new_subgroups, torch_ext.HierarchicalModelAverager
    mistakes = [
        (dist.new_subgroups, [2], ValueError, "must be divisible"),
        (split, [0], ValueError, r"group_size \(0\) must be positive"),
        (split, [-1], ValueError, "must be positive"),
        (split, [4], ValueError, r"group_size \(4\) must not exceed the world size \(3\)"),
        (split, [1.5], TypeError, "must be an integer, not 1.5"),
        (split, [], ValueError, "defaults to the number of GPUs"),
        (averager, [], ValueError, "must not be empty"),
        (averager, [{2: 0, 4: 3}], ValueError, "must be positive"),
        (averager, [{2: 4, 4: 3}], ValueError, "must not exceed"),
        (averager, [{2: 1, 4: 2}], ValueError, "must be equal to the size"),
        (averager, [{0: 2, 4: 3}], ValueError, "must be a positive value"),
        (averager, [{4: 2, 2: 3}], ValueError, "must rise"),
        (averager, [{2: 2, 4: 3}, -1], ValueError, "warmup_steps"),
    ]

    def body(rank):
        for function, arguments, error, message in mistakes:
            with pytest.raises(error, match=message):
                function(*arguments)
        assert dist.get_pg_count() == 1
        return members_by_all_gather(None)

    assert run_ranks(body, 3, env=CPU_ONLY) == [[0, 1, 2]] * 3


WARMUP_STEPS = 2
LOCAL_STEPS = range(8)  # Ends between two averagings, where the ranks differ.


def average(tensors):
    mean = torch.stack(tensors).mean(0)
    for tensor in tensors:
        tensor.copy_(mean)


def simulate_post_local_sgd(world_size):
    """Every rank's weights, from one process: pairs average every 2 steps, and all ranks every 4."""
    models = [make_model() for _ in range(world_size)]
    optimizers = [make_optimizer(model.parameters()) for model in models]
    replicas = list(zip(*(model.parameters() for model in models), strict=True))
    for step in LOCAL_STEPS:
        for rank, model in enumerate(models):
            model.zero_grad()
            loss_of(model, *batch(step, rank, world_size)).backward()
        if step < WARMUP_STEPS:
            for copies in replicas:
                average([copy.grad for copy in copies])
        for optimizer in optimizers:
            optimizer.step()
        if step >= WARMUP_STEPS and step % 2 == 0:
            size = world_size if step % 4 == 0 else 2
            for copies in replicas:
                for first in range(0, world_size, size):
                    average([copy.data for copy in copies[first : first + size]])
    return [weights_of(model) for model in models]


@pytest.mark.parametrize("bucket_view", [False, True])
@pytest.mark.parametrize("world_size", [3, 4])
def test_post_local_sgd_matches_one_process(world_size, bucket_view):
    def body(rank):
        model = DDP(make_model(), gradient_as_bucket_view=bucket_view)
        state = PostLocalSGDState(None, None, WARMUP_STEPS, post_local_gradient_allreduce=False)
        model.register_comm_hook(state, post_localSGD_hook)
        averager = torch_ext.HierarchicalModelAverager({2: 2, 4: world_size}, warmup_steps=WARMUP_STEPS)
        optimizer = PostLocalSGDOptimizer(make_optimizer(model.parameters()), averager)
        weights = train(model, rank, world_size, optimizer=optimizer, steps=LOCAL_STEPS)
        assert optimizer.state_dict()["step"] == len(LOCAL_STEPS)
        return weights

    torch.testing.assert_close(run_ranks(body, world_size, env=CPU_ONLY), simulate_post_local_sgd(world_size))
