"""Runs seeded random traffic on 2 to 8 ranks and checks every result; then kills ranks at random moments.

python -m tests.soak --operations 1000000 --kills 200 --shrinks 200
"""

import argparse
import functools
import gc
import itertools
import os
import random
import signal
import statistics
import threading
import time

import torch
import torch.distributed as dist

import torch_ext
from tests.faults.jobs import fresh_store
from tests.faults.test_leaks import holdings
from tests.integration.launch import run_as_torchrun
from tests.ranks import job_folder, run_placed

WORLD_SIZES = range(2, 9)
LONGEST = 400_000  # Elements: several chunks of every algorithm.
MOST_PENDING = 8


class Traffic:
    """One rank's side of a random sequence of operations, which every rank draws alike from the seed."""

    def __init__(self, seed, subgroups):
        world = dist.get_world_size()
        generator = torch.Generator().manual_seed(seed)
        # Small whole numbers, whose sums are exact in every dtype.
        data = torch.randint(-15, 16, (world, 2 * LONGEST), generator=generator)
        self.tables = [data.to(dtype) for dtype in (torch.float32, torch.bfloat16, torch.int64)]
        self.regroup(seed, subgroups)
        self.operations = (
            *(self.all_reduce, self.reduce, self.reduce_scatter, self.broadcast, self.all_gather),
            *(self.gather, self.scatter, self.all_to_all, self.ring, self.barrier),
        )

    def regroup(self, seed, subgroups):
        """Starts afresh on the default group, which may have shrunk."""
        self.random = random.Random(seed)
        self.rank, world = dist.get_rank(), dist.get_world_size()
        self.groups = [(list(range(world)), dist.group.WORLD)]
        for _ in range(subgroups):
            members = sorted(self.random.sample(range(world), self.random.randint(2, world)))
            self.groups.append((members, dist.new_group(members)))
        self.pending = []

    def run(self, steps):
        for step in steps:
            self.start(step)
        self.settle(0)

    def start(self, step):
        draw = self.random
        operation, table = draw.choice(self.operations), draw.choice(self.tables)
        members, group = draw.choice(self.groups)
        size = int((LONGEST if draw.random() < 0.02 else 3000) ** draw.random()) - 1
        offset, root, asynchronous = draw.randrange(LONGEST), draw.choice(members), draw.random() < 0.4
        keep = draw.randrange(MOST_PENDING)
        if self.rank in members:
            self.members, self.root, self.me = members, root, members.index(self.rank)
            self.options = {"group": group, "async_op": asynchronous}
            works, outputs, expected = operation(table[members, offset : offset + size])
            self.pending.append((f"step {step}: {operation.__name__}", works, outputs, expected))
        self.settle(keep)

    def settle(self, keep):
        while len(self.pending) > keep:
            label, works, outputs, expected = self.pending.pop(0)
            for work in filter(None, works):
                work.wait()
            assert torch.equal(outputs, expected), label

    # Each takes a row of data for every member, and returns its works, its output and what that must become.

    def all_reduce(self, rows):
        own = rows[self.me].clone()
        return [dist.all_reduce(own, **self.options)], own, rows.sum(0)

    def reduce(self, rows):
        own = rows[self.me].clone()
        work = dist.reduce(own, self.root, dist.ReduceOp.MAX, **self.options)
        return [work], own, rows.amax(0) if self.rank == self.root else rows[self.me]

    def reduce_scatter(self, rows):
        expected = rows.sum(0).tensor_split(len(rows))[self.me]
        out = torch.empty_like(expected)
        return (
            [dist.reduce_scatter(out, list(rows[self.me].tensor_split(len(rows))), **self.options)],
            out,
            expected,
        )

    def broadcast(self, rows):
        own = rows[self.me].clone()
        return [dist.broadcast(own, self.root, **self.options)], own, rows[self.members.index(self.root)]

    def all_gather(self, rows):
        out = torch.empty(rows.shape[::-1], dtype=rows.dtype).t()  # Strided.
        return [dist.all_gather(list(out), rows[self.me], **self.options)], out, rows

    def gather(self, rows):
        at_root = self.rank == self.root
        out = torch.empty_like(rows) if at_root else rows
        return (
            [dist.gather(rows[self.me], list(out) if at_root else None, self.root, **self.options)],
            out,
            rows,
        )

    def scatter(self, rows):
        out = torch.empty_like(rows[0])
        inputs = list(rows) if self.rank == self.root else None
        return [dist.scatter(out, inputs, self.root, **self.options)], out, rows[self.me]

    def all_to_all(self, rows):
        expected = rows.tensor_split(len(rows), dim=1)[self.me]
        out = torch.empty(expected.shape, dtype=rows.dtype)
        return (
            [dist.all_to_all(list(out), list(rows[self.me].tensor_split(len(rows))), **self.options)],
            out,
            expected,
        )

    def ring(self, rows):
        out, group = torch.empty_like(rows[0]), self.options["group"]
        following, preceding = self.members[(self.me + 1) % len(rows)], self.members[self.me - 1]
        works = [dist.isend(rows[self.me], following, group), dist.irecv(out, preceding, group)]
        return works, out, rows[self.me - 1]

    def barrier(self, rows):
        return [dist.barrier(**self.options)], rows, rows


def deal(ranks, hosts):
    return "".join(chr(ord("a") + rank % hosts) for rank in range(ranks))


