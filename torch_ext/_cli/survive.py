"""``python -m torch_ext survive``: runs a rank as its child, and hides its death from torchrun."""

import argparse
import contextlib
import ctypes
import os
import resource
import signal
import subprocess
import sys
import threading
import time
from types import FrameType

import torch.distributed as dist

from torch_ext._backend.liveness.launcher import SUPERVISED, LauncherStore

_ENDING_SIGNALS = (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM)
_OTHER_SIGNALS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGWINCH, signal.SIGCONT)
_SECONDS_BETWEEN_PULSES = 1
# After this long without a pulse, the ranks that have not reported are on lost hosts, or dropped.
_SECONDS_OF_SILENCE = 15
_PR_SET_PDEATHSIG = 1


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as python -m does")
    parser.add_argument("script", nargs=argparse.PARSER, help="the training script, and its arguments")


def main(arguments: argparse.Namespace) -> int:
    store = _join()
    command = arguments.script[arguments.script[0] == "--" :]
    rank = _Rank([sys.executable, "-u", *["-m"] * arguments.module, *command], supervised=store is not None)
    status = rank.wait() if store is None else _supervise(rank, store)
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The core that matters is the rank's.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


def _join() -> LauncherStore | None:
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return None
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        _say("survive needs the store of torchrun's agent to hide a death, and will pass any failure on")
        return None
    store = LauncherStore()
    store.set_flag("dropped", store.rank, False)  # torchrun may start another round on the same store.
    store.add("started")
    return store


class _Rank:
    """The child. It has a session of its own, or it would get torchrun's signals to this group twice."""

    def __init__(self, command: list[str], supervised: bool) -> None:
        self.told_to_end = False
        self._process: subprocess.Popen[bytes] | None = None
        self._signals: list[int] = []
        for number in (*_ENDING_SIGNALS, *_OTHER_SIGNALS):
            if signal.getsignal(number) is not signal.SIG_IGN:  # As under nohup.
                signal.signal(number, self._receive)
        parent, prctl = os.getpid(), ctypes.CDLL(None).prctl

        def end_with_parent() -> None:
            prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
            if os.getppid() != parent:
                signal.raise_signal(signal.SIGKILL)

        environment = {**os.environ, SUPERVISED: "1"} if supervised else None
        self._process = subprocess.Popen(
            command, env=environment, close_fds=False, start_new_session=True, preexec_fn=end_with_parent
        )
        self._forward()

    def wait(self) -> int:
        """Returns its exit code, or minus the signal that ended it."""
        assert self._process
        return self._process.wait()

    def _receive(self, number: int, frame: FrameType | None) -> None:
        self.told_to_end |= number in _ENDING_SIGNALS
        self._signals.append(number)
        self._forward()

    def _forward(self) -> None:
        while self._signals and self._process and self._process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, self._signals.pop(0))


def _supervise(rank: _Rank, store: LauncherStore) -> int:
    """Returns the status for torchrun to see."""
    ended = threading.Event()
    pulse = threading.Thread(target=_pulse, args=(store, ended), daemon=True)
    pulse.start()
    status = rank.wait()
    ended.set()
    pulse.join(_SECONDS_OF_SILENCE)
    if pulse.is_alive():  # The store does not answer.
        return status
    with contextlib.suppress(dist.DistError):
        if status == 0 and not store.has_flag("dropped", store.rank):
            store.add("succeeded")
        store.add("ended")
        if status != 0 and not rank.told_to_end:
            how = f"exited with code {status}" if status > 0 else f"died of signal {-status}"
            _say(f"rank {store.rank} {how}; waiting for the other ranks")
            store.set_flag("failed", store.rank, True)
            is_excused = _await_verdict(rank, store)
            store.set_flag("failed", store.rank, False)  # Before a next round's ranks can read it.
            return 0 if is_excused else status
    return status


def _pulse(store: LauncherStore, ended: threading.Event) -> None:
    with contextlib.suppress(dist.DistError):
        while not ended.wait(_SECONDS_BETWEEN_PULSES):
            if not store.has_flag("dropped", store.rank):
                store.add("pulses")


def _await_verdict(rank: _Rank, store: LauncherStore) -> bool:
    """Returns whether the job has done without this rank. Else it waits until no other rank runs."""
    pulses, last_pulse = 0, time.monotonic()
    while not rank.told_to_end:
        is_over = store.count("ended") >= max(store.size, store.count("started"))
        # The loss of a rank that the job still counts on, such as the one that saves the model, is a failure.
        if store.count("succeeded") and store.has_flag("dropped", store.rank):
            return True
        if (latest := store.count("pulses")) != pulses:
            pulses, last_pulse = latest, time.monotonic()
        if is_over or time.monotonic() - last_pulse > _SECONDS_OF_SILENCE:
            break
        time.sleep(0.2)
    return False


def _say(message: str) -> None:
    print(f"myext: {message}", file=sys.stderr, flush=True)
