"""myext carries the gradients between torchft's replicas, while one dies and another joins."""

import contextlib
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import torch_ext
from tests.faults.jobs import await_marks, mark
from tests.jobs import run_fresh
from tests.placements import CUDA_NCCL, NCCL, TRIO, placed
from tests.ranks import run_ranks
from tests.survival.tools import kill_self

pytestmark = pytest.mark.stacks

TIMEOUT = timedelta(seconds=30)


def test_replicas_outlive_a_death_and_take_a_newcomer_in():
    from torchft.coordination import LighthouseServer

    lighthouse = LighthouseServer(
        "127.0.0.1:0", min_replicas=2, join_timeout_ms=100, heartbeat_timeout_ms=1000
    )
    address = f"http://127.0.0.1:{lighthouse.address().rpartition(':')[2]}"

    def body(replica):
        import torchft
        from torchft.checkpointing.pg_transport import PGTransport

        from torch_ext.torchft import ProcessGroupMyext

        if replica == 2:
            await_marks("dying")
        torch.manual_seed(replica)
        module = torch.nn.Linear(4, 2)
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        group = ProcessGroupMyext(TIMEOUT)
        manager = torchft.Manager(
            pg=group,
            load_state_dict=module.load_state_dict,
            state_dict=module.state_dict,
            checkpoint_transport=PGTransport(group, TIMEOUT, torch.device("cpu")),
            min_replica_size=2,
            use_async_quorum=False,
            rank=0,
            world_size=1,
            replica_id=str(replica),
            store_addr="127.0.0.1",
            store_port=store.port,
            hostname="127.0.0.1",
            lighthouse_addr=address,
        )
        optimizer = torchft.Optimizer(manager, torch.optim.SGD(module.parameters(), lr=1))
        gradients = {}
        while (step := manager.current_step()) < 6:
            optimizer.zero_grad()
            if (replica, step) == (1, 3):
                mark("dying")
                kill_self()
            module(torch.full((1, 4), float(replica))).sum().backward()
            for parameter in module.parameters():
                manager.allreduce(parameter.grad).wait()
            optimizer.step()
            gradients[manager.current_step()] = module.weight.grad.mean().item()
        assert torch_ext.group_info(group.parent).totals["all_reduce"].calls == 3 * 2
        return module.state_dict(), gradients

    try:
        first, _, newcomer = run_ranks(body, 3, backend=None, casualties=[1])
    finally:
        lighthouse.shutdown()
    torch.testing.assert_close(first[0], newcomer[0], rtol=0, atol=0)
    assert [first[1][step] for step in (1, 2, 4, 5, 6)] == [0.5, 0.5, 1, 1, 1]


@placed(TRIO, NCCL, CUDA_NCCL)
@pytest.mark.parametrize("fault", ["death", "disagreement"])
def test_a_step_whose_all_reduce_went_wrong_counts_as_errored(placement, fault):
    """On NCCL `wait` returns at once, so `errored` is all that keeps torchft from committing the step."""
    store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    address = f"127.0.0.1:{store.port}/quorum"

    def body(job):
        from torch_ext.torchft import ProcessGroupMyext

        def step(op):
            options = dist.AllreduceOptions()
            options.reduceOp = op
            with contextlib.suppress(dist.DistBackendError):
                group.allreduce([job.full(1)], options).wait()
            return group.errored()

        group = ProcessGroupMyext(TIMEOUT)
        group.configure(address, "replica", job.rank, job.size)
        assert step(dist.ReduceOp.SUM) is None
        mark(f"ready {job.rank}")
        await_marks(*(f"ready {rank}" for rank in range(job.size)))
        if (job.rank, fault) == (1, "death"):
            kill_self()
        error = step(dist.ReduceOp.PRODUCT if job.rank == 1 else dist.ReduceOp.SUM)
        assert ("rank 1 died" if fault == "death" else "disagree") in str(error)
        group.abort()
        assert "aborted" in str(group.errored())

    run_fresh(placement, body, casualties=[1] if fault == "death" else [])
