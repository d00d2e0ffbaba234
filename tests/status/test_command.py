"""The command: which jobs it finds, what it prints, and what it refuses."""

import contextlib
import json
import os
import re
import subprocess
import sys
import time

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

from tests.faults.jobs import await_marks, error_of, fresh_store, mark
from tests.ranks import job_folder, run_placed
from tests.sources import ROOT
from tests.status.jobs import (
    announce,
    in_the_loader,
    look,
    pids_of,
    run_observed,
    run_status,
    status_json,
    steady,
    waiting,
)
from torch_ext import __version__
from torch_ext._backend import monitor
from torch_ext._cli.status.finder import Finder, NoJob
from torch_ext._cli.status.text import describe

ODD_HOST = 'b\x1b[2J\n"é\x9b'


def late_rank_1(rank):
    if rank == 1:
        in_the_loader()
    dist.all_reduce(torch.ones(12))


def test_text_and_json_of_a_stuck_job_with_an_odd_host_name():
    def observe(pids):
        look(pids, waiting(0))
        plain = run_status(pids[0], env={**os.environ, "PYTHONIOENCODING": "ascii"})
        return pids, plain.stdout, status_json(pids[0])

    pids, text, fields = run_observed(["a", ODD_HOST], late_rank_1, observe)[-1]
    assert_expected_inline(
        steady(text).replace(r'b\x1b[2J\n"\xe9\x9b', "ESCAPED"),
        """\
job of 2 ranks, stuck for N s: rank 0 waits for rank 1 on host ESCAPED
  rank 0  waits in all_reduce SUM float32[12] (collective 2 of "default") for rank 1 on host ESCAPED
  rank 1  is not in a collective (pid N, on host ESCAPED)
""",
    )
    assert ", in in_the_loader\n" in text
    (job,) = fields["jobs"]
    assert [rank.pop("pid") for rank in job["ranks"]] == pids
    assert job.pop("stuck_seconds") == job["ranks"][0]["waits"][0].pop("seconds") > 0
    assert {rank.pop("state") for rank in job["ranks"]} <= {"sleeping", "running", "waiting for I/O"}
    assert all(rank.pop("seconds_waited_for") >= 0 for rank in job["ranks"])
    frames = job["ranks"][1].pop("stacks")[0]
    line = late_rank_1.__code__.co_firstlineno + 2
    assert {"file": __file__, "line": line, "function": "late_rank_1"} in frames
    # Format 1: fields may be added, and these stay.
    rates = {"calls_per_second": 0, "bytes_per_second": 0, "time_waiting": 0, "waiting_caused": 0}
    wait = {"call": "all_reduce SUM float32[12]", "group": "default", "sequence": 2, "awaited": [1]}
    wait |= {"any_source": False, "blocking": True, "in_transit": False}
    ranks = [
        {"rank": 0, "host": "a", "waits": [wait], "stacks": [], "flight_record": None, **rates},
        {"rank": 1, "host": ODD_HOST, "waits": [], "flight_record": None, **rates},
    ]
    job = {"size": 2, "state": "stuck", "roots": [1], "cycle": [], "errors": [], "ranks": ranks}
    assert fields == {"format_version": 1, "jobs": [job], "problems": []}


@pytest.mark.parametrize("placement", ["aaa", "aab"])
def test_a_job_that_moves_has_rates_and_shares(placement):
    def body(rank):
        flags = torch.zeros(256)
        dist.irecv(torch.ones(1)).get_future()  # It stands still, and holds nothing up.
        while not flags[0]:
            time.sleep(0.1 * (rank == 2))
            flags[0] = (job_folder() / "mark-seen").exists()
            dist.all_reduce(flags)

    def is_clear(job):
        first, _, slow = job.ranks
        return (
            job.state == "moving"
            and slow.waiting_caused > 0.8
            and first.time_waiting > 0.5
            and slow.seconds_waited_for > 1
        )

    job = run_observed(placement, body, lambda pids: look(pids[:1], is_clear))[-1]
    first = job.ranks[0]
    assert 0 < first.calls_per_second < 15
    assert first.bytes_per_second == pytest.approx(1024 * first.calls_per_second)
    assert sum(rank.waiting_caused for rank in job.ranks) == pytest.approx(1)
    headline, *rows = describe(job).splitlines()
    assert headline.startswith("job of 3 ranks, moving: ") and "KiB/s" in headline
    assert rows[2].startswith(f"  rank 2  causes {job.ranks[2].waiting_caused:4.0%} of the waiting")
    assert re.match(r"  in the calls so far, \d+% of the waiting was for rank 2", rows[3])