def soak(operations, seed, hosts=1):
    """Spreads at least that many operations evenly over the world sizes."""
    share = -(-operations // len(WORLD_SIZES))
    for ranks in WORLD_SIZES:
        run_placed(
            lambda rank, ranks=ranks: Traffic(seed + ranks, subgroups=3).run(range(share)),
            deal(ranks, hosts),
            group_timeout=60,
            timeout=60 + share / 10,
        )
        print(f"{ranks} ranks: {share} operations, all right", flush=True)


def kill_once(seed, hosts=1):
    """Returns the seconds from the kill until the last survivor had raised."""
    draw = random.Random(seed)
    ranks = draw.choice(WORLD_SIZES)
    victim, delay = draw.randrange(ranks), draw.uniform(0, 0.2)

    def die():
        (job_folder() / "killed").write_text(repr(time.monotonic()))
        os.kill(os.getpid(), signal.SIGKILL)

    def body(rank):
        traffic = Traffic(seed, subgroups=0)
        try:
            dist.barrier()
            if rank == victim:
                threading.Timer(delay, die).start()
            traffic.run(itertools.count())
        except dist.DistBackendError as error:
            assert str(error).startswith(f"myext: rank {victim} "), str(error)
            return time.monotonic() - float((job_folder() / "killed").read_text())

    delays = run_placed(body, deal(ranks, hosts), casualties=[victim])
    return max(delay for rank, delay in enumerate(delays) if rank != victim)


def plan_deaths(draw, ranks, kills):
    """Returns waves of one or two victims. The second one dies in the shrink that follows the first."""
    victims, waves = draw.sample(range(ranks), kills), []
    while victims:
        size = 1 + (draw.random() < 0.4)
        waves.append(victims[:size])
        del victims[:size]
    return waves


def die_in(seconds, rank):
    """The kernel ends the process, at an instant that depends neither on the GIL nor on a system call."""
    (job_folder() / f"death-{rank}").write_text(repr(time.monotonic() + seconds))
    signal.setitimer(signal.ITIMER_REAL, seconds + 1e-6)


def outlive(waves, seed, rank, shrink_seconds):
    """Returns the members after each shrink, and for each death what `shrink_repeatedly` does."""
    members, history, recoveries = list(range(dist.get_world_size())), [], {}
    traffic, draw, shrinks = Traffic(seed, subgroups=0), random.Random(seed + rank), []
    for first, *second in waves:
        while {first, *second}.intersection(members):
            try:
                traffic.regroup(seed + len(history), subgroups=2 * (first in members))
                dist.barrier()
                if rank == first:
                    die_in(draw.uniform(0, 0.1), rank)
                traffic.run(itertools.count())
            except dist.DistBackendError as error:
                failed = {members[other] for other in torch_ext.group_info().failed_ranks}
                assert failed and failed <= {first, *second}, (failed, str(error))
            if rank in second and first in members:
                die_in(draw.uniform(0, shrink_seconds), rank)
            before, start = members, time.monotonic()
            members = [members[other] for other in torch_ext.shrink()]
            shrinks.append((start, time.monotonic()))
            history.append(members)
            for lost in set(before) - set(members):
                death = float((job_folder() / f"death-{lost}").read_text())
                recoveries[lost] = shrinks[-1][1] - death, any(begin < death < end for begin, end in shrinks)
    traffic.regroup(seed, subgroups=0)
    traffic.run(range(20))
    return history, recoveries


def shrink_repeatedly(seed, kills, hosts=1):
    """Kills that many ranks of one job.

    Returns for each the seconds until the last survivor had gone on, and whether it died in a shrink.
    """
    draw = random.Random(seed)
    ranks = draw.randint(kills + 1, WORLD_SIZES[-1])
    waves, over_tcp = plan_deaths(draw, ranks, kills), draw.random() < 0.5
    victims = [victim for wave in waves for victim in wave]

    def body(rank):
        gc.freeze()  # Or each collection would walk all of torch.
        store = next(dist.rendezvous("env://"))[0] if over_tcp else fresh_store("job")
        join = functools.partial(dist.init_process_group, "myext", store=store, rank=rank, world_size=ranks)
        join()
        start = time.monotonic()
        torch_ext.shrink()  # Shows how long one takes, and makes what a process keeps for good.
        shrink_seconds = time.monotonic() - start
        dist.destroy_process_group()
        before = holdings()[0]
        join()
        outcome = outlive(waves, seed, rank, shrink_seconds)
        dist.destroy_process_group()
        assert holdings()[0] == before, (holdings()[0], before)
        return outcome

    def environment(rank):
        return {"MYEXT_HOST_ID": deal(ranks, hosts)[rank]}

    outcomes = run_as_torchrun(body, ranks, env=environment, casualties=victims, timeout=60)
    histories, recoveries = zip(*filter(None, outcomes), strict=True)
    assert all(history == histories[0] for history in histories), histories
    assert histories[0][-1] == sorted(set(range(ranks)) - set(victims))
    return [max(recovery[victim] for recovery in recoveries) for victim in victims]


def report(delays, what):
    if delays:
        median, worst = statistics.median(delays), max(delays)
        print(f"{len(delays)} kills: all had {what} after {median:.2f} s (median), {worst:.2f} s (worst)")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=1_000_000)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--shrinks", type=int, default=200, help="kills after which the survivors go on")
    parser.add_argument("--hosts", type=int, default=1, help="deal the ranks onto this many pretend hosts")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.operations:
        soak(options.operations, options.seed, options.hosts)
    report([kill_once(options.seed + kill, options.hosts) for kill in range(options.kills)], "raised")
    recoveries = []
    while left := options.shrinks - len(recoveries):
        recoveries += shrink_repeatedly(options.seed + len(recoveries), min(left, 5), options.hosts)
    report([seconds for seconds, _ in recoveries], "shrunk")
    if recoveries:
        print(f"{sum(in_shrink for _, in_shrink in recoveries)} of those kills came during a shrink")


if __name__ == "__main__":
    main()
