"""A wrong argument is named before anything is sent, and the group stays usable."""

import contextlib
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_ext
from tests import reference
from tests.collectives.forms import all_gather_single, reduce_op, reduce_scatter_single
from tests.jobs import on_every_rank
from tests.placements import CUDA, NCCL, SHARED, TRIO, TWO_HOSTS, placed
from torch_ext._backend.build import loader

anywhere = placed(TRIO, TWO_HOSTS, SHARED, NCCL, *CUDA)


def pieces(job, count=4, extra=0):
    return [job.full(0, count) for _ in range(job.size + extra)]


def with_root(options, root):
    options.rootRank = root
    return options


def shrunk(tensor, size):
    tensor.untyped_storage().resize_(size)
    return tensor


def with_splits(job, splits):
    dist.all_to_all_single(job.full(0, job.size), job.full(0, job.size), None, splits)


def world():
    return dist.group.WORLD


# What the message must say, and the call. The group's own methods get past the checks in torch's functions.
WRONG = {
    "short all_gather list": ("list has length", lambda j: dist.all_gather(pieces(j, extra=-1), j.full(0))),
    "long gather list": ("list has length", lambda j: dist.gather(j.full(0), pieces(j, extra=1), dst=0)),
    "long scatter list": ("list has length", lambda j: dist.scatter(j.full(0), pieces(j, extra=1), src=0)),
    "short reduce_scatter list": (
        "list has length",
        lambda j: dist.reduce_scatter(j.full(0), pieces(j, extra=-1)),
    ),
    "long all_to_all list": ("list has length", lambda j: dist.all_to_all(pieces(j), pieces(j, extra=1))),
    "own all_gather piece": (r"size \[5\]", lambda j: dist.all_gather(pieces(j, 5), j.full(0))),
    "own gather piece": (r"size \[5\]", lambda j: dist.gather(j.full(0), pieces(j, 5), dst=0)),
    "all_gather output": (r"output has size \[5\]", lambda j: all_gather_single(j.full(0, 5), j.full(0))),
    "reduce_scatter input": (
        r"input has size \[5\]",
        lambda j: reduce_scatter_single(j.full(0), j.full(0, 5)),
    ),
    "indivisible": ("equal parts", lambda j: dist.all_to_all_single(j.full(0, 7), j.full(0, 7))),
    "too few splits": ("split sizes", lambda j: with_splits(j, [j.size])),
    "splits beyond the tensor": ("split sizes", lambda j: with_splits(j, [2] * j.size)),
    "negative split": ("split sizes", lambda j: with_splits(j, [1] * (j.size - 2) + [3, -1])),
    "own split": ("send itself", lambda j: with_splits(j, [0] * (j.size - 1) + [j.size])),
    "two dtypes": ("dtype", lambda j: all_gather_single(j.full(0, 4 * j.size).int(), j.full(0))),
    "two tensors": ("one tensor", lambda j: world().allreduce([j.full(0), j.full(0)])),
    "root too large": (
        "root rank 9",
        lambda j: world().reduce([j.full(0)], with_root(dist.ReduceOptions(), 9)),
    ),
    "negative root": (
        "root rank -1",
        lambda j: world().broadcast([j.full(0)], with_root(dist.BroadcastOptions(), -1)),
    ),
    "destination": ("destination rank 9", lambda j: world().send([j.full(0)], 9, 0)),
    "source": ("source rank -1", lambda j: world().recv([j.full(0)], -1, 0)),
    "expanded in place": ("share memory", lambda j: dist.all_reduce(j.full(0, 1).expand(4))),
    "expanded recv": ("share memory", lambda j: dist.irecv(j.full(0, 1).expand(4), 1)),
    "freed storage": ("storage", lambda j: dist.all_reduce(shrunk(j.full(0), 0))),
    "shrunk storage": ("storage", lambda j: dist.all_reduce(shrunk(j.full(0), 12))),
    "sparse MAX": ("sparse.*MAX", lambda j: dist.all_reduce(j.full(1).to_sparse(), dist.ReduceOp.MAX)),
}


@anywhere
@pytest.mark.parametrize("mistake", WRONG)
@on_every_rank
def test_a_mistake_on_one_rank_is_named_and_disturbs_nobody(job, mistake):
    message, call = WRONG[mistake]
    if job.rank == 0:
        with pytest.raises(ValueError, match=f"myext.*{message}"):
            call(job)
    job.check_group()


def error_in(call, job):
    with pytest.raises((ValueError, NotImplementedError)) as caught:
        call(job)
    return caught.type, str(caught.value).replace('"pretend"', '"default"')


@placed(TRIO)
@on_every_rank
def test_a_dry_run_refuses_the_same_in_the_same_words(job):
    calls = [call for name, (_, call) in WRONG.items() if name != "two tensors"] + [
        lambda j: dist.all_reduce(torch.eye(2).to_sparse_csr()),
        lambda j: dist.broadcast(torch.eye(2).to_sparse(), 0),
        lambda j: dist.send(torch.eye(2).to_sparse(), 1),
        lambda j: dist.all_reduce(j.full(0), dist.ReduceOp.BAND),
        lambda j: dist.all_reduce(j.full(0).int().to_sparse(), dist.ReduceOp.AVG),
        lambda j: world().allgather_coalesced([pieces(j, 5)[:2]] * j.size, pieces(j)[:2]),
        lambda j: world().reduce_scatter_tensor_coalesced([j.full(0)], [j.full(0)]),
    ]
    for call in calls if job.rank == 0 else ():
        with torch_ext.dry_run() as log:
            pretended = error_in(call, job)
        assert (pretended, log) == (error_in(call, job), [])


@pytest.mark.parametrize("kind", ["meta", "fake", "planned"])
def test_tensors_without_values_are_checked_too(kind):
    device = "meta" if kind == "meta" else "cpu"
    job = SimpleNamespace(
        size=3, full=lambda value, count=4: torch.full((count,), 1.0 * value, device=device)
    )

    def refuse_all():
        for name in WRONG.keys() - {"sparse MAX", "two tensors"}:
            message, call = WRONG[name]
            with pytest.raises(ValueError, match=f"myext.*{message}"):
                call(job)

    def setup():
        if dist.get_rank() == 0:
            refuse_all()
        return lambda: None

    if kind == "planned":
        torch_ext.plan(setup, world_size=3)
        return
    with FakeTensorMode() if kind == "fake" else contextlib.nullcontext(), torch_ext.dry_run(3):
        refuse_all()


@anywhere
@on_every_rank
def test_an_op_that_the_dtype_cannot_do_is_refused(job):
    for op, dtypes in reference.DTYPES_OF.items():
        for dtype in (dtype for dtype in (*reference.DTYPES, torch.bits8) if dtype not in dtypes):
            tensor = torch.zeros(16, dtype=torch.uint8, device=job.device).view(dtype)
            with pytest.raises(ValueError, match=f"{op} is not defined for dtype {str(dtype)[6:]}"):
                dist.reduce(tensor, 0, reduce_op(op, job.rank))
    job.check_group()


def test_a_host_takes_256_ranks_and_no_more():
    def topology(host_of):
        return loader.load().Topology("default", 0, list(range(len(host_of))), host_of, ["a", "b"])

    topology([0] * 256 + [1] * 256)
    with pytest.raises(ValueError, match="257 ranks on host b; the limit is 256"):
        topology([0] * 256 + [1] * 257)
