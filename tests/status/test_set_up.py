"""`status` and the stall warning while ranks wait in init_process_group or new_group."""

import os
import re
import time

import pytest
import torch.distributed as dist

from tests.faults.jobs import await_marks, mark
from tests.ranks import init_group, job_folder, run_placed
from tests.status.jobs import (
    announce,
    functions_of,
    in_the_loader,
    look,
    pids_of,
    run_observed,
    steady,
    waiting,
)
from torch_ext._backend.segment import links_of
from torch_ext._cli.status.text import describe


@pytest.mark.parametrize(("late", "come"), [((1, 3), (0, 2)), ((0, 2), (1, 3))])
def test_the_ranks_that_have_not_come_are_named(late, come):
    def warnings_of(pid):
        return re.findall(f"myext: .* {pid}$", (job_folder() / "log").read_text(), re.MULTILINE)

    def observe():
        pids = pids_of(come)
        while not all(any(links_of(pid)) for pid in pids) or not warnings_of(pids[0]):
            time.sleep(0.05)
        job = look(pids, lambda job: tuple(job.roots) == late)
        alone = look(pids[:1], lambda job: tuple(job.roots) == late)  # As if the other were on another host.
        while f"for ranks {late[0]}, {late[1]}." not in (line := warnings_of(pids[0])[-1]):
            time.sleep(0.05)
        mark("seen")
        return pids, job, alone, line

    def body(rank):
        os.dup2(os.open(job_folder() / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        if rank == 4:
            return observe()
        await_marks("seen") if rank in late else announce(rank)
        init_group(rank, 4)
        dist.barrier()

    pids, job, alone, line = run_placed(body, "aaaaa", backend=None, env={"MYEXT_STALL_WARNING": "1"})[-1]
    them, these = (f"ranks {first}, {second}" for first, second in (late, come))
    assert steady(describe(job)).splitlines() == [
        f"job of 4 ranks, stuck for N s: all wait for {them}",
        f'  {these}  wait in init_process_group (in "default") for {them}',
        f"  {them}  are not there yet: still starting, held up in earlier code, or never launched",
    ]
    assert [rank.pid for rank in job.ranks if rank.rank in come] == pids
    assert steady(describe(alone)) == steady(describe(job))
    assert re.sub(r"[\d.]+ s", "N s", line) == (
        f'myext: init_process_group (group "default") has waited N s for {them}. '
        f"To see why: python -m torch_ext status {pids[0]}"
    )


def test_a_rank_that_is_late_for_new_group_is_shown_with_its_stack():
    def body(rank):
        if rank == 1:
            in_the_loader()
        dist.barrier(dist.new_group())

    job = run_observed("aaa", body, lambda pids: look(pids, waiting(0, 2)))[-1]
    assert steady(describe(job)).splitlines() == [
        "job of 3 ranks, stuck for N s: all wait for rank 1",
        "  ranks 0, 2  wait in new_group (in group 1) for rank 1",
        "  rank 1      is not in a collective (pid N)",
    ]
    assert "in_the_loader" in functions_of(job.ranks[1])
