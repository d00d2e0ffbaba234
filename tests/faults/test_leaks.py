"""Nothing outlives a group, or a job that is killed."""

import gc
import os
import re
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.faults.jobs import LARGE, await_marks, die, error_of, fresh_store, init_over_tcp, mark, open_files
from tests.ranks import job_folder, run_placed


def holdings():
    gc.collect()
    time.sleep(0.05)  # A thread that has been joined lingers in /proc for an instant.
    maps = Path("/proc/self/maps").read_text()
    return {
        "descriptors": len(open_files()),
        "threads": len(os.listdir("/proc/self/task")),
        "shared mappings": len(re.findall(r"^\S+ ...s ", maps, re.MULTILINE)),
    }, maps.count("\n")


def use(group, rank):
    """Starts every thread that a group has."""
    dist.all_reduce(torch.ones(4), group=group, async_op=True).get_future().wait()
    (dist.send if rank else dist.recv)(torch.ones(4), 1 - rank, group)


def fail(group, rank):
    use(group, rank)
    dist.barrier()
    error_of(dist.all_reduce, torch.ones(rank), group=group)


@pytest.mark.parametrize(
    ("placement", "work", "cycles"), [("aa", use, 1000), ("aa", fail, 100), ("ab", use, 40), ("ab", fail, 40)]
)
def test_create_and_destroy_cycles_leak_nothing(placement, work, cycles):
    def cycle(rank, times):
        for _ in range(times):
            group = dist.new_group()
            work(group, rank)
            dist.destroy_process_group(group)
        del group
        dist.barrier()
        return holdings()

    def body(rank):
        init_over_tcp(rank, 2)
        return cycle(rank, 5), cycle(rank, cycles)

    for (before, mappings_before), (after, mappings_after) in run_placed(
        body, placement, backend=None, timeout=200
    ):
        assert after == before
        assert mappings_after - mappings_before < 40  # malloc keeps arenas, and glibc the stacks of threads.


def test_destroy_frees_a_group_that_is_still_referred_to():
    def body(rank):
        before, _ = holdings()
        group = dist.new_group()
        use(group, rank)
        work = dist.barrier(group, async_op=True)
        work.wait()
        dist.destroy_process_group(group)
        return before, holdings()[0]

    for before, after in run_placed(body, "aa"):
        assert after == before


@pytest.mark.parametrize("placement", ["aaa", "aab"])
def test_killing_every_rank_leaves_no_file(placement, tmp_path):
    """Other jobs may use /dev/shm meanwhile, so this looks at the files that these ranks hold."""

    def files_in_use():
        mapped = re.findall(r"^\S+ ...s .*? (/.*)", Path("/proc/self/maps").read_text(), re.MULTILINE)
        return {name for name in [*mapped, *open_files().values()] if name.startswith("/")}

    def body(rank):
        if rank == 3:  # Not in the job: keeps the harness waiting until the others have been killed.
            await_marks(0, 1, 2)
            return [name for path in job_folder().glob("files-*") for name in path.read_text().splitlines()]
        before = files_in_use()
        dist.init_process_group("myext", store=fresh_store("job"), rank=rank, world_size=3)
        dist.all_reduce(torch.ones(LARGE))
        (job_folder() / f"files-{rank}").write_text("\n".join(files_in_use() - before))
        mark(rank)
        die()

    env = {"TMPDIR": str(tmp_path)}
    names = run_placed(body, f"{placement}z", backend=None, casualties=[0, 1, 2], env=env)[3]
    assert set(names) == {"/memfd:myext (deleted)"}
    assert not [path for path in tmp_path.rglob("*") if not path.is_dir()]
