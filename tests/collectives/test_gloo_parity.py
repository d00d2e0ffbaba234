"""The rarer corners of gloo's and NCCL's interface."""

import copy
import pickle
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional

import torch_ext
from tests.jobs import on_every_rank
from tests.placements import CUDA, PAIR, STAND_INS, TRIO, TWO_HOSTS, placed
from tests.ranks import job_folder
from tests.reference import INTEGERS, assert_same


@placed(TRIO, TWO_HOSTS, *STAND_INS, *CUDA)
@on_every_rank
def test_the_mean_of_integers_is_exact_and_truncated_toward_zero(job):
    for dtype in INTEGERS[:-1]:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        pairs = [(high, high), (high - 1, high), (low, low), (low + 1, low), (low, high), (1, 0)]
        pairs += [(-1, 0), (-2 * job.size, 0), (-2 * job.size + 1, 0)] * dtype.is_signed
        # Rank 0 has the first of each pair, and the others the second.
        sums = [first + (job.size - 1) * second for first, second in pairs]
        means = [total // job.size if total >= 0 else -(-total // job.size) for total in sums]
        tensor = torch.tensor([pair[job.rank != 0] for pair in pairs], dtype=dtype).to(job.device)
        dist.all_reduce(tensor, dist.ReduceOp.AVG)
        assert tensor.cpu().tolist() == means


@placed(PAIR, TWO_HOSTS)
@on_every_rank
def test_integers_and_floats_may_be_averaged_in_one_call(job):
    tensors = [torch.tensor([job.rank], dtype=dtype) for dtype in (torch.int64, torch.float32, torch.int8)]
    dist.group.WORLD.allreduce_coalesced(
        tensors, _with(dist.AllreduceCoalescedOptions(), reduceOp=dist.ReduceOp.AVG)
    ).wait()
    mean = (job.size - 1) / 2
    assert [tensor.item() for tensor in tensors] == [int(mean), mean, int(mean)]


def _with(options, **fields):
    for name, value in fields.items():
        setattr(options, name, value)
    return options


@placed(PAIR, TWO_HOSTS)
@on_every_rank
def test_a_blocking_method_of_the_group_returns_its_work(job):
    work = dist.group.WORLD.allreduce([job.full(1)], _with(dist.AllreduceOptions(), asyncOp=False))
    assert work.is_completed() and work.wait()
    assert_same(work.get_future().wait()[0], job.full(job.size))


@placed(PAIR)
@on_every_rank
def test_a_sharded_tensor_is_gathered_without_a_gpu(job):
    from torch.distributed._shard import sharded_tensor, sharding_spec

    if not torch.cuda.is_available():
        whole = torch.zeros(4, 4) if job.rank == 0 else None
        spec = sharding_spec.ChunkShardingSpec(0, ["rank:0/cpu", "rank:1/cpu"])
        sharded_tensor.ones(spec, 4, 4).gather(0, whole)
        assert job.rank != 0 or whole.eq(1).all()


@placed(PAIR)
@on_every_rank
def test_unused_results_of_functional_collectives_do_not_pile_up(job):
    size = torch._C._distributed_c10d._get_work_registry_size
    before = size()
    kept = functional.all_reduce(job.full(1), "sum", dist.group.WORLD)
    for _ in range(100):
        for _ in range(5):
            functional.all_reduce(job.full(1), "sum", dist.group.WORLD)
        dist.barrier()
    assert size() - before < 20
    assert_same(kept + 0, job.full(job.size))


@placed(TRIO)
@on_every_rank
def test_groups_can_be_merged_through_a_store(job):
    alone = dist.new_subgroups(1)[0]
    store = dist.FileStore(str(job_folder() / "merge"), -1)
    merged = alone.merge_remote_group(store, job.size, timedelta(seconds=30), "merged")
    merged._enable_collectives_timing()
    merged.allreduce([tensor := job.full(2**job.rank)]).wait()
    assert_same(tensor, job.full(7))
    assert [len(host.ranks) for host in torch_ext.group_info(merged).hosts] == [3]
    merged.shutdown()
    dist.destroy_process_group(alone)


@placed(PAIR)
@on_every_rank
def test_what_cannot_work_names_the_way_out(job):
    for call in (
        lambda: dist.all_reduce(torch.eye(2).to_sparse_csr()),
        lambda: dist.broadcast(torch.eye(2).to_sparse(), 0),
    ):
        with pytest.raises(NotImplementedError, match=r"to_sparse_coo\(\).*to_dense\(\)"):
            call()
    for duplicate in (pickle.dumps, copy.deepcopy):
        with pytest.raises(TypeError, match="get_process_group_ranks"):
            duplicate(dist.group.WORLD)
    job.check_group()


@placed(PAIR)
@on_every_rank
def test_gloo_keeps_its_own_errors(job):
    group = dist.new_group(backend="gloo")
    with pytest.raises(NotImplementedError, match=r"^Could not run 'c10d::allreduce_'"):
        dist.all_reduce(torch.eye(2).to_sparse_csr(), group=group)
    with pytest.raises(TypeError, match=r"^cannot pickle"):
        pickle.dumps(group)
    dist.barrier()  # A gloo rank may still be connecting when its peer is done.
    dist.destroy_process_group(group)
