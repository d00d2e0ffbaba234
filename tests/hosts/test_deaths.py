"""Deaths that only the network reveals. The group's timeout lies beyond each job's."""

import contextlib
import json
import os
import signal
import socket
import threading
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from tests.faults.jobs import await_marks, common, error_of, init_over_tcp, mark, open_files, stop
from tests.ranks import init_group, job_folder, run_placed
from torch_ext._backend.bootstrap import sockets
from torch_ext._backend.bootstrap.channel import BootstrapChannel

pytestmark = pytest.mark.between_hosts
HUGE = 1 << 25


def huge_call(name, rank):
    """Rank 0 sends ones to rank 1. Returns the call, and the tensor that they arrive in."""
    data, empty = (
        (torch.zeros if rank else torch.ones)(HUGE, dtype=torch.uint8),
        torch.empty(0, dtype=torch.uint8),
    )
    calls = {
        "all_to_all": lambda: dist.all_to_all(
            [data if rank else empty, empty], [empty, empty if rank else data], async_op=True
        ),
        "gather": lambda: dist.gather(
            empty if rank else data, [data, empty] if rank else None, 1, async_op=True
        ),
        "scatter": lambda: dist.scatter(
            data if rank else empty, None if rank else [empty, data], 0, async_op=True
        ),
        "message": lambda: dist.irecv(data, 0) if rank else dist.isend(data, 1),
    }
    return calls[name], data


@pytest.mark.parametrize(
    ("name", "victim"),
    [("all_to_all", 0), ("all_to_all", 1), ("gather", 0), ("scatter", 1), ("message", 0), ("message", 1)],
)
def test_a_death_in_the_middle_of_one_large_transfer(name, victim):
    def body(rank):
        call, data = huge_call(name, rank)

        def forever():
            while True:
                call().wait()

        def kill_once_data_arrives():
            while not data[0]:
                time.sleep(0.0002)
            os.kill(int((job_folder() / "victim").read_text()), signal.SIGKILL)

        if rank == victim:
            (job_folder() / "victim").write_text(str(os.getpid()))
        dist.barrier()
        if rank == 1:
            threading.Thread(target=kill_once_data_arrives).start()
        return error_of(forever)

    assert common(run_placed(body, "ab", casualties=[victim])).startswith(f"myext: rank {victim} died")


EXCHANGES = 6  # In the set-up of a group that spans hosts.


@contextlib.contextmanager
def far_apart(dying_at=None):
    """No Unix socket reaches rank 0, as on real hosts. A rank may die as it begins an exchange."""
    all_gather = BootstrapChannel.all_gather

    def all_gather_or_die(channel, contribute):
        if channel._step + 1 == dying_at:
            os.kill(os.getpid(), signal.SIGKILL)
        return all_gather(channel, contribute)

    unreachable = mock.patch.object(sockets, "connect", return_value=None)
    with mock.patch.object(BootstrapChannel, "all_gather", all_gather_or_die), unreachable:
        yield


def test_a_death_at_each_step_of_new_group():
    victims = {1 + step: step for step in range(1, EXCHANGES + 1)}

    def body(rank):
        errors = []
        for victim in victims:
            with far_apart(dying_at=victims.get(rank)):
                if rank in (0, 1, victim):
                    errors.append(error_of(dist.new_group, [0, 1, victim]).partition('": ')[2])
                else:
                    dist.new_group([0, 1, victim])
        return errors

    errors = run_placed(body, "abcdefgh", casualties=victims)[:2]
    assert errors == [[f"rank {victim} died or exited" for victim in victims]] * 2


@pytest.mark.parametrize("step", [2, EXCHANGES])
def test_a_death_in_new_group_that_takes_the_store_along(step):
    def body(rank):
        init_over_tcp(rank, 3)
        with far_apart(dying_at=None if rank else step):
            return error_of(dist.new_group)

    assert common(run_placed(body, "abc", backend=None, casualties=[0])).endswith(": rank 0 died or exited")


def test_a_forked_child_closes_the_sockets_of_the_engine_and_no_others():
    def body(rank):
        done, others = threading.Event(), []

        def open_sockets():
            while not done.wait(0.002) and len(others) < 300:
                others.append(server := socket.create_server(("127.0.0.1", 0)))
                others.append(socket.create_connection(server.getsockname()))

        def socket_descriptors():
            return {number for number, name in open_files().items() if name.startswith("socket:")}

        before = socket_descriptors()
        opener = threading.Thread(target=open_sockets)
        opener.start()
        init_group(rank, 3)
        done.set()
        opener.join()
        dist.all_to_all_single(torch.empty(3), torch.ones(3))
        engines = socket_descriptors() - before - {other.fileno() for other in others}
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            os.write(writer, json.dumps(sorted(socket_descriptors() - before)).encode())
            os._exit(0)
        os.waitpid(child, 0)
        kept = set(json.loads(os.read(reader, 1 << 16)))
        tcp = set()
        for number in engines:
            with socket.socket(fileno=os.dup(number)) as each:
                tcp |= {number} if each.family == socket.AF_INET else set()
        dist.barrier()
        assert len(tcp) >= 3 and not tcp & kept
        assert {other.fileno() for other in others} <= kept

    run_placed(body, "abc", backend=None, env={"TORCH_GLOO_LAZY_INIT": "1"})


def test_a_stopped_receiver_holds_up_no_other_rank_s_large_message():
    def body(rank):
        pids = [None] * 3
        dist.all_gather_object(pids, os.getpid())
        data = torch.full((HUGE // 4,), rank, dtype=torch.uint8)
        if rank == 2:
            work = dist.irecv(data, 0)
            mark("posted")
            work.wait()
        elif rank == 1:
            dist.recv(data, 0)
        else:
            await_marks("posted")
            with contextlib.ExitStack() as stack:
                work = dist.isend(data, 2)
                stop(pids[2])
                stack.callback(os.kill, pids[2], signal.SIGCONT)
                dist.send(data, 1)
            work.wait()
        return data.unique().tolist()

    assert run_placed(body, "abc") == [[0]] * 3
