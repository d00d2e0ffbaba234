"""Ranks find out who shares memory, and use the network only to reach the others."""

import time

import pytest
import torch
import torch.distributed as dist

import torch_ext
from tests.faults.jobs import LARGE, MOMENT, await_marks, mark, open_files
from tests.ranks import run_placed


def hosts_of(group=None):
    return {host.name: host.ranks for host in torch_ext.group_info(group).hosts}


def sockets():
    return {name for name in open_files().values() if name.startswith("socket:")}


@pytest.mark.parametrize(
    ("placement", "hosts"),
    [
        ("aaa", {"a": (0, 1, 2)}),
        ("abc", {"a": (0,), "b": (1,), "c": (2,)}),
        ("baaa", {"b": (0,), "a": (1, 2, 3)}),
        ("cabac", {"c": (0, 4), "a": (1, 3), "b": (2,)}),
    ],
)
def test_hosts_may_be_unequal_and_interleaved(placement, hosts):
    def body(rank):
        ranks = torch.empty(len(placement), dtype=torch.long)
        dist.all_gather(list(ranks.split(1)), torch.tensor([rank]))
        return hosts_of(), ranks.tolist()

    assert run_placed(body, placement) == [(hosts, list(range(len(placement))))] * len(placement)


def test_a_subgroup_has_a_placement_of_its_own():
    def body(rank):
        group = dist.new_group([1, 2, 3])
        return hosts_of(group) if rank else None

    assert run_placed(body, "abab")[1:] == [{"b": (1, 3), "a": (2,)}] * 3


def test_only_a_subgroup_that_spans_hosts_opens_sockets():
    def new_sockets(ranks):
        before = sockets()
        group = dist.new_group(ranks)
        if dist.get_rank() in ranks:
            dist.all_reduce(torch.ones(LARGE), group=group)
        return bool(sockets() - before)

    results = run_placed(lambda rank: (new_sockets([0, 2]), new_sockets([0, 1])), "aba")
    assert results == [(False, True), (False, True), (False, False)]


@pytest.mark.parametrize("count", [0, 3, 8192, 8193, LARGE])
def test_all_pairs_exchange_messages_at_once_over_both_paths(count):
    def body(rank):
        peers = [peer for peer in range(4) if peer != rank]
        rooms = {peer: torch.zeros(count) for peer in peers}
        works = [dist.isend(torch.arange(count) + 4.0 * rank + peer, peer) for peer in peers]
        works += [dist.irecv(room, peer) for peer, room in rooms.items()]
        for work in works:
            work.wait()
        return all(room.equal(torch.arange(count) + 4.0 * peer + rank) for peer, room in rooms.items())

    assert run_placed(body, "abab") == [True] * 4


@pytest.mark.parametrize("early", ["sends", "recv"])
@pytest.mark.parametrize("count", [3, LARGE])
def test_any_source_takes_from_both_paths_and_keeps_each_senders_order(count, early):
    def body(rank):
        if rank != 0:
            time.sleep(MOMENT if early == "recv" else 0)
            works = [dist.isend(torch.full((count,), 10 * rank + turn), 0) for turn in range(3)]
            mark(rank)
            return [work.wait() for work in works]
        if early == "sends":
            await_marks(1, 2, 3)
        received = {}
        for _ in range(9):
            room = torch.full((count,), -1)
            received.setdefault(dist.recv(room), []).append(room.unique().item())
        return received

    assert run_placed(body, "aabb")[0] == {1: [10, 11, 12], 2: [20, 21, 22], 3: [30, 31, 32]}


def test_tags_let_messages_from_another_host_overtake():
    counts = [LARGE, 3, LARGE, 3]

    def body(rank):
        if rank == 0:
            works = [dist.isend(torch.full((count,), tag), 1, tag=tag) for tag, count in enumerate(counts)]
            return [work.wait() for work in works]
        rooms = [torch.full((count,), -1) for count in counts]
        for tag in [3, 2, 1, 0]:
            dist.recv(rooms[tag], 0, tag=tag)
        return [room.unique().item() for room in rooms]

    assert run_placed(body, "ab")[1] == [0, 1, 2, 3]
