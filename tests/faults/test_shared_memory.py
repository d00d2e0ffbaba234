"""A group's memory is private to its user, and not trusted."""

import mmap
import os
import stat
import struct

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline

from tests.faults.jobs import await_marks, error_of, init_over_tcp, mark, open_files
from tests.ranks import run_placed


def segment_descriptors():
    return {descriptor for descriptor, name in open_files().items() if "memfd:myext" in name}


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can run a rank as another user")
@pytest.mark.parametrize("stranger", [0, 1])
def test_a_rank_of_another_user_does_not_get_the_memory(stranger):
    def body(rank):
        init_over_tcp(rank, 3)  # Loads the code, which the other user may not be allowed to read.
        before = segment_descriptors()
        os.seteuid(65534 if rank == stranger else 0)
        total = torch.ones(1)
        dist.all_reduce(total, group=dist.new_group())
        os.seteuid(0)
        assert total == 3
        (facts,) = map(os.fstat, segment_descriptors() - before)
        return facts.st_ino, stat.S_IMODE(facts.st_mode)

    inodes, modes = zip(*run_placed(body, "aaa", backend=None), strict=True)
    assert inodes[1 - stranger] == inodes[2] != inodes[stranger]
    assert set(modes) == {0o600}


@pytest.mark.parametrize("length", [4, 1 << 20, 1 << 62])
def test_a_size_read_from_shared_memory_is_checked(length):
    count = 1237

    def body(rank):
        if rank == 1:
            await_marks("damaged")
            room = torch.zeros(count)
            message = error_of(dist.recv, room, 0)
            mark("read")
            return message, room.any().item()
        dist.send(torch.ones(count), 1)
        (descriptor,) = segment_descriptors()
        memory = mmap.mmap(descriptor, 0)
        # The message's header has its element count, and then its length in bytes.
        place = memory.find(struct.pack("=QQ", count, 4 * count))
        assert place > 0
        struct.pack_into("=QQ", memory, place, count, length)
        mark("damaged")
        await_marks("read")  # Closing the mapping releases the lock that shows this rank to be alive.

    message, written = run_placed(body, "aa")[1]
    assert not written
    assert_expected_inline(
        message, """myext: rank 1 got a malformed message from rank 0 in group "default" (ranks 0-1)"""
    )
