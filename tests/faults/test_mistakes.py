"""Ranks that disagree all get the same error, before any output is written."""
# ruff: noqa: E501 - pinned output cannot be wrapped

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

from tests.faults.jobs import LARGE, common, error_of, near_and_far, on_one_host_and_two
from tests.ranks import run_placed
from tests.torchscript import needs_torchscript


def disagreement(placement, call):
    """Runs `call(rank, make)` on each rank. `make` gives it tensors, which must stay as they were."""

    def body(rank):
        tensors = []

        def make(count, dtype=torch.float32):
            tensors.append(torch.full((count,), rank + 1, dtype=dtype))
            return tensors[-1]

        message = error_of(call, rank, make)
        assert all((tensor == rank + 1).all() for tensor in tensors)
        return message

    return common(run_placed(body, placement))


@on_one_host_and_two
def test_different_collectives(placement):
    def call(rank, make):
        dist.barrier()
        [dist.all_reduce, lambda tensor: dist.broadcast(tensor, 1), lambda _: dist.barrier()][rank](make(4))

    assert_expected_inline(
        disagreement(placement, call),
        """\
myext: the ranks disagree on collective 2 of group "default" (ranks 0-2)
  rank 0: all_reduce SUM float32[4]
  rank 1: broadcast float32[4] from rank 1
  rank 2: barrier""",
    )


@on_one_host_and_two
def test_different_dtypes_of_one_width(placement):
    def call(rank, make):
        dist.all_reduce(make(4, torch.int32 if rank == 1 else torch.float32))

    assert_expected_inline(
        disagreement(placement, call),
        """\
myext: rank 1 disagrees on collective 1 of group "default" (ranks 0-2)
  ranks 0, 2: all_reduce SUM float32[4]
  rank 1:     all_reduce SUM int32[4]""",
    )


@pytest.mark.parametrize("placement", ["aaaa", "aabb", "abca"])
def test_counts_that_would_take_different_algorithms(placement):
    def call(rank, make):
        dist.all_reduce(make([LARGE, LARGE, 0, 4][rank]), async_op=True).wait()

    assert_expected_inline(
        disagreement(placement, call),
        """\
myext: the ranks disagree on collective 1 of group "default" (ranks 0-3)
  ranks 0, 1: all_reduce SUM float32[1048576]
  rank 2:     all_reduce SUM float32[0]
  rank 3:     all_reduce SUM float32[4]""",
    )


