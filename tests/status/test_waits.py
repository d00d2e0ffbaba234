"""`status` follows waits to the ranks at the root, or around a deadlock."""

import contextlib
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

from tests.faults.jobs import LARGE, await_marks, ddp_loss, mark, stop
from tests.hosts.namespaces import linked_namespaces
from tests.placements import NCCL, placed
from tests.status.jobs import (
    announce,
    functions_of,
    in_the_loader,
    look,
    pids_of,
    run_observed,
    status_json,
    steady,
    waiting,
)
from torch_ext._cli.status.model import Wait
from torch_ext._cli.status.text import describe
from torch_ext._cli.status.wait_graph import find_cycle, find_roots


def chain_through_a_subgroup(rank):
    group = dist.new_group([1, 3])
    if rank == 3:
        in_the_loader()
    if rank in (1, 3):
        dist.broadcast(torch.ones(5), 3, group)
    dist.barrier()


def test_a_chain_through_a_subgroup():
    job = run_observed("aaaa", chain_through_a_subgroup, lambda pids: look(pids[:1], waiting(0, 1, 2)))[-1]
    assert_expected_inline(
        steady(describe(job)),
        """\
job of 4 ranks, stuck for N s: all wait for rank 3
  ranks 0, 2  wait in barrier (collective 2 of "default") for ranks 1, 3
  rank 1      waits in broadcast float32[5] from rank 3 (collective 1 of group 1) for rank 3
  rank 3      is not in a collective (pid N)""",
    )
    assert functions_of(job.ranks[3])[:2] == ["in_the_loader", "chain_through_a_subgroup"]


def test_a_chain_that_goes_on_in_a_subgroup_of_another_host():
    job = run_observed("abab", chain_through_a_subgroup, lambda pids: look(pids[:1], waiting(0, 1, 2)))[-1]
    assert_expected_inline(
        steady(describe(job)),
        """\
job of 4 ranks, stuck for N s: all wait for rank 3 on host b
  ranks 0, 2  wait in barrier (collective 2 of "default") for ranks 1, 3 on host b
  rank 1      waits in broadcast float32[5] from rank 3 (collective 1 of group 1) for rank 3 on host b
  rank 3      is not in a collective (on host b)
                run status on that host for the stack""",
    )


def test_a_chain_through_messages_and_asynchronous_calls():
    def body(rank):
        pair = dist.new_group([3, 4])
        if rank == 0:
            dist.recv(torch.ones(3), 1, tag=7)
        elif rank == 1:
            dist.send(torch.ones(LARGE), 2)
            dist.send(torch.ones(3), 0, tag=7)
        elif rank == 2:
            dist.irecv(torch.ones(2), 3).get_future().wait()
            dist.recv(torch.ones(LARGE), 1)
        elif rank == 3:
            dist.all_reduce(torch.ones(4), group=pair, async_op=True).wait()
            dist.send(torch.ones(2), 2)
        else:
            # What it has posted and does not wait for closes no cycle.
            early, barrier = dist.irecv(torch.ones(1), 0), dist.barrier(async_op=True)
            barrier.get_future()
            in_the_loader()
            dist.all_reduce(torch.ones(4), group=pair)
            early.wait()
            return barrier.wait()
        if rank == 0:
            dist.send(torch.ones(1), 4)
        return dist.barrier()

    job = run_observed("aaaaa", body, lambda pids: look(pids, waiting(0, 1, 2, 3)))[-1]
    assert_expected_inline(
        steady(describe(job)),
        """\
job of 5 ranks, stuck for N s: all wait for rank 4
  rank 0  waits in recv float32[3] from rank 1 with tag 7 (in "default") for rank 1
  rank 1  waits in send float32[1048576] to rank 2 (in "default") for rank 2
  rank 2  waits in recv float32[2] from rank 3 (in "default") for rank 3
  rank 3  waits in all_reduce SUM float32[4] (collective 1 of group 1) for rank 4
  rank 4  is not blocked in a call (pid N)
          has pending: barrier (collective 2 of "default") for ranks 0-3
          has pending: recv float32[1] from rank 0 (in "default") for rank 0""",
    )


def test_a_backward_pass_waits_and_a_listening_thread_does_not():
    def body(rank):
        loss = ddp_loss()
        if rank == 0:
            loss.backward()
            return dist.send(torch.ones(1), 1)
        listener = threading.Thread(target=dist.recv, args=(torch.ones(1), 0))
        listener.start()
        in_the_loader()
        loss.backward()
        return listener.join()

    def both_seen(job):
        return waiting(0)(job) and job.ranks[1].waits and "in_the_loader" in functions_of(job.ranks[1])

    job = run_observed("aa", body, lambda pids: look(pids, both_seen))[-1]
    assert (job.state, job.roots) == ("stuck", [1])


@pytest.mark.parametrize("placement", ["aaa", "abb"])
def test_a_cycle_is_a_deadlock(placement):
    def body(rank):
        first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
        if rank == 0:
            dist.barrier(first)
        elif rank == 1:
            dist.all_reduce(torch.ones(1), group=second)
        else:
            dist.recv(torch.ones(1), 0)

    def observe(pids):
        return look(pids[:1], waiting(0, 1, 2))

    job = run_observed(placement, body, observe, casualties=[0, 1, 2])[-1]
    assert (job.state, job.cycle, job.roots) == ("deadlock", [0, 1, 2], [])
    assert "in a deadlock: rank 0" in describe(job)
    assert "body" in functions_of(job.ranks[0])


