"""What the ranks of a survival test have in common."""

import itertools
import os
import signal

import pytest
import torch
import torch.distributed as dist

import torch_ext


def kill_self():
    os.kill(os.getpid(), signal.SIGKILL)


def interrupt(owner, name, call, action):
    """Runs `action` at the start of the method's `call`th call from now."""
    original, calls = getattr(owner, name), itertools.count(1)

    def interrupted(*arguments, **options):
        if next(calls) == call:
            action()
        return original(*arguments, **options)

    setattr(owner, name, interrupted)


def lose(victims, rank, device="cpu"):
    """The victims die, and the others return once the default group has failed."""
    with pytest.raises(dist.DistBackendError):
        try:
            dist.barrier()
        finally:  # Another victim may have been quicker.
            if rank in victims:
                kill_self()
        while True:
            tensor = torch.ones(4, device=device)
            dist.all_reduce(tensor)
            tensor.cpu()


def check_members(members, rank, device="cpu", group=None):
    """Asserts that the group is those ranks of the original job, in order."""
    assert (dist.get_rank(group), dist.get_world_size(group)) == (members.index(rank), len(members))
    tensor = torch.tensor([2.0**rank], device=device)
    dist.all_reduce(tensor, group=group)
    assert tensor.item() == sum(2**member for member in members)


def shrink_until(survivors, rank, size):
    """A rank that dies late in a shrink is a member of the new group, which then fails in its turn."""
    members = list(range(size))
    while True:
        members = [members[old] for old in torch_ext.shrink()]
        if members == survivors:
            return check_members(members, rank)
        with pytest.raises(dist.DistBackendError):
            while True:
                dist.barrier()
        assert torch_ext.group_info().failed_ranks
