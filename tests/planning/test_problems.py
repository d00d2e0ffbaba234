"""Wrong programs get one problem that names their ranks and lines, and right ones get none."""

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from torch import nn, ones

import torch_ext

from .tools import marked_lines, plan_of

ALL = (0, 1, 2, 3)
WRONG, RIGHT = [], []


def wrong(kind, ranks):
    return lambda step: WRONG.append(pytest.param(step, kind, ranks, id=step.__name__))


def pair_twice():
    return dist.new_group([0, 1]), dist.new_group([0, 1])


@wrong("mismatch", ALL)
def another_collective(rank):
    if rank == 2:
        dist.broadcast(ones(3), 0)  # here
    else:
        dist.all_reduce(ones(3))  # here


@wrong("mismatch", ALL)
def another_size(rank):
    dist.all_reduce(ones(3 + (rank == 1)))  # here


@wrong("mismatch", ALL)
def another_dtype(rank):
    dist.all_reduce(ones(3, dtype=torch.int32 if rank else torch.float32), async_op=True)  # here


@wrong("mismatch", ALL)
def another_op(rank):
    functional.all_reduce(ones(3), "max" if rank else "sum", dist.group.WORLD).wait()  # here


@wrong("mismatch", ALL)
def another_root(rank):
    dist.reduce(ones(3), int(rank == 3))  # here


@wrong("mismatch", ALL)
def splits_that_do_not_fit(rank):
    dist.all_to_all_single(ones(4), ones(4), [1] * 4, [2, 0, 1, 1] if rank == 3 else [1] * 4)  # here


@wrong("mismatch", ALL)
def the_same_wrong_splits_everywhere(rank):
    counts = ones(10)
    dist.all_to_all_single(counts, ones(10), [1, 2, 3, 4], [1, 2, 3, 4])  # here
    counts.tolist()


@wrong("mismatch", ALL)
def a_piece_that_the_root_does_not_expect(rank):
    dist.gather(ones(2 + (rank == 2)), [ones(2) for _ in ALL] if rank == 0 else None)  # here


@wrong("mismatch", ALL)
def a_sum_that_is_read(rank):
    count = ones(1 + (rank == 1))
    dist.all_reduce(count)  # here
    count.tolist()


@wrong("mismatch", ALL)
def unlike_models(rank):
    nn.parallel.DistributedDataParallel(nn.Linear(*((2, 3) if rank else (3, 2)), bias=False))  # here


@wrong("mismatch", ALL)
def each_makes_only_its_own_group(rank):
    dist.new_group([0, 1] if rank < 2 else [2, 3])  # here


@wrong("mismatch", (0, 1))
def a_recv_of_another_size(rank):
    if rank == 0:
        dist.send(ones(3), 1)  # here
    if rank == 1:
        dist.recv(ones(4), 0)  # here


@wrong("missing", ALL)
def only_one_rank_logs(rank):
    if rank == 0:
        dist.all_reduce(ones(1))  # here


@wrong("missing", ALL)
def an_extra_call_that_pairs_with_the_next(rank):
    if rank == 0:
        dist.all_reduce(ones(1))  # here
    dist.all_reduce(ones(1))


@wrong("missing", (2, 3))
def a_subgroup_call_ahead_of_a_barrier(rank):
    group = dist.new_group([2, 3])
    if rank == 2:
        dist.barrier(group, async_op=True)  # here
    dist.barrier()


@wrong("missing", ALL)
def objects_that_nobody_sends(rank):
    if rank:
        dist.broadcast_object_list([None], 0)  # here


@wrong("missing", (0, 3))
def a_send_without_a_recv(rank):
    if rank == 0:
        dist.isend(ones(1), 3)  # here


@wrong("missing", (0, 1))
def another_tag(rank):
    if rank == 0:
        dist.send(ones(1), 1, tag=1)  # here
    if rank == 1:
        dist.recv(ones(1), 0, tag=2)  # here


@wrong("missing", ALL)
def a_recv_from_anyone_without_a_send(rank):
    if rank == 0:
        dist.recv(ones(1))  # here


@wrong("deadlock", (0, 1))
def crossed_groups(rank):
    first, second = pair_twice()
    if rank == 0:
        dist.all_reduce(ones(1), group=first)  # here
        dist.all_reduce(ones(1), group=second)
    if rank == 1:
        dist.all_reduce(ones(1), group=second)  # here
        dist.all_reduce(ones(1), group=first)
    dist.barrier()


@wrong("deadlock", (0, 1))
def crossed_futures(rank):
    groups = pair_twice()
    for group in (groups, groups[::-1], (), ())[rank]:
        dist.all_reduce(ones(1), group=group, async_op=True).get_future().wait()  # here


@wrong("deadlock", (0, 1))
def crossed_functional_collectives(rank):
    groups = pair_twice()
    for group in (groups, groups[::-1], (), ())[rank]:
        functional.all_reduce(ones(1), "sum", group) + 1  # here


@wrong("deadlock", ALL)
def a_ring_of_blocking_sends(rank):
    dist.send(ones(1), (rank + 1) % 4)  # here
    dist.recv(ones(1), (rank - 1) % 4)


@wrong("deadlock", ALL)
def a_ring_of_batches_that_wait_too_early(rank):
    for op, peer in ((dist.irecv, rank - 1), (dist.isend, rank + 1)):
        dist.batch_isend_irecv([dist.P2POp(op, ones(1), peer % 4)])[0].wait()  # here


