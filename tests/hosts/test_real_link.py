"""Jobs whose hosts are network namespaces, with a link that can be measured, slowed and cut."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import sys
import time
import warnings
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

import torch_ext
from tests.faults.jobs import MOMENT, await_marks, error_of, mark
from tests.hosts import training
from tests.hosts.namespaces import ADDRESSES, INTERFACE, linked_namespaces

pytestmark = pytest.mark.between_hosts


@pytest.fixture
def link():
    with linked_namespaces() as made:
        yield made


@contextlib.contextmanager
def launched(command, env):
    with subprocess.Popen(command, env=env) as process:
        try:
            yield process
        finally:
            process.terminate()  # Unlike a kill, this lets torchrun end its ranks.


@pytest.mark.slow
def test_ddp_under_torchrun_matches_one_process(link, tmp_path):
    env = {**os.environ, "GLOO_SOCKET_IFNAME": INTERFACE, "MYEXT_HOST_ID": "", "OMP_NUM_THREADS": "1"}
    with contextlib.ExitStack() as stack:
        nodes = []
        for node, host in enumerate(ADDRESSES):
            flags = [
                "--nnodes=2",
                "--nproc-per-node=2",
                f"--node-rank={node}",
                f"--master-addr={ADDRESSES['a']}",
            ]
            torchrun = [sys.executable, "-m", "torch.distributed.run", *flags, training.__file__, tmp_path]
            nodes.append(stack.enter_context(launched(link.command(host, *torchrun), env)))
        assert [node.wait(240) for node in nodes] == [0, 0]

    hosts, weights = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(4)), strict=True)
    assert hosts == ([(0, 1), (2, 3)],) * 4
    torch.testing.assert_close(weights[0], training.train(), rtol=1e-10, atol=1e-12)
    torch.testing.assert_close(weights[1:], weights[:1] * 3, rtol=0, atol=0)


def test_hosts_of_one_name_are_told_apart(link):
    def body(rank):
        total = torch.tensor([rank])
        dist.all_reduce(total)
        return total.item(), [(host.name, host.ranks) for host in torch_ext.group_info().hosts]

    name = socket.gethostname()
    assert link.run(body, "abbab") == [(10, [(name, (0, 3)), (name, (1, 2, 4))])] * 5


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_all_reduce_sends_the_payload_once_each_way(link, dtype):
    count = 4 << 20

    def body(rank):
        total = torch.ones(count, dtype=dtype)
        dist.all_reduce(total)
        return total.unique().tolist()

    assert link.run(body, "aabb") == [[4]] * 4
    for sent in link.bytes_each_way():
        assert 1 <= sent / (count * dtype.itemsize) < 1.1, link.bytes_each_way()


def test_a_cut_link_raises_at_the_timeout_and_names_the_other_host(link):
    def body(rank):
        dist.barrier()
        mark(rank)
        if rank == 0:
            await_marks(1, 2, 3)
            link.cut()
            mark("cut")
        await_marks("cut")
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        start = time.monotonic()
        message = error_of(dist.all_reduce, torch.ones(4))
        return start, re.sub(r"on host [^\s,]+", "on host H", message), time.monotonic()

    starts, messages, ends = zip(*link.run(body, "aabb"), strict=True)
    assert min(ends) - min(starts) >= 1
    assert_expected_inline(
        "\n".join(messages[::2]),
        """\
myext: rank 2 did not arrive within the timeout of 1 s for collective 2 of group "default" (ranks 0-3)
  waiting in: all_reduce SUM float32[4]
  rank 2: on host H, does not answer: it is stopped, or the network is cut
