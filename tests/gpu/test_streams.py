"""NCCL's stream rules, on a real GPU."""

import pytest
import torch
import torch.distributed as dist

from tests.collectives.forms import all_gather_single, reduce_scatter_single
from tests.jobs import on_every_rank
from tests.placements import CUDA, CUDA_NCCL, CUDA_SHARED, CUDA_STAGED, placed
from tests.reference import assert_same

COUNT = 2**20
any_layout = pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])


def stall():
    """Keeps the current stream busy for far longer than the host needs to issue a collective."""
    torch.cuda._sleep(100_000_000)


def written_late(job, value, step=1):
    tensor = job.full(-1, COUNT * step)[::step]
    stall()
    return tensor.fill_(value)


@placed(*CUDA)
@any_layout
@pytest.mark.parametrize("finish", ["blocking", "wait", "future", "callback"])
@on_every_rank
def test_a_collective_follows_the_kernels_on_the_current_stream_and_precedes_later_ones(job, finish, step):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = written_late(job, 1, step)
        work = dist.all_reduce(tensor, async_op=finish != "blocking")
        if finish == "wait":
            work.wait()
        elif finish == "future":
            work.get_future().wait()
        elif finish == "callback":
            tensor = work.get_future().then(lambda future: future.value()[0].clone()).wait()
        assert_same(tensor + 1, job.full(job.size + 1, COUNT))


@placed(*CUDA)
@any_layout
@on_every_rank
def test_wait_orders_the_stream_that_is_current_then(job, step):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = written_late(job, 1, step)
        work = dist.all_reduce(tensor, async_op=True)
    with torch.cuda.stream(torch.cuda.Stream()):
        work.wait()
        assert_same(tensor.clone(), job.full(job.size, COUNT))


@placed(*CUDA)
@pytest.mark.parametrize("tag", [0, 1])
@on_every_rank
def test_messages_follow_the_kernels_on_the_current_stream(job, tag):
    with torch.cuda.stream(torch.cuda.Stream()):
        if job.rank == 0:
            dist.send(written_late(job, 7), 1, tag=tag)
        elif job.rank == 1:
            stall()  # So that the data would be overwritten if it came early.
            dist.recv(tensor := written_late(job, 0), 0, tag=tag)
            assert_same(tensor, job.full(7, COUNT))
    dist.barrier()


@placed(*CUDA)
@pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])
@on_every_rank
def test_calls_from_several_streams_do_not_mix(job, async_op):
    pending = []
    for turn in range(8):
        with torch.cuda.stream(stream := torch.cuda.Stream()):
            slow = (turn + job.rank) % 3 == 0
            tensor = written_late(job, turn) if slow else job.full(turn, COUNT)
            pending.append((stream, tensor, dist.all_reduce(tensor, async_op=async_op)))
    for turn, (stream, tensor, work) in enumerate(pending):
        with torch.cuda.stream(stream):
            if async_op:
                work.wait()
            assert_same(tensor, job.full(turn * job.size, COUNT))


@placed(*CUDA)
@any_layout
@on_every_rank
def test_the_allocator_does_not_reuse_an_input_that_is_still_needed(job, step):
    whole = job.full(0, COUNT * job.size * step)[::step]
    if job.rank != 0:
        stall()
    work = all_gather_single(whole, job.full(job.rank, COUNT), async_op=True)
    litter = [job.full(-1, COUNT) for _ in range(8)]
    work.wait()
    assert_same(whole, torch.arange(float(job.size)).repeat_interleave(COUNT))
    assert_same(torch.cat(litter), job.full(-1, 8 * COUNT))


@placed(*CUDA)
@on_every_rank
def test_an_async_call_does_not_hold_up_the_host_or_the_current_stream(job, tmp_path):
    tensor = job.full(1) + 0  # Loading a kernel for the first time may wait for the whole device.
    store = dist.FileStore(str(tmp_path / "store"), -1)
    if job.rank != 0:
        store.wait(["computed"])
    work = dist.all_reduce(tensor, async_op=True)
    if job.rank == 0:
        assert (job.full(1) + 1).tolist() == [2] * 4
        store.set("computed", "")
    work.wait()
    assert_same(tensor, job.full(job.size))


@placed(*CUDA)
@any_layout
@pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])
@on_every_rank
def test_a_barrier_waits_for_the_gpu_work_of_its_group(job, async_op, step):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = written_late(job, 1, step)
        dist.all_reduce(tensor, async_op=async_op)
    dist.barrier()
    assert_same(tensor, job.full(job.size, COUNT))


@placed(CUDA_NCCL)
@any_layout
@pytest.mark.parametrize("async_op", [False, True], ids=["blocking", "async"])
@on_every_rank
def test_a_graph_replays_collectives_on_nccl(job, async_op, step):
    whole, own = job.full(0, 4 * job.size * step)[::step], job.full(0)

    def collectives():
        work = dist.all_reduce(whole, async_op=async_op)
        if async_op:
            work.wait()
        reduce_scatter_single(own, whole)

    collectives()
    dist.barrier()
    graph = torch.cuda.CUDAGraph()
    # NCCL's watchdog thread queries events, which the default mode forbids during a capture.
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        collectives()
    for value in (1, 2):
        whole.fill_(value)
        graph.replay()
        assert_same(own, job.full(value * job.size**2))
    graph.reset()  # NCCL cannot shut down while a graph holds it.


@placed(CUDA_SHARED, CUDA_STAGED)
@on_every_rank
def test_a_graph_is_refused_where_the_host_takes_part(job):
    tensor = job.full(0)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
        tensor += 1
        with pytest.raises(dist.DistBackendError, match="cannot be captured in a CUDA graph"):
            dist.all_reduce(tensor)
    job.check_group()


@placed(*CUDA)
@on_every_rank
def test_cpu_and_gpu_tensors_take_turns_in_one_group(job):
    tensors = [job.full(turn).to("cpu" if turn % 2 else job.device) for turn in range(6)]
    for work in [dist.all_reduce(tensor, async_op=True) for tensor in tensors]:
        work.wait()
    assert [tensor[0].item() for tensor in tensors] == [turn * job.size for turn in range(6)]