@wrong("deadlock", (0, 1))
def both_wait_for_objects(rank):
    if rank < 2:
        dist.recv_object_list([None], 1 - rank)  # here
        dist.send_object_list([rank], 1 - rank)


@wrong("deadlock", ALL)
def a_message_across_a_barrier(rank):
    if rank == 0:
        dist.send(ones(1), 1)  # here
    dist.barrier()  # here
    if rank == 1:
        dist.recv(ones(1), 0)


@pytest.mark.parametrize(("step", "kind", "ranks"), WRONG)
def test_a_wrong_program(step, kind, ranks):
    plan = plan_of(step, warmup=0 if step.__name__.startswith(("each", "a_subgroup")) else 2)
    (problem,) = plan.problems
    assert (problem.kind, problem.ranks) == (kind, ranks)
    assert all(line in problem.message for line in marked_lines(step)), problem.message
    assert problem.message in str(plan)


@RIGHT.append
def uneven_sizes_shapes_and_forms(rank):
    dist.all_reduce(ones(2, 3) if rank else ones(6))
    dist.all_gather([ones(peer + 1) for peer in ALL], ones(rank + 1))
    dist.reduce_scatter(ones(rank + 1), [ones(peer + 1) for peer in ALL])
    dist.scatter(ones(rank), [ones(peer) for peer in ALL] if rank == 1 else None, src=1)
    dist.all_to_all_single(ones(4 * rank, 2), ones(6, 2), [rank] * 4, list(ALL))


@RIGHT.append
def crossed_groups_that_wait_afterwards(rank):
    groups = pair_twice()
    if rank < 2:
        order = groups[::-1] if rank else groups
        for work in [dist.all_reduce(ones(1), group=group, async_op=True) for group in order]:
            work.wait()
        sum([functional.all_reduce(ones(1), "sum", group) for group in order])


@RIGHT.append
def rings(rank):
    after, before = (rank + 1) % 4, (rank - 1) % 4
    work = dist.isend(ones(1), after)
    dist.recv(ones(1), before)
    work.wait()
    for work in dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, ones(1), after), dist.P2POp(dist.irecv, ones(1), before)]
    ):
        work.wait()
    for call, peer in ((dist.send, after), (dist.recv, before))[:: 1 if rank % 2 else -1]:
        call(ones(1), peer)


@RIGHT.append
def tags_out_of_order_into_one_buffer(rank):
    if rank == 0:
        buffer = ones(3)
        late, early = dist.irecv(buffer[:1], 1, tag=1), dist.irecv(buffer[1:], 1, tag=2)
        early.wait()
        dist.send(buffer[1:] * 2, 1)
        late.wait()
    if rank == 1:
        dist.send(ones(2), 0, tag=2)
        dist.recv(ones(2), 0)
        dist.send(ones(1), 0, tag=1)


@RIGHT.append
def a_server_whose_clients_come_in_a_forced_order(rank):
    for client in (3, 1, 2):
        if rank == 0:
            assert dist.recv(ones(1)) == client
            dist.send(ones(client), client)
        if rank == client:
            dist.send(ones(1), 0)
            dist.recv(ones(rank), 0)
        dist.barrier()


@RIGHT.append
def ddp_with_uneven_inputs(rank):
    model = nn.parallel.DistributedDataParallel(nn.Linear(2, 2))
    with model.join():
        for _ in range(1 + rank % 2):
            model(ones(2)).sum().backward()


@RIGHT.append
def groups_that_only_their_members_make(rank):
    group = dist.new_group([0, 1] if rank < 2 else [2, 3], use_local_synchronization=True)
    dist.all_reduce(ones(1 + rank // 2), group=group)
    dist.destroy_process_group(group)


@pytest.mark.parametrize("ranks", ["all", [0], [1, 3]])
@pytest.mark.parametrize("step", RIGHT)
def test_a_right_program(step, ranks):
    plan = plan_of(step, ranks=ranks)
    assert plan.problems == []
    assert [each.rank for each in plan.ranks] == list(ALL if ranks == "all" else ranks)


def test_independent_mistakes_are_each_named():
    def setup():
        rank = dist.get_rank()
        group, _ = dist.new_subgroups(2)
        return lambda: dist.all_reduce(ones(1 + (rank in (1, 4))), group=group)

    assert [problem.ranks for problem in torch_ext.plan(setup, 6, "all").problems] == [(0, 1), (4, 5)]


def test_a_message_about_many_ranks_stays_short():
    (problem,) = plan_of(lambda rank: dist.broadcast(ones(1), int(rank == 7)), 12).problems
    rows = problem.message.splitlines()
    assert [row.split(" at ")[0] for row in rows[1:]] == [
        "  rank 7: broadcast float32[1], root 1",
        "  ranks 0-6, 8-11: broadcast float32[1], root 0",
    ]


def test_a_rank_that_is_stuck_has_no_figures_and_its_peer_is_blamed():
    plan = plan_of(lambda rank: rank == 0 and dist.recv_object_list([None], 2), ranks=[0])
    assert plan.ranks == []
    assert [(problem.kind, problem.ranks) for problem in plan.problems] == [("missing", (0, 2))]
