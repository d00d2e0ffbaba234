"""A call that stands still says so on stderr: on one rank, and ever more rarely."""

import os
import re
import time

import pytest
import torch
import torch.distributed as dist

from tests.faults.jobs import error_of, on_one_host_and_two
from tests.ranks import init_group, job_folder, run_placed
from torch_ext._backend.monitor import MonitorSettings


def log_stderr():
    """All ranks append to one file."""
    os.dup2(os.open(job_folder() / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    dist.barrier()


def warnings(about, at_least=0):
    while len(lines := re.findall(f"myext: {about}.*", (job_folder() / "log").read_text())) < at_least:
        time.sleep(0.01)
    return lines


def steady(line):
    return re.sub(r"status \d+", "status PID", re.sub(r"[\d.]+ s for", "N s for", line))


@pytest.mark.parametrize(("placement", "late"), [("aaaa", "rank 0"), ("abcb", "rank 0 on host a")])
def test_one_rank_warns_and_backs_off(placement, late):
    def body(rank):
        log_stderr()
        dist.barrier(warned := dist.new_group())
        start = time.monotonic()
        if rank == 0:
            warnings("all_reduce", at_least=3)
        dist.all_reduce(torch.ones(12), group=warned)
        dist.barrier()
        return os.getpid(), warnings("all_reduce"), time.monotonic() - start

    pids, (lines, *_), (seconds, *_) = zip(
        *run_placed(body, placement, env={"MYEXT_STALL_WARNING": " 0.2 "}), strict=True
    )
    assert {steady(line) for line in lines} == {
        f'myext: all_reduce SUM float32[12] (collective 2 of group "1") has waited N s for {late}. '
        "To see why: python -m torch_ext status PID"
    }
    assert {int(line.split()[-1]) for line in lines} <= set(pids[1:])
    assert seconds > 0.15 * 3 ** (len(lines) - 1)


def test_a_message_warns_once_it_is_waited_for_and_names_are_escaped():
    def body(rank):
        log_stderr()
        if rank == 0:
            early = dist.irecv(torch.ones(1), 1, tag=1)
            dist.recv(torch.ones(2), 1, tag=2)
            early.wait()
        else:
            warnings("recv", at_least=2)
            dist.send(torch.ones(1), 0, tag=1)
            dist.send(torch.ones(2), 0, tag=2)
        return warnings("recv")

    lines = run_placed(body, ["a", "b\x1b\n\x9bé"], env={"MYEXT_STALL_WARNING": "0.1"})[0]
    (line,) = set(map(steady, lines))
    assert line == (
        'myext: recv float32[2] from rank 1 with tag 2 (group "default") has waited N s for rank 1 on host '
        r"b\x1b\x0a\x9bé. To see why: python -m torch_ext status PID"
    )


def test_the_setting_is_read_for_each_group_and_zero_is_off():
    def body(rank):
        log_stderr()
        os.environ["MYEXT_STALL_WARNING"] = "0.3"
        loud = dist.new_group()
        if rank == 0:
            warnings("broadcast", at_least=1)
        quiet = dist.all_reduce(torch.ones(1), async_op=True)
        dist.broadcast(torch.ones(1), 0, loud)
        quiet.wait()
        return warnings("all_reduce")

    assert run_placed(body, "aa", env={"MYEXT_STALL_WARNING": "0"}) == [[], []]


@on_one_host_and_two
def test_a_bad_setting_raises_on_every_rank(placement):
    def environment(rank):
        return {"MYEXT_STALL_WARNING": "soon" if rank == 1 else ""}

    messages = run_placed(
        lambda rank: error_of(init_group, rank, 3), placement, backend=None, env=environment
    )
    assert set(messages) == {
        "myext: could not set up group \"default\": rank 1: MYEXT_STALL_WARNING='soon' is not a number of "
        "seconds, or 0 for no warnings"
    }


@pytest.mark.parametrize("typed", ["-1", "nan", "1 min"])
def test_other_bad_settings(typed, monkeypatch):
    monkeypatch.setenv("MYEXT_STALL_WARNING", typed)
    with pytest.raises(ValueError, match=f"MYEXT_STALL_WARNING='{typed}'"):
        MonitorSettings.from_environment()


def test_the_default_is_a_minute(monkeypatch):
    monkeypatch.setenv("MYEXT_STALL_WARNING", " ")
    assert MonitorSettings.from_environment().stall_warning == 60