def test_ranks_that_work_on_other_threads_can_deadlock():
    def body(rank):
        with ThreadPoolExecutor() as pool:
            received = pool.submit(dist.recv, torch.ones(1), 1 - rank)
            pool.submit(lambda: (await_marks("seen"), dist.send(torch.ones(1), 1 - rank)))
            received.result()

    assert run_observed("aa", body, lambda pids: look(pids, waiting(0, 1)))[-1].cycle == [0, 1]


@contextlib.contextmanager
def stopped(*pids):
    for pid in pids:
        stop(pid)
    yield
    for pid in pids:
        os.kill(pid, signal.SIGCONT)


def test_stopped_ranks_here_and_on_another_host():
    def body(rank):
        if rank:
            await_marks("stopped")
        if rank > 1:
            in_the_loader()
        dist.barrier()

    def observe(pids):
        with stopped(pids[1], pids[3]):
            mark("stopped")
            some = look(pids[:1], lambda job: job.roots and job.ranks[3].state == "unresponsive")
        with stopped(pids[2]):
            leader = look(pids[:1], waiting(0, 1))
        with stopped(*pids):
            everyone = look(pids, lambda job: True)
        return "\n".join(steady(describe(job)) for job in (some, leader, everyone))

    assert_expected_inline(
        run_observed("aabb", body, observe)[-1],
        """\
job of 4 ranks, stuck for N s: rank 0 waits for rank 1 on host a and ranks 2, 3 on host b
  rank 0  waits in barrier (collective 2 of "default") for rank 1 on host a and ranks 2, 3 on host b
  rank 1  is stopped (pid N, on host a)
  rank 2  is not in a collective (on host b)
            run status on that host for the stack
  rank 3  is not answering: stopped, or cut off (on host b)
job of 4 ranks, stuck for N s: ranks 0, 1 wait for rank 2 on host b
  ranks 0, 1  wait in barrier (collective 2 of "default") for rank 2 on host b
  rank 3      is out of sight (on host b)
  rank 2      is not answering: stopped, or cut off (on host b)
job of 4 ranks, stopped
  ranks 0, 1  are stopped (pids N, on host a)
  ranks 2, 3  are stopped (pids N, on host b)""",
    )


@pytest.mark.parametrize("message", [True, False])
def test_a_slow_link_is_no_deadlock(message):
    def transfer(rank):
        with contextlib.suppress(dist.DistBackendError):
            if message:
                (dist.recv if rank else dist.send)(torch.ones(4 * LARGE), 1 - rank)
            else:
                dist.all_reduce(torch.ones(4 * LARGE))

    def body(rank):
        announce(rank)
        with ThreadPoolExecutor() as pool:
            seen = pool.submit(observe) if rank == 0 else None
            transfer(rank)
            return seen.result()

    def observe():
        (other,) = pids_of([1])
        # The sender moves on for a while, into its socket's buffer.
        while True:
            job = status_json(other)["jobs"][0]
            if all(any(wait["seconds"] >= 1 for wait in rank["waits"]) for rank in job["ranks"]):
                break
        os.kill(other, signal.SIGKILL)
        dist.group.WORLD.abort()
        return job

    with linked_namespaces() as link:
        link.throttle("1mbit")
        job = link.run(body, "ab", casualties=[1])[0]
    assert (job["state"], job["cycle"], job["roots"]) == ("stuck", [], [])
    assert [wait["blocking"] for rank in job["ranks"] for wait in rank["waits"]] == [True, True]


def waits_of(edges, any_source=()):
    return {
        rank: [Wait("call", "default", None, 1, awaited, rank in any_source, blocking=True)]
        for rank, awaited in edges.items()
    }


@pytest.mark.parametrize(
    ("edges", "any_source", "roots", "cycle"),
    [
        ({0: [1], 1: [2, 3]}, (), [2, 3], []),
        ({0: [0]}, (), [], [0]),
        ({0: [3], 3: [2], 2: [3, 4]}, (), [4], [2, 3]),
        ({0: [1, 2], 1: [0]}, (0,), [2], []),
        ({0: [1, 2], 1: [0], 2: [0]}, (0,), [], [0, 1]),
        ({0: [1], 1: []}, (), [1], []),
    ],
)
def test_roots_and_cycles(edges, any_source, roots, cycle):
    waits = waits_of(edges, any_source)
    assert (find_roots(waits), find_cycle(waits)) == (roots, cycle)


@placed(NCCL)
def test_a_call_that_was_handed_to_nccl_is_pending_for_those_that_have_not(job):
    def task(member):
        member.check_group()
        shown = {}
        while member.rank == 2 and sum(len(rank["waits"]) for rank in shown.get("ranks", [])) < 2:
            (shown,) = status_json(os.getpid())["jobs"]
        member.check_group()
        return [(wait["call"], wait["awaited"]) for rank in shown.get("ranks", []) for wait in rank["waits"]]

    assert job.run(task)[2] == [("all_reduce SUM float32[4] on GPU", [2])] * 2
