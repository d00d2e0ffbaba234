"""Groups other than the default one."""

from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

import torch_ext
from tests.collectives.forms import PRIMITIVES, Case, check
from tests.jobs import on_every_rank, run_fresh
from tests.placements import CROWD, CUDA, NCCL, SHARED, STAGED, THREE_HOSTS, TRIO, placed
from tests.reference import assert_same

anywhere = placed(CROWD, THREE_HOSTS, SHARED, NCCL, STAGED, *CUDA)


def is_member(group):
    return group is not None and group != dist.GroupMember.NON_GROUP_MEMBER


def use_and_destroy(job, *groups):
    for group in filter(is_member, groups):
        job.check_group(group)
        check(job, *(Case(form) for form in PRIMITIVES), group=group)
        dist.destroy_process_group(group)


@anywhere
@on_every_rank
def test_overlapping_groups_serve_every_collective(job):
    everyone = list(range(job.size))
    use_and_destroy(job, *map(dist.new_group, (everyone[1:], everyone[:-1], everyone[-1:])))


@anywhere
@on_every_rank
def test_roots_and_peers_are_global_ranks(job):
    first, last = job.size - 2, job.size - 1
    group = dist.new_group([first, last])
    if is_member(group):
        dist.broadcast(tensor := job.full(job.rank), last, group)
        assert_same(tensor, job.full(last))
        if job.rank == first:
            dist.send(job.full(7), last, group, tag=1)
        else:
            assert dist.recv(tensor, group=group, tag=1) == first
            assert_same(tensor, job.full(7))
        dist.destroy_process_group(group)


@placed(CROWD, THREE_HOSTS)
@on_every_rank
def test_each_way_to_make_subgroups(job):
    use_and_destroy(job, dist.new_subgroups(1)[0], dist.new_subgroups(job.size)[0])
    use_and_destroy(job, dist.new_subgroups_by_enumeration([[0, 3], [1, 4]])[0])


# In a job of its own, since from torch 2.14 the ranks would afterwards disagree on the names of new groups.
@placed(CROWD, THREE_HOSTS)
def test_only_the_members_take_part_in_local_synchronization(placement):
    def body(job):
        job.init()
        for _ in range(2):  # Up to torch 2.13, the second group has the name of the first.
            if job.rank % 2 == 0:
                use_and_destroy(job, dist.new_group([0, 2, 4], use_local_synchronization=True))
        job.check_group()

    run_fresh(placement, body)


@placed(TRIO)
@on_every_rank
def test_many_groups_are_open_at_once(job):
    groups = [dist.new_group([turn % 3, (turn + 1) % 3]) for turn in range(30)]
    own = list(filter(is_member, groups))
    tensors = [job.full(1) for _ in own]
    order = list(zip(tensors, own, strict=True))[:: -1 if job.rank % 2 else 1]
    for work in [dist.all_reduce(tensor, group=group, async_op=True) for tensor, group in order]:
        work.wait()
    assert [tensor.tolist() for tensor in tensors] == [[2] * 4] * 20
    for group in own:
        dist.destroy_process_group(group)


@placed(CROWD, THREE_HOSTS, SHARED, CUDA[0])
@on_every_rank
def test_each_thread_may_use_a_group_of_its_own(job):
    def work(seed):
        check(job, *(Case(form, (20_000,), seed=seed) for form in PRIMITIVES), group=groups[seed])

    groups = [dist.new_group() for _ in range(3)]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))
    for group in groups:
        dist.destroy_process_group(group)


@placed(TRIO)
@on_every_rank
def test_a_timeout_belongs_to_its_group(job):
    group = dist.new_group(timeout=timedelta(seconds=2))
    if job.rank == 0:
        with pytest.raises(dist.DistBackendError, match="timeout of 2 s"):
            dist.all_reduce(job.full(0), group=group)
    job.check_group()
    dist.destroy_process_group(group)


@placed(THREE_HOSTS)
@on_every_rank
def test_a_group_knows_the_hosts_of_its_own_members(job):
    for ranks, hosts in [([0, 3], {"a": (0, 3)}), ([1, 2, 4], {"b": (1, 4), "c": (2,)})]:
        if is_member(group := dist.new_group(ranks)):
            assert {host.name: host.ranks for host in torch_ext.group_info(group).hosts} == hosts
            dist.destroy_process_group(group)
