"""Runs each pretend rank in a process of its own, so that it has its own globals, variables and libraries.

The caller forks a server, which prepares torch once and forks the ranks. Nothing that they change, in torch
or in a live job's groups, reaches the caller.
"""

import contextlib
import gc
import io
import marshal
import os
import pickle
import resource
import signal
import socket
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path
from types import CodeType
from typing import NoReturn, Protocol

Start = Callable[[int], Connection]


class Work(Protocol):
    def prepared(self) -> contextlib.AbstractContextManager: ...

    def run_rank(self, number: int, connection: Connection) -> None: ...


@contextlib.contextmanager
def rank_server(work: Work) -> Iterator[Start]:
    """Yields the function that starts a rank. All ranks end with the block, or with the caller."""
    pickled = _pickled(work) if _has_autograd_threads() else None
    own, servers = socket.socketpair()
    pids: list[int] = []

    def fork() -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # The child waits for none of our threads.
            pids.append(os.fork())
        if pids == [0]:
            own.close()
            exit_after(
                lambda: _serve_in_new_interpreter(servers, pickled) if pickled else serve(servers, work)
            )

    def start(rank: int) -> Connection:
        jobs, ranks = socket.socketpair()
        with ranks:
            socket.send_fds(own, [rank.to_bytes(4, "little")], [ranks.fileno()])
        return Connection(jobs.detach())

    flush_output()
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    with own, servers:
        # A new thread has none of the caller's modes, frames or OpenMP workers.
        thread = threading.Thread(target=fork, name="MainThread")
        thread.start()
        thread.join()
        servers.close()
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))  # A socket for each live rank.
            yield start
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
            own.shutdown(socket.SHUT_RDWR)
            for pid in pids:
                os.waitpid(pid, 0)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # type: ignore[union-attr]


def exit_after(body: Callable[[], None]) -> NoReturn:
    """The caller's exit handlers and destructors are not the child's to run."""
    try:
        body()
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        flush_output()
        os._exit(0)


def _has_autograd_threads() -> bool:
    """A backward pass starts them on a machine with a GPU, and torch then refuses one in any forked child."""
    names = []
    for file in Path("/proc/self/task").glob("*/comm"):
        with contextlib.suppress(OSError):  # The thread has ended.
            names.append(file.read_text())
    return any(name.startswith("pt_autograd") for name in names)


def _pickled(work: Work) -> bytes:
    try:
        import cloudpickle

        class Pickler(cloudpickle.Pickler):
            def reducer_override(self, value: object) -> object:
                if isinstance(value, CodeType):  # cloudpickle would drop the file, which a plan's lines name.
                    return marshal.loads, (marshal.dumps(value),)
                return super().reducer_override(value)

        Pickler(pickled := io.BytesIO()).dump(work)
        return pickle.dumps(sys.path) + pickled.getvalue()
    except Exception as error:
        raise RuntimeError(
            "myext: this process has run a backward pass on a machine with a GPU, so the plan has to send "
            f"setup to a new one with cloudpickle, which failed: {error}. Or plan before training"
        ) from None


def _serve_in_new_interpreter(caller: socket.socket, pickled: bytes) -> None:
    file = os.memfd_create("plan", 0)
    with open(file, "wb", closefd=False) as writer:
        writer.write(pickled)
        writer.seek(0)
    caller.set_inheritable(True)
    script = Path(__file__).with_name("new_interpreter.py")
    os.execv(sys.executable, [sys.executable, str(script), str(file), str(caller.fileno())])


def serve(caller: socket.socket, work: Work) -> None:
    os.setsid()  # Ctrl-C reaches the caller alone, which ends the ranks.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    signal.set_wakeup_fd(-1)
    for number in signal.valid_signals():
        if callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    with contextlib.suppress(OSError):  # If memory runs out, a plan dies before a job does.
        Path("/proc/self/oom_score_adj").write_text("1000")
    gc.freeze()  # The caller's garbage may own files and groups, and a collection would copy every page.
    with work.prepared():
        gc.freeze()
        _fork_ranks(caller, work.run_rank)


def _fork_ranks(caller: socket.socket, run_rank: Callable[[int, Connection], None]) -> None:
    ranks: set[int] = set()
    try:
        while (request := socket.recv_fds(caller, 4, 1))[0]:
            if (pid := os.fork()) == 0:
                caller.close()
                os.setpgid(0, 0)
                exit_after(lambda: run_rank(int.from_bytes(request[0], "little"), Connection(request[1][0])))
            ranks.add(pid)
            os.close(request[1][0])
            while ranks and (ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)):
                _end(ended.si_pid)
                ranks.discard(ended.si_pid)
    finally:
        for pid in ranks:
            _end(pid)


def _end(pid: int) -> None:
    """A rank, and the processes that it started."""
    for kill in (os.kill, os.killpg):
        with contextlib.suppress(ProcessLookupError):
            kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
