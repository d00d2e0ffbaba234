"""MYEXT_REPLACE serves the groups that a program asks of gloo or NCCL."""

import contextlib
import io
import os
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh

import torch_ext
from tests.faults.jobs import await_marks, error_of, fresh_store, mark
from tests.integration.training import CPU_ONLY, assert_all_match, make_model, train
from tests.jobs import run_fresh
from tests.placements import SHARED_PAIR
from tests.ranks import init_group, run_ranks

GLOO = {**CPU_ONLY, "MYEXT_REPLACE": "gloo"}


def is_served(group=None):
    try:
        return bool(torch_ext.group_info(group).replaces)
    except ValueError:
        return False


def appearance(group):
    """What a program can learn of a group's backend, and a sum."""
    tensor = torch.ones(2)
    with torch.profiler.profile() as profile:
        dist.all_reduce(tensor, group=group)
    events = {event.name for event in profile.events() if event.name.endswith(":all_reduce")}
    if is_served(group):  # On gloo itself, these two depend on the plug-ins that are registered.
        assert group.name() == "gloo" and group._get_sequence_number_for_group() > 0
    return dist.get_backend(group), dist.get_backend_config(group), events, tensor.tolist()


@pytest.mark.parametrize("hosts", ["aa", "ab"])
def test_a_served_group_looks_like_gloo_however_it_is_named(hosts):
    def body(rank):
        seen, served = [], []
        for turn, backend in enumerate([None, "gloo", "GLOO", "cpu:gloo", "cpu:gloo,cuda:gloo"]):
            dist.init_process_group(backend, store=fresh_store(turn), rank=rank, world_size=2)
            mesh = init_device_mesh("cpu", (2, 1))
            groups = [dist.group.WORLD, dist.new_group(), mesh.get_group(0)]
            groups.append(dist.new_group(backend="gloo", pg_options=dist.ProcessGroupGloo._Options()))
            dist.monitored_barrier(groups[-1], timedelta(seconds=30))
            seen += map(appearance, groups)
            served += map(is_served, groups)
            dist.destroy_process_group()
        return seen, set(served)

    def run(setting):
        return run_ranks(
            body,
            2,
            backend=None,
            env=lambda rank: {**CPU_ONLY, "MYEXT_REPLACE": setting, "MYEXT_HOST_ID": hosts[rank]},
        )

    for (on_gloo, gloo_served), (on_ours, ours_served) in zip(run(""), run(" Gloo ,"), strict=True):
        assert on_ours == on_gloo
        assert (gloo_served, ours_served) == ({False}, {True})


@pytest.mark.parametrize("level", ["OFF", "DETAIL"])
def test_ddps_logger_does_not_read_our_backend_as_gloos(level):
    def body(rank):
        dist.set_debug_level_from_env()
        init_group(rank, 2, "gloo")
        model = torch.nn.parallel.DistributedDataParallel(make_model())
        assert "gloo_num_threads" not in model._get_ddp_logging_data()
        assert is_served() and dist.group.WORLD.name() == "gloo"
        return train(model, rank, 2)

    results = run_ranks(body, 2, backend=None, env={**GLOO, "TORCH_DISTRIBUTED_DEBUG": level})
    assert_all_match(results, train(make_model()))


def test_rank_0_says_so_once_even_if_it_is_no_member():
    def body(rank):
        with contextlib.redirect_stderr(io.StringIO()) as errors:
            init_group(rank, 3)
            said_at_first = errors.getvalue()
            groups = [dist.new_group([1, 2], backend="gloo"), dist.new_group(backend="gloo")]
        assert said_at_first == "" and not is_served()
        assert torch_ext.group_info(groups[1]).replaces == ("gloo",)
        return errors.getvalue()

    assert run_ranks(body, 3, backend=None, env=GLOO) == [
        "myext: serving this job's gloo groups, as MYEXT_REPLACE asks\n",
        "",
        "",
    ]


def test_only_the_named_backend_is_replaced():
    def body(rank):
        dist.all_reduce(tensor := torch.ones(1))
        return is_served(), tensor.item()

    assert run_ranks(body, 2, backend="gloo", env={"MYEXT_REPLACE": "nccl"}) == [(False, 2)] * 2


def test_one_backend_of_ours_serves_gloo_and_nccl_together():
    def body(job):
        os.environ["MYEXT_REPLACE"] = "nccl,gloo"
        backend = f"cpu:gloo,{job.device.type}:nccl"
        job.init(backend=backend)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            job.check_group()
            dist.broadcast(torch.ones(1), 0)
        assert {"nccl:all_reduce", "gloo:broadcast"} <= {event.name for event in profile.events()}
        assert (dist.get_backend(), dist.group.WORLD.name()) == (backend, "nccl")
        info = torch_ext.group_info()
        assert (info.replaces, info.gpu_route) == (("gloo", "nccl"), "shared")

    run_fresh(SHARED_PAIR, body)


def test_an_unknown_backend_is_named():
    def body(rank):
        with pytest.raises(ValueError, match="MYEXT_REPLACE='gloo, mpi': 'mpi' is not one of gloo, nccl"):
            init_group(rank, 1, "gloo")

    run_ranks(body, 1, backend=None, env={"MYEXT_REPLACE": "gloo, mpi"})


def test_ranks_that_replace_different_backends_get_an_error():
    messages = run_ranks(
        lambda rank: error_of(init_group, rank, 2, "gloo"),
        2,
        backend=None,
        env=lambda rank: {"MYEXT_REPLACE": ["gloo", "gloo,nccl"][rank]},
    )
    assert all("rank 1: MYEXT_REPLACE is gloo,nccl, but gloo on rank 0" in message for message in messages)


@pytest.mark.parametrize("odd", [0, 2])
def test_a_rank_that_goes_to_gloo_itself_is_named(odd):
    def body(rank):
        if rank == odd:
            return init_group(rank, 3, "gloo", timeout=600)
        message = error_of(init_group, rank, 3, "gloo", timeout=600)
        mark(rank)
        await_marks(*{0, 1, 2} - {odd})
        return message

    messages = run_ranks(
        body, 3, backend=None, env=lambda rank: {} if rank == odd else GLOO, casualties=[odd], timeout=40
    )
    assert [f"rank {odd} went to gloo itself" in str(message) for message in messages] == [
        rank != odd for rank in range(3)
    ]