myext: rank 0 did not arrive within the timeout of 1 s for collective 2 of group "default" (ranks 0-3)
  waiting in: all_reduce SUM float32[4]
  rank 0: on host H, does not answer: it is stopped, or the network is cut""",
    )
    assert messages[::2] == messages[1::2]


@pytest.mark.parametrize("call", ["broadcast", "send"])
def test_a_rank_that_is_done_may_leave_while_its_data_is_still_on_a_slow_link(link, call):
    link.throttle("1mbit")

    def body(rank):
        tensor = torch.full((1 << 16,), rank + 1.0)
        if call == "broadcast":
            dist.broadcast(tensor, 0)
        else:
            (dist.recv if rank else dist.send)(tensor, 1 - rank)
        dist.destroy_process_group()
        return tensor.unique().tolist()

    assert link.run(body, "ab") == [[1], [1]]


def test_a_receive_that_its_sender_leaves_half_done_ends_and_is_written_no_more(link):
    """UCX cannot cancel it. Small fragments make it all but certain that the death cuts a piece in two."""
    link.throttle("26mbit")

    def body(rank):
        os.environ.update(UCX_TCP_TX_SEG_SIZE="8k", UCX_TCP_RX_SEG_SIZE="8k", UCX_TCP_SNDBUF="32k")
        group, data = dist.new_group(), torch.full((8 << 20,), 1 - rank, dtype=torch.uint8)
        work = (dist.irecv if rank else dist.isend)(data, 1 - rank, group)
        if rank == 0:
            await_marks("arriving")
            os.kill(os.getpid(), signal.SIGKILL)
        while not data[0]:
            time.sleep(0.001)
        mark("arriving")
        error = error_of(work.wait)
        data.zero_()
        time.sleep(MOMENT)
        return error, bool(data.any())

    error, written = link.run(body, "ab", casualties=[0])[1]
    assert re.match("myext: rank 0 .*died, and is needed for recv", error) and not written


def slow_transfers(rank):
    """Each takes about twice the timeout, and more than destroy waits for work that stands still."""
    count = 8 << 20
    mine, theirs = torch.full((count,), rank + 1, dtype=torch.uint8), torch.zeros(count, dtype=torch.uint8)
    nothing = torch.empty(0, dtype=torch.uint8)
    send_or_receive = (dist.irecv, theirs, 0) if rank else (dist.isend, mine, 1)
    return theirs, {
        "message": lambda: send_or_receive[0](*send_or_receive[1:]),
        "all_to_all": lambda: dist.all_to_all(
            [theirs, nothing] if rank else [nothing] * 2, [nothing, nothing if rank else mine], async_op=True
        ),
    }


@pytest.mark.parametrize(
    ("call", "ending"),
    [("message", "wait"), ("message", "future"), ("message", "destroy"), ("all_to_all", "destroy")],
)
def test_a_transfer_that_keeps_moving_outlasts_the_timeout(link, call, ending):
    link.throttle("26mbit")

    def body(rank):
        received, calls = slow_transfers(rank)
        dist.barrier()
        dist.group.WORLD.set_timeout(timedelta(seconds=1.3))
        work = calls[call]()
        if ending == "destroy":
            while rank and not received[0]:  # A recv that nothing has matched would be cancelled.
                time.sleep(0.01)
            dist.destroy_process_group()
        (work.get_future() if ending == "future" else work).wait()
        return received.unique().tolist()

    assert link.run(body, "ab") == [[0], [1]]


def listening_addresses():
    rows = [
        line.split()
        for table in ("tcp", "tcp6")
        for line in Path(f"/proc/self/net/{table}").read_text().splitlines()[1:]
    ]
    hosts = {row[1].partition(":")[0] for row in rows if row[3] == "0A"}
    return {socket.inet_ntoa(bytes.fromhex(host)[::-1]) if len(host) == 8 else host for host in hosts}


def test_only_the_chosen_interface_listens(link, engine):
    def body(rank):
        dist.barrier()
        return listening_addresses(), torch_ext.group_info().network

    for host, (addresses, network) in zip("ab", link.run(body, "ab"), strict=True):
        assert addresses == {ADDRESSES[host]}
        assert (network.engine, network.devices) == (engine, (f"tcp/{INTERFACE}",))


def test_a_bridge_serves_like_any_interface(link, engine):
    link.put_behind_bridges()

    def body(rank):
        dist.barrier()
        return torch_ext.group_info().network.engine

    assert link.run(body, "ab") == [engine] * 2


def test_hosts_that_ucx_cannot_connect(link, engine):
    """Each host has a loopback interface of its own."""
    setting = {"ucx": "ucx", "gloo": "auto"}[engine]

    def body(rank):
        os.environ.update(MYEXT_NETWORK=setting, UCX_NET_DEVICES="lo")
        if setting == "ucx":
            return error_of(dist.new_group)
        with warnings.catch_warnings(record=True) as caught:
            group = dist.new_group()
        dist.barrier(group)
        return torch_ext.group_info(group).network.engine, [str(warning.message) for warning in caught]

    first, second = link.run(body, "ab")
    if setting == "ucx":
        assert first == second and "rank 0: UCX cannot connect to rank 1: " in first
    else:
        assert (first[0], second) == ("gloo", ("gloo", []))
        assert "On rank 0, UCX cannot connect to rank 1: " in first[1][0]