def test_jobs_are_told_apart_and_found_by_any_of_their_processes():
    def main(process):
        if process < 4:
            # The second job has myext only in a subgroup.
            backend = "gloo" if process > 1 else "myext"
            dist.init_process_group(backend, store=fresh_store(backend), rank=process % 2, world_size=2)
            dist.barrier(dist.new_group(backend="myext"))
            if process == 0 and not os.fork():  # As a DataLoader does.
                announce("worker")
                await_marks("seen")
                mark("worker-ended")
                os._exit(0)
            announce(process)
            return await_marks("seen", "worker-ended")
        *ranks, worker = pids_of([0, 1, 2, 3, "worker"])
        with Finder() as finder:
            together = [
                [seat.pid for seat in job.seats.values()] for job in finder.jobs_among([*ranks, worker])
            ]
        found = {
            name: sorted([rank["pid"] for rank in job["ranks"]] for job in status_json(pid)["jobs"])
            for name, pid in (("worker", worker), ("rank", ranks[3]), ("launcher", os.getppid()))
        }
        mark("seen")
        assert sorted(together) == found["launcher"] == sorted([ranks[:2], ranks[2:]])
        assert (found["worker"], found["rank"]) == ([ranks[:2]], [ranks[2:]])
        return None

    run_placed(main, "aaaaa", backend=None, timeout=90)


def test_a_failed_group_and_a_rank_that_has_left():
    def body(rank):
        if rank == 1:
            dist.destroy_process_group()
        else:
            error_of(dist.barrier)
            with pytest.raises(NoJob, match="not inside a rank"):
                Finder()
        in_the_loader()

    job = run_observed("aa", body, lambda pids: look(pids[:1], lambda job: job.state == "failed"))[-1]
    assert_expected_inline(
        steady(describe(job)),
        """\
job of 2 ranks, failed
  rank 1 destroyed the group, and is needed for collective 2 of group "default" (ranks 0-1)
  rank 0  is not in a collective (pid N)
  rank 1  is gone: exited or died""",
    )


def test_a_job_of_another_version_is_named():
    def main(rank):
        monitor.__version__ = "9.1"
        dist.init_process_group("myext", store=dist.HashStore(), rank=0, world_size=1)
        return run_status(os.getpid())

    (shown,) = run_placed(main, "a", backend=None)
    assert (shown.returncode, shown.stdout) == (1, "")
    assert f"the job runs myext 9.1, and this is version {__version__}" in shown.stderr


@contextlib.contextmanager
def holder_of(content, **options):
    """A process that holds a memory file of our name. It yields the pid."""
    with open(os.memfd_create("myext"), "w+b", buffering=0) as file:
        file.write(content)
        with subprocess.Popen(["cat"], stdin=subprocess.PIPE, pass_fds=[file.fileno()], **options) as holder:
            yield holder.pid
        file.seek(0)
        assert file.read() == content


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "an older version or of another program"),
        (b"\xff" * 100_000, "an older version or of another program"),
        (b"myextseg\2\0\0\0", "runs another version of myext"),
        (b"myextseg\1\0\0\0" + b"\xff" * 100_000, "damaged"),
    ],
    ids=["empty", "foreign", "newer", "damaged"],
)
def test_a_segment_that_is_not_ours_is_left_alone(content, words):
    with holder_of(content) as pid:
        shown = run_status(pid)
    assert (shown.returncode, shown.stdout) == (1, "")
    assert shown.stderr.startswith(f"myext: cannot look into pid {pid}: ") and words in shown.stderr


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a rank as another user")
def test_only_the_jobs_own_user_can_look():
    def main(rank):
        dist.init_process_group("myext", store=dist.HashStore(), rank=0, world_size=1)  # Loads the code.
        dist.destroy_process_group()
        os.seteuid(65534)
        dist.init_process_group("myext", store=dist.HashStore(), rank=0, world_size=1)
        os.seteuid(0)
        return run_status(os.getpid())

    (shown,) = run_placed(main, "a", backend=None)
    assert (shown.returncode, shown.stdout) == (1, "")
    assert "only a job's own user can" in shown.stderr


@pytest.mark.parametrize("typed", ["0", "-3", "abc", "1.5", ""])
def test_a_bad_pid_is_a_usage_error(typed):
    shown = run_status(typed)
    assert shown.returncode == 2
    assert f"{typed!r} is not a process id" in shown.stderr


def test_a_pid_without_a_job():
    assert run_status(10**30).stderr == f"myext: there is no process {10**30}\n"
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as other:
        shown = run_status(other.pid)
    assert (shown.returncode, shown.stderr) == (
        1,
        f"myext: pid {other.pid} is in no myext job, and has started none\n",
    )


LISTS_ALL = """
import subprocess, sys, torch, torch.distributed as dist, torch_ext
def show(*words):
    subprocess.run([sys.executable, "-m", "torch_ext", "status", *words], check=True)
show()
torch_ext.register()
dist.init_process_group("myext", store=dist.HashStore(), rank=0, world_size=1)
show("--json")
"""


def test_without_a_pid_it_lists_all_jobs():
    """In a PID namespace, where there are no others."""
    alone = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if subprocess.run([*alone, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a PID namespace")
    output = subprocess.check_output(
        [*alone, sys.executable, "-c", LISTS_ALL], cwd=ROOT, text=True, timeout=300
    )
    before, after = output.splitlines()
    assert before == "this user has no myext job on this host"
    (job,) = json.loads(after)["jobs"]
    assert (job["state"], [rank["pid"] for rank in job["ranks"]]) == ("idle", [1])


def test_it_imports_no_torch():
    shown = run_status("--help", env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"})
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert "torch_ext._cli.status.examine" in imported and "torch" not in imported
