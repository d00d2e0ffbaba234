"""Whatever happens during a shrink, at most one group comes of it."""

import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

import torch_ext
from tests.faults.jobs import await_marks, error_of, fresh_store, mark
from tests.hosts.namespaces import linked_namespaces
from tests.ranks import run_placed
from tests.survival.tools import check_members, interrupt, kill_self, lose, shrink_until
from torch_ext._backend import creator
from torch_ext._backend.bootstrap.channel import BootstrapChannel
from torch_ext._backend.liveness.stores import FolderStore, Registers, file_of, lasting_store
from torch_ext._backend.survival.voting import GONE, LATE, Refused, Round, Vote, next_members

POINTS = {
    "before its first vote": (Round, "cast", 1),
    "after its first vote": (Round, "collect", 1),
    "in the set-up": (BootstrapChannel, "all_gather", 2),
    "with the group connected": (creator, "_assemble", 1),
    "before its vote": (Round, "cast", 2),
    "after its vote": (Round, "collect", 2),
}


@pytest.mark.parametrize("point", POINTS)
@pytest.mark.parametrize(("placement", "second"), [("aaaa", 0), ("aabc", 3)])
def test_another_rank_may_die_at_any_point(point, placement, second):
    def body(rank):
        lose([1], rank)
        if rank == second:
            interrupt(*POINTS[point], kill_self)
        shrink_until(sorted({0, 2, 3} - {second}), rank, 4)

    run_placed(body, placement, casualties=[1, second])


@pytest.mark.parametrize("point", ["in the set-up", "before its vote"])
def test_a_rank_that_stalls_in_a_shrink_is_dropped(point):
    def body(rank):
        dist.barrier()
        if rank == 0:
            interrupt(*POINTS[point], lambda: await_marks("shrunk"))
            assert "the others have dropped rank 0" in error_of(torch_ext.shrink)
            return
        assert torch_ext.shrink(timeout=timedelta(seconds=1)) == [1, 2]
        check_members([1, 2], rank)
        mark("shrunk")

    run_placed(body, "aaa")


def test_only_the_larger_side_of_a_cut_goes_on_although_both_reach_the_store():
    def body(rank):
        dist.barrier()
        mark(rank)
        if rank == 0:
            await_marks(1, 2)
            link.cut()
            mark("cut")
        await_marks("cut")
        dist.group.WORLD.set_timeout(timedelta(seconds=1))
        error_of(dist.barrier)
        if rank == 0:
            assert "the others have dropped rank 0" in error_of(torch_ext.shrink, timeout=patience)
        else:
            assert torch_ext.shrink(timeout=patience) == [1, 2]
            check_members([1, 2], rank)

    patience = timedelta(seconds=20)
    with linked_namespaces() as link:
        link.run(body, "abb")


@pytest.mark.parametrize(
    ("unreachable", "side"),
    [
        ([[], [], []], [0, 1, 2]),
        ([[1, 2], [0], [0]], [1, 2]),
        ([[2, 3], [2, 3], [0, 1], [0, 1]], [0, 1]),
        ([[], [], [0, 1]], [0, 1]),
        ([[1, 2], [0, 2], [0, 1]], [0]),
    ],
)
def test_the_side_that_goes_on_is_connected(unreachable, side):
    votes = {rank: Vote(min_ranks=1, unreachable=others) for rank, others in enumerate(unreachable)}
    assert next_members(votes, len(votes), str) == side


@pytest.mark.parametrize(
    ("entries", "verdict"),
    [
        ([Vote(), GONE, GONE, GONE], [0]),
        ([Vote(), LATE, GONE, GONE], [0]),
        ([LATE, LATE, Vote(), Vote()], [2, 3]),
        ([Vote(), LATE, LATE, GONE], "may be alive"),
        ([Vote(unreachable=[1, 2]), Vote(unreachable=[2]), Vote()], "may be alive"),
        ([Vote(min_ranks=1), LATE, LATE], [0]),
        ([Vote(min_ranks=1), Vote(), LATE, LATE, LATE], "may be alive"),
        ([Vote(min_ranks=3), Vote(), GONE], "min_ranks is 3"),
        ([Vote(given_up_on=True), Vote(), GONE], [0, 1]),
        ([Vote(given_up_on=True), Vote(given_up_on=True)], [0, 1]),
        ([Vote(given_up_on=True, min_ranks=1), GONE], "have given up on"),
    ],
)
def test_who_may_drop_whom(entries, verdict):
    if isinstance(verdict, str):
        with pytest.raises(Refused, match=verdict):
            next_members(dict(enumerate(entries)), len(entries), str)
    else:
        assert next_members(dict(enumerate(entries)), len(entries), str) == verdict


def test_an_earlier_job_on_the_same_store_leaves_no_trace():
    def body(rank):
        store = fresh_store("kept")
        for excluded in (0, 1):
            dist.init_process_group("myext", store=store, rank=rank, world_size=2)
            dist.barrier()
            if rank != excluded:
                assert dist.shrink_group([excluded]).size() == 1
            dist.destroy_process_group()

    run_placed(body, "aa", backend=None)


@pytest.mark.parametrize("kind", ["hash", "file"])
def test_all_read_the_same_round_however_wrong_their_suspicions(kind, tmp_path):
    store = dist.HashStore() if kind == "hash" else dist.FileStore(str(tmp_path / "store"), -1)
    ranks, outcomes = range(6), set()

    def take_part(seed, rank, start):
        draw = random.Random(f"{seed} {rank}")
        votes = Round(Registers(lasting_store(store, file_of(store)), f"job {seed}", seconds=60), 0)
        start.wait()
        time.sleep(draw.uniform(0, 0.003))
        while rank == seed % len(ranks) and not votes.has_given_up(rank):  # This one surely comes too late.
            time.sleep(0.001)
        accepted = votes.cast(rank, Vote())
        votes.collect(
            ranks, 60, lambda awaited, _: {draw.choice(awaited): draw.random() < 0.5}, lambda _: None
        )
        entries = votes.read(ranks)
        assert accepted == isinstance(entries[rank], Vote)
        return str(entries)

    with ThreadPoolExecutor(len(ranks)) as pool:
        for seed in range(20):
            start = threading.Barrier(len(ranks))
            (outcome,) = set(pool.map(take_part, itertools.repeat(seed), ranks, itertools.repeat(start)))
            outcomes.add(outcome)
    assert len(outcomes) > 1


def test_a_folder_store_keeps_the_first_value_and_times_out(tmp_path):
    folder = FolderStore(str(tmp_path / "keys"))
    store = dist.PrefixStore("a/b", folder)
    assert [store.compare_set("key", "", value) for value in ("first", "second")] == [b"first"] * 2
    store.set("key", "third")
    assert store.get("key") == b"third"
    assert not store.check(["key", "other"])
    with pytest.raises(dist.DistStoreError, match="did not appear"):
        store.wait(["other"], timedelta(milliseconds=10))
    assert len(list((tmp_path / "keys.myext").iterdir())) == 1
