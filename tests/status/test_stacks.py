"""`status` shows a rank's stack whatever it does, and leaves the program as it was."""

import ctypes
import faulthandler
import os
import select
import signal

import pytest
import torch
import torch.distributed as dist

from tests.faults.jobs import await_marks, mark
from tests.ranks import job_folder
from tests.status.jobs import functions_of, in_the_loader, look, run_observed, waiting
from torch_ext._cli.status.stacks import parse_stacks


class PollEntry(ctypes.Structure):
    _fields_ = (("descriptor", ctypes.c_int), ("events", ctypes.c_short), ("found", ctypes.c_short))


def in_c_with_the_gil():
    """Any signal would make `poll` return -1."""
    os.mkfifo(job_folder() / "pipe")
    entry = PollEntry(os.open(job_folder() / "pipe", os.O_RDWR), select.POLLIN)
    mark("piped")
    assert ctypes.PyDLL(None).poll(ctypes.byref(entry), 1, -1) == 1


def busy_in_python(depth=0):
    if depth:
        return depth == 300 or busy_in_python(depth + 1)
    while not (job_folder() / "mark-seen").exists():
        busy_in_python(250)
    return None


def with_handlers_of_its_own():
    caught = []
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, lambda number, frame: caught.append(number))
    with open(job_folder() / "own-dump", "w+") as file:
        faulthandler.enable(file)
        faulthandler.register(signal.SIGUSR1, file)
        in_the_loader()
        assert (caught, file.tell()) == ([], 0)
        signal.raise_signal(signal.SIGUSR1)
        file.seek(0)
        assert "with_handlers_of_its_own" in file.read()
        faulthandler.disable()
    with pytest.raises(ChildProcessError):
        os.wait()


def with_default_handlers():
    for number in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        signal.signal(number, signal.SIG_DFL)
    in_the_loader()


def test_stacks_of_ranks_in_any_state():
    hold_ups = [in_c_with_the_gil, busy_in_python, with_handlers_of_its_own, with_default_handlers]
    names = [function.__name__ for function in hold_ups]

    def body(rank):
        if rank:
            hold_ups[rank - 1]()
        dist.all_reduce(total := torch.ones(1))
        return total.item()

    def shows_all(job):
        return all(name in functions_of(rank) for name, rank in zip(names, job.ranks[1:], strict=True))

    def observe(pids):
        await_marks("piped")
        look(pids, lambda job: waiting(0)(job) and shows_all(job))
        again = look(pids, lambda job: all(rank.stacks for rank in job.ranks[1:]))
        (job_folder() / "pipe").write_text("go on")
        return again

    *totals, job = run_observed("aaaaa", body, observe)
    assert totals == [5] * 5
    assert job.roots == [1, 2, 3, 4]
    assert shows_all(job)


def test_names_in_a_stack_are_as_they_were_written(tmp_path):
    code = compile(
        "def größe(file):\n faulthandler.dump_traceback(file)", '/日本/a", line 1 in b\n.py', "exec"
    )
    exec(code, scope := {"faulthandler": faulthandler})
    with open(tmp_path / "dump", "w") as file:
        scope["größe"](file)
    frame = parse_stacks((tmp_path / "dump").read_text())[0][0]
    assert (frame.file, frame.line, frame.function) == (code.co_filename, 2, "größe")
