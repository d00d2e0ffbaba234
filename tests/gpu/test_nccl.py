"""What myext makes its NCCL with, and the waits that it does in NCCL's place."""

import contextlib
import os
import signal
import threading
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import torch_ext
from tests import stand_in
from tests.collectives.test_async import await_that
from tests.collectives.test_messages import wait_for
from tests.gpu.lateness import held, late_streams
from tests.gpu.lone_calls import CALLS, connected_group, warm_up
from tests.jobs import new_group, on_every_rank, run_fresh
from tests.placements import CUDA, CUDA_NCCL, NCCL, placed
from tests.reference import assert_same

SHORT = timedelta(milliseconds=50)
on_stand_in, on_any_nccl = placed(NCCL), placed(NCCL, CUDA_NCCL)


@contextlib.contextmanager
def times_out():
    """And leaves no stream stuck."""
    with pytest.raises(dist.DistBackendError, match=r"ranks? 1.* not arrive within the timeout of 0.05 s"):
        yield
    torch.accelerator.synchronize()


@on_stand_in
@on_every_rank
def test_nccl_is_made_to_report_errors_and_never_to_end_the_process(job):
    users = {"TORCH_NCCL_BLOCKING_WAIT": "1", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    with connected_group(job, **users) as group:
        variables = stand_in.nccl_of(group).environment
        assert variables["TORCH_NCCL_ENABLE_MONITORING"] == variables["TORCH_NCCL_BLOCKING_WAIT"] == "0"
        assert variables["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "2"
        assert users.items() <= os.environ.items()
        assert "TORCH_NCCL_ENABLE_MONITORING" not in os.environ


@on_stand_in
@pytest.mark.parametrize("call", ["all_reduce", "irecv"])
@on_every_rank
def test_a_call_that_nccl_has_cut_short_is_never_taken_for_complete_and_holds_up_no_destroy(job, call):
    with connected_group(job, MYEXT_CHECKS="host") as group:
        if job.rank == 0:
            work = CALLS[call](job, group)
            stand_in.nccl_of(group, (1, 0) if call == "irecv" else None).backend.fail()
            with pytest.raises(dist.DistBackendError, match="rank 0 had an error in NCCL"):
                work.wait(timedelta(seconds=30))


@on_stand_in
@on_every_rank
def test_the_engine_of_torch_2_16_is_bound_to_the_gpu_of_the_tensors(job):
    with stand_in.new_engine(), new_group() as chosen, new_group() as early:
        job.check_group(chosen)
        pieces = [job.full(0, 4 * (rank == 2)) for rank in range(job.size)]
        dist.all_gather(pieces, job.full(7, 4 * (job.rank == 2)), chosen)
        assert_same(torch.cat(pieces), job.full(7))
        for group in (chosen, early):
            # With that engine, a message may be in a batch on one end only.
            if job.rank == 0:
                dist.send(job.full(7), 1, group)
            elif job.rank == 1:
                wait_for(dist.batch_isend_irecv([dist.P2POp(dist.irecv, tensor := job.full(0), 0, group)]))
                assert_same(tensor, job.full(7))


@on_stand_in
@on_every_rank
def test_memory_pools_go_to_nccl(job):
    with new_group() as group:
        backend = group._get_backend(job.device)
        assert backend.mem_allocator is None  # As the stand-in's is.
        assert torch_ext.group_info(group).gpu_route is None
        backend.register_mem_pool("pool", symm=True)
        nccl = stand_in.nccl_of(group).backend
        assert nccl.pools == {"pool": True}
        assert (backend.mem_allocator, nccl.allocator_requests) == (None, 1)
        assert backend.supports_tensor_alloc(job.device)
        assert backend.allocate_tensor(4, dtype=torch.int32, device=job.device).shape == (4,)
        backend.deregister_mem_pool("pool")
        assert not nccl.pools


@placed(*CUDA)
@on_every_rank
def test_tensors_may_come_from_a_registered_pool(job):
    backend = dist.group.WORLD._get_backend(job.device)
    try:
        pool = torch.cuda.MemPool(backend.mem_allocator)
    except RuntimeError as error:  # torch's NCCL has an allocator only for GPUs with multicast.
        assert "not supported" in str(error)
        pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensor = job.full(1)
    backend.register_mem_pool(pool)
    dist.all_reduce(tensor)
    assert_same(tensor, job.full(job.size))
    backend.deregister_mem_pool(pool)


@on_any_nccl
@on_every_rank
def test_calls_and_waits_only_enqueue(job):
    tensor = job.full(1)
    with held(job):
        dist.all_reduce(tensor)
        work = dist.all_reduce(tensor, async_op=True)
        work.wait()
        assert not work.is_completed()
    assert_same(tensor, job.full(job.size**2))


@on_any_nccl
@pytest.mark.parametrize("how", ["blocking call", "blocking wait", "wait with a timeout"])
@on_every_rank
def test_a_wait_that_holds_the_host_ends_with_the_data_in_place(job, how):
    blocking = str(int(how.startswith("blocking")))
    with connected_group(job, TORCH_NCCL_BLOCKING_WAIT=blocking) as group, late_streams(job):
        work = dist.all_reduce(tensor := job.full(1), group=group, async_op=how != "blocking call")
        if work:
            work.wait(timedelta(seconds=30)) if how == "wait with a timeout" else work.wait()
        with torch.Stream(job.device):
            assert_same(tensor, job.full(job.size))


@on_any_nccl
@pytest.mark.parametrize("call", CALLS)
@on_every_rank
def test_a_wait_raises_at_its_own_timeout(job, call):
    with connected_group(job) as group:
        if job.rank == 0:
            with pytest.raises(dist.DistBackendError, match=r"ranks? 1.* 0.05 s(.|\n)*still pending"):
                CALLS[call](job, group).wait(SHORT)
            torch.accelerator.current_stream().synchronize()  # It has not been put after the call.
            assert torch_ext.group_info(group).error is None
            group.abort()
            torch.accelerator.synchronize()


@on_any_nccl
@on_every_rank
def test_ctrl_c_ends_a_wait_that_holds_the_host(job):
    with connected_group(job) as group:
        if job.rank == 0:
            work = CALLS["all_reduce"](job, group)
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                work.wait(timedelta(days=1))
            group.abort()  # In case the signal came before the wait.


@on_any_nccl
@pytest.mark.parametrize("call", [*CALLS, "blocking"])
@on_every_rank
def test_with_blocking_waits_a_call_raises_at_the_timeout_of_its_group(job, call):
    with connected_group(job, TORCH_NCCL_BLOCKING_WAIT="1") as group:
        group.set_timeout(SHORT)
        if job.rank == 0:
            with times_out():
                job.check_group(group) if call == "blocking" else CALLS[call](job, group).wait()


@on_any_nccl
@pytest.mark.parametrize("call", ["all_reduce", "irecv"])
@on_every_rank
def test_a_timeout_that_nccl_notices_names_the_late_rank_at_the_next_call(job, call):
    with connected_group(job) as group:
        group.set_timeout(SHORT)
        if job.rank == 0:
            CALLS[call](job, group)
            await_that(lambda: torch_ext.group_info(group).error, "the timeout")
            with times_out():
                job.check_group(group)


@on_any_nccl
@pytest.mark.parametrize("end", ["abort", "destroy"])
@on_every_rank
def test_a_call_that_the_end_of_its_group_cuts_short_raises_and_leaves_no_stream_stuck(job, end):
    group = dist.new_group()
    warm_up(job, group)
    if job.rank == 0:
        work = CALLS["all_reduce"](job, group)
        group.abort() if end == "abort" else group.set_timeout(SHORT)
        dist.destroy_process_group(group)
        with pytest.raises(
            dist.DistBackendError, match=r"rank 0 (called abort|ended with operations pending)"
        ):
            work.wait()
        torch.accelerator.synchronize()
    dist.barrier()
    if job.rank != 0:
        dist.destroy_process_group(group)


@on_stand_in
@on_every_rank
def test_a_batch_is_closed_although_nccl_rejects_one_of_its_messages(job):
    with connected_group(job) as group:
        if job.rank == 0:
            nccl = stand_in.nccl_of(group).backend
            nccl.rejected_peer = 2
            with pytest.raises(dist.DistBackendError, match="NCCL rejects the message"):
                dist.batch_isend_irecv([dist.P2POp(dist.isend, job.full(1), peer, group) for peer in (1, 2)])
            assert not nccl.batch_is_open
            torch.accelerator.synchronize()
    job.check_group()


@on_stand_in
def test_a_split_group_is_connected_at_once_with_its_parents_options_or_its_own(placement):
    def options(high_priority):
        options = dist.ProcessGroupNCCL.Options()
        options.is_high_priority_stream = high_priority
        return options

    def body(job):
        backend = f"cpu:myext,cuda:myext,{job.device.type}:myext"  # torch 2.11 splits only by "cuda".
        job.init(backend=backend, device_id=job.device, pg_options=options(True))
        halves = [[0], [1, 2]]
        heir = dist.split_group(split_ranks=halves, timeout=timedelta(seconds=77))
        rebel = dist.split_group(split_ranks=halves, pg_options=options(False))
        everyone = [list(range(heir.size()))]
        for group, high_priority in [
            (dist.group.WORLD, True),
            (heir, True),
            (rebel, False),
            (dist.split_group(heir, everyone), True),
            (dist.split_group(rebel, everyone), False),
        ]:
            nccl = stand_in.nccl_of(group)
            assert nccl.backend.connected
            assert nccl.options.is_high_priority_stream == high_priority
            assert nccl.options.global_ranks_in_group == dist.get_process_group_ranks(group)
            job.check_group(group)
        assert stand_in.nccl_of(heir).options._timeout == timedelta(seconds=77)

    run_fresh(placement, body)