@pytest.mark.parametrize("placement", ["aab", "abc", "aabbcd"])
@pytest.mark.parametrize("other", ["all_reduce", "reduce", "reduce_scatter", "all_gather"])
def test_a_large_reduction_that_has_begun_to_cross_the_network(placement, other):
    ranks = len(placement)

    def call(rank, make):
        dist.all_reduce(torch.ones(LARGE))
        if rank < ranks - 1:
            return dist.all_reduce(make(LARGE))
        pieces = [make(LARGE) for _ in range(ranks)]
        {
            "all_reduce": lambda: dist.all_reduce(make(LARGE // 16)),
            "reduce": lambda: dist.reduce(make(LARGE), 0),
            "reduce_scatter": lambda: dist.reduce_scatter(make(LARGE), pieces),
            "all_gather": lambda: dist.all_gather(pieces, make(LARGE)),
        }[other]()

    headline, _, odd_one = disagreement(placement, call).splitlines()
    assert headline.startswith(f"myext: rank {ranks - 1} disagrees on collective 2 ")
    assert odd_one.split()[:3] == ["rank", f"{ranks - 1}:", other]


@on_one_host_and_two
def test_different_reduce_ops(placement):
    def call(rank, make):
        dist.reduce(make(4), 0, dist.ReduceOp.MAX if rank == 2 else dist.ReduceOp.SUM)

    assert_expected_inline(
        disagreement(placement, call),
        """\
myext: rank 2 disagrees on collective 1 of group "default" (ranks 0-2)
  ranks 0, 1: reduce SUM float32[4] to rank 0
  rank 2:     reduce MAX float32[4] to rank 0""",
    )


@on_one_host_and_two
def test_different_roots(placement):
    def call(rank, make):
        dist.broadcast(make(4), 2 if rank == 2 else 0)

    assert_expected_inline(
        disagreement(placement, call),
        """\
myext: rank 2 disagrees on collective 1 of group "default" (ranks 0-2)
  ranks 0, 1: broadcast float32[4] from rank 0
  rank 2:     broadcast float32[4] from rank 2""",
    )


@on_one_host_and_two
def test_the_root_of_a_broadcast_hears_of_a_wrong_receiver(placement):
    def call(rank, make):
        dist.broadcast(make(LARGE - (rank == 2)), 0)

    assert_expected_inline(
        disagreement(placement, call),
        """\
myext: rank 2 disagrees on collective 1 of group "default" (ranks 0-2)
  ranks 0, 1: broadcast float32[1048576] from rank 0
  rank 2:     broadcast float32[1048575] from rank 0""",
    )


@on_one_host_and_two
def test_gather_of_a_piece_that_the_root_has_no_room_for(placement):
    def call(rank, make):
        dist.gather(make(5 if rank == 2 else 4), [make(4) for _ in range(3)] if rank == 1 else None, 1)

    assert_expected_inline(
        disagreement(placement, call),
        """\
myext: rank 2 disagrees on collective 1 of group "default" (ranks 0-2)
  ranks 0, 1: gather float32[4] to rank 1
  rank 2:     gather float32[5] to rank 1""",
    )


@on_one_host_and_two
def test_uneven_pieces_that_the_root_has_in_another_order(placement):
    def body(rank):
        pieces = [torch.ones(count) for count in (1, 2, 3)] if rank == 0 else None
        return error_of(dist.scatter, torch.ones([1, 3, 2][rank]), pieces, 0)

    assert_expected_inline(
        common(run_placed(body, placement, env={"MYEXT_CHECKS": "host"})),
        """\
myext: the ranks disagree on collective 1 of group "default" (ranks 0-2)
  rank 0: scatter float32[1] from rank 0 in pieces of [1, 2, 3]
  rank 1: scatter float32[3] from rank 0
  rank 2: scatter float32[2] from rank 0""",
    )


@on_one_host_and_two
def test_scatter_into_the_wrong_dtype(placement):
    def call(rank, make):
        output = make(4, torch.float64 if rank == 2 else torch.float32)
        dist.scatter(output, [make(4) for _ in range(3)] if rank == 0 else None, 0)

    assert_expected_inline(
        disagreement(placement, call),
        """\
myext: rank 2 disagrees on collective 1 of group "default" (ranks 0-2)
  ranks 0, 1: scatter float32[4] from rank 0
  rank 2:     scatter float64[4] from rank 0""",
    )


@on_one_host_and_two
def test_all_to_all_splits_that_do_not_pair_up_though_the_totals_do(placement):
    def call(rank, make):
        dist.all_to_all_single(make(6), make(6), [2, 2, 2], [1, 3, 2] if rank == 2 else [2, 2, 2])

    assert_expected_inline(
        disagreement(placement, call),
        """\
myext: rank 2 disagrees on collective 1 of group "default" (ranks 0-2)
  ranks 0, 1: all_to_all float32[6]
  rank 2:     all_to_all float32[6], sends [1, 3, 2], expects [2, 2, 2]""",
    )


@on_one_host_and_two
def test_all_gather_with_different_ideas_of_the_pieces(placement):
    def call(rank, make):
        counts = [2, 1, 3] if rank == 2 else [1, 2, 3]
        dist.all_gather([make(count) for count in counts], make(counts[rank]))

    assert_expected_inline(
        disagreement(placement, call),
        """\
myext: rank 2 disagrees on collective 1 of group "default" (ranks 0-2)
  ranks 0, 1: all_gather float32[6] in pieces of [1, 2, 3]
  rank 2:     all_gather float32[6] in pieces of [2, 1, 3]""",
    )


@on_one_host_and_two
def test_reduce_scatter_with_different_ideas_of_the_pieces(placement):
    def call(rank, make):
        counts = [2, 3, 1] if rank == 0 else [2, 2, 2]
        dist.reduce_scatter(make(counts[rank]), [make(count) for count in counts])

    assert_expected_inline(
        disagreement(placement, call),
        """\
myext: rank 0 disagrees on collective 1 of group "default" (ranks 0-2)
  rank 0:     reduce_scatter SUM float32[6] in pieces of [2, 3, 1]
  ranks 1, 2: reduce_scatter SUM float32[2]""",
    )


@on_one_host_and_two
def test_a_coalesced_call_that_differs_after_its_first_tensor(placement):
    def call(rank, make):
        counts = [4, 3, 2] if rank == 2 else [4, 2, 3]
        dist.group.WORLD.allreduce_coalesced([make(count) for count in counts]).wait()

    assert_expected_inline(
        disagreement(placement, call),
        """\
myext: rank 2 disagrees on collective 1 of group "default" (ranks 0-2)
  ranks 0, 1: all_reduce SUM float32[9], coalesced from float32[4], float32[2], float32[3]
  rank 2:     all_reduce SUM float32[9], coalesced from float32[4], float32[3], float32[2]""",
    )


@on_one_host_and_two
def test_a_sparse_tensor_against_dense_ones(placement):
    def call(rank, make):
        dist.all_reduce(make(4).to_sparse() if rank == 2 else make(4))

    assert_expected_inline(
        disagreement(placement, call),
        """\
myext: rank 2 disagrees on collective 1 of group "default" (ranks 0-2)
  ranks 0, 1: all_reduce SUM float32[4]
  rank 2:     sparse_all_reduce SUM float32[4]""",
    )


@pytest.mark.parametrize("placement", ["aaaa", "aabb"])
def test_a_subgroup_names_global_ranks_and_fails_alone(placement):
    def body(rank):
        group = dist.new_group([1, 3])
        message = error_of(dist.broadcast, torch.ones(4), rank, group) if rank % 2 else None
        total = torch.ones(1)
        dist.all_reduce(total)
        assert total == 4
        return message

    assert_expected_inline(
        common(run_placed(body, placement)),
        """\
myext: the ranks disagree on collective 1 of group "1" (ranks 1, 3)
  rank 1: broadcast float32[4] from rank 1
  rank 3: broadcast float32[4] from rank 3""",
    )


@on_one_host_and_two
def test_equal_counts_in_different_shapes_are_legal(placement):
    def body(rank):
        tensor = torch.arange(6.0).reshape([(6,), (2, 3), (3, 2, 1)][rank])
        dist.all_reduce(tensor)
        return tensor.flatten().tolist()

    assert run_placed(body, placement) == [[0, 3, 6, 9, 12, 15]] * 3


@on_one_host_and_two
@needs_torchscript
def test_a_rank_inside_a_trace_is_pointed_to_dry_run(placement):
    def reduce(tensor):
        dist.all_reduce(tensor)
        return tensor

    def body(rank):
        if rank == 2:
            return error_of(torch.jit.trace, reduce, torch.ones(4), check_trace=False)
        return error_of(dist.barrier)

    assert_expected_inline(
        common(run_placed(body, placement)),
        """\
myext: rank 2 disagrees on collective 1 of group "default" (ranks 0-2)
  ranks 0, 1: barrier
  rank 2:     all_reduce SUM float32[4]
rank 2 was inside torch.jit.trace, which really communicates. Trace on every rank with the same check_trace, or trace on one rank inside `with torch_ext.dry_run():`.""",
    )


def wrong_recv(placement, sent, room, source=0):
    """Returns the receiver's error, which the sender must get in its next call at the latest."""

    def send_then_barrier():
        dist.send(sent, 1, tag=7)
        dist.barrier()

    def body(rank):
        if rank == 0:
            return error_of(send_then_barrier)
        message = error_of(dist.recv, room, source, tag=7)
        assert not room.any()
        return message

    return common(run_placed(body, placement))


@near_and_far
class TestWrongRecv:
    def test_too_large(self, placement):
        assert_expected_inline(
            wrong_recv(placement, torch.ones(4), torch.zeros(8)),
            """\
myext: the recv of rank 1 does not fit what rank 0 sent with tag 7 in group "default" (ranks 0-1)
  rank 0: send float32[4] to rank 1
  rank 1: recv float32[8] from rank 0""",
        )

    def test_too_small_from_any_source(self, placement):
        assert_expected_inline(
            wrong_recv(placement, torch.ones(LARGE), torch.zeros(4), None),
            """\
myext: the recv of rank 1 does not fit what rank 0 sent with tag 7 in group "default" (ranks 0-1)
  rank 0: send float32[1048576] to rank 1
  rank 1: recv float32[4] from rank 0""",
        )

    def test_another_dtype_of_the_same_width(self, placement):
        assert_expected_inline(
            wrong_recv(placement, torch.ones(4), torch.zeros(4).int()),
            """\
myext: the recv of rank 1 does not fit what rank 0 sent with tag 7 in group "default" (ranks 0-1)
  rank 0: send float32[4] to rank 1
  rank 1: recv int32[4] from rank 0""",
        )


@on_one_host_and_two
def test_wrong_arguments_on_one_rank_leave_the_group_usable(placement):
    calls = [
        lambda: dist.all_reduce(torch.ones(4), dist.ReduceOp.BAND),
        lambda: dist.all_gather([torch.ones(4)] * 2, torch.ones(4)),
        lambda: dist.all_to_all_single(torch.ones(6), torch.ones(6), [2, 2, 2], [1, 1, 1]),
        lambda: dist.group.WORLD.broadcast(torch.ones(4), 3),
        lambda: dist.group.WORLD.send([torch.ones(4)], 3, 0),
    ]

    def body(rank):
        messages = []
        for call in calls if rank == 1 else []:
            with pytest.raises(ValueError) as caught:
                call()
            messages.append(str(caught.value))
        total = torch.ones(1)
        dist.all_reduce(total)
        assert total == 3
        return "\n".join(messages)

    assert_expected_inline(
        run_placed(body, placement)[1],
        """\
myext: all_reduce: the op BAND is not defined for dtype float32
myext: all_gather: the output list has length 2, but the group's size is 3
myext: all_to_all: the input split sizes [1, 1, 1] must be 3 non-negative numbers that add up to 6, the size of its first dimension
myext: broadcast: the root rank 3 is outside group "default" (ranks 0-2), whose size is 3
myext: send: the destination rank 3 is outside group "default" (ranks 0-2), whose size is 3""",
    )
