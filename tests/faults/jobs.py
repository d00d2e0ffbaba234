"""What the ranks of a fault test do to each other, and how they tell what came of it."""

import contextlib
import os
import re
import signal
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.ranks import job_folder

# Long enough for the other ranks to get from a barrier into their next call. No outcome depends on it.
MOMENT = 0.15
# Elements that take many rounds, and that a send cannot leave behind in a buffer.
LARGE = 1 << 20

on_one_host_and_two = pytest.mark.parametrize("placement", ["aaa", "aab"])
near_and_far = pytest.mark.parametrize("placement", ["aa", "ab"])


def mark(name):
    """Tells the other ranks something, without the help of any group."""
    (job_folder() / f"mark-{name}").touch()


def await_marks(*names):
    while not all((job_folder() / f"mark-{name}").exists() for name in names):
        time.sleep(0.005)


def fresh_store(name):
    """A store that outlives its groups, unlike the one behind a file:// address."""
    return dist.FileStore(str(job_folder() / f"store-{name}"), -1)


def die(number=signal.SIGKILL):
    time.sleep(MOMENT)
    os.kill(os.getpid(), number)


def stop(pid):
    os.kill(pid, signal.SIGSTOP)
    threads = list(Path(f"/proc/{pid}/task").glob("*/status"))
    while not all("T (stopped)" in thread.read_text() for thread in threads):
        time.sleep(0.005)


def gather_pids():
    pids = torch.empty(dist.get_world_size(), dtype=torch.long)
    dist.all_gather(list(pids.split(1)), torch.tensor([os.getpid()]))
    return pids.tolist()


def backend_of(group=None):
    return (group or dist.group.WORLD)._get_backend(torch.device("cpu"))


def error_of(call, *arguments, **options):
    """The message of the DistBackendError that the call must raise, without the flight records' folder."""
    with pytest.raises(dist.DistBackendError) as caught:
        call(*arguments, **options)
    return str(caught.value).partition("\nFlight records were written.")[0]


def without_hosts(message):
    """The message as it reads when all ranks share a host."""
    return re.sub(r"on host \w+, |(?<=\d) on host \w+", "", message)


def common(messages):
    """The one message that all ranks with a message gave, whatever their placement."""
    distinct = {without_hosts(message) for message in messages if message is not None}
    assert len(distinct) == 1, messages
    return distinct.pop()


def ddp_loss():
    """A loss whose backward pass needs every rank."""
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    loss = model(torch.ones(2, 4)).sum()
    loss.model = model  # The hooks only hold it weakly.
    return loss


def init_over_tcp(rank, world_size):
    """Unlike a file store, this one needs no new descriptors for each access."""
    files = fresh_store("port")
    port = int(files.get("port")) if rank else 0
    store = dist.TCPStore("127.0.0.1", port, is_master=rank == 0, wait_for_workers=False)
    files.set("port", str(store.port))
    dist.init_process_group("myext", store=store, rank=rank, world_size=world_size)


def open_files():
    """What each descriptor of this process refers to."""
    names = {}
    for descriptor in os.listdir("/proc/self/fd"):
        with contextlib.suppress(FileNotFoundError):  # The listing's own.
            names[int(descriptor)] = os.readlink(f"/proc/self/fd/{descriptor}")
    return names
