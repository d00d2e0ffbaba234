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

from torch_ext._backend.survival.launcher import SUPERVISED, Board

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
    board = _join_board()
    command = arguments.script[arguments.script[0] == "--" :]
    rank = _Rank([sys.executable, "-u", *["-m"] * arguments.module, *command], supervised=board is not None)
    status = rank.wait() if board is None else _supervise(rank, board)
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # The core that matters is the rank's.
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
    return status


def _join_board() -> Board | None:
    if os.environ.get("WORLD_SIZE", "1") == "1":
        return None
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        _say("survive needs the store of torchrun's agent to hide a death, and will pass any failure on")
        return None
    board = Board()
    board.add("started")
    return board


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


def _supervise(rank: _Rank, board: Board) -> int:
    """Returns the status for torchrun to see."""
    ended = threading.Event()
    pulse = threading.Thread(target=_pulse, args=(board, ended), daemon=True)
    pulse.start()
    status = rank.wait()
    ended.set()
    pulse.join(_SECONDS_OF_SILENCE)
    if pulse.is_alive():  # The store does not answer.
        return status
    with contextlib.suppress(dist.DistError):
        if status == 0:
            board.add("succeeded")
        board.add("ended")
        if status != 0 and not rank.told_to_end:
            how = f"exited with code {status}" if status > 0 else f"died of signal {-status}"
            _say(f"rank {board.rank} {how}; waiting for the other ranks")
            board.note_failure(True)
            is_excused = _await_verdict(rank, board, was_killed=status < 0)
            board.note_failure(False)  # torchrun may start another round on this store.
            return 0 if is_excused else status
    return status


def _pulse(board: Board, ended: threading.Event) -> None:
    with contextlib.suppress(dist.DistError):
        while not ended.wait(_SECONDS_BETWEEN_PULSES):
            if not board.is_dropped():
                board.add("pulses")


def _await_verdict(rank: _Rank, board: Board, was_killed: bool) -> bool:
    """Returns whether the job has done without this rank. Else it waits until no other rank runs."""
    pulses, last_pulse = 0, time.monotonic()
    while not rank.told_to_end:
        is_over = board.count("ended") >= max(board.size, board.count("started"))
        # An error in a rank that the job still counts on, such as the one that saves the model, stays one.
        if board.count("succeeded") and (was_killed or board.is_dropped()):
            return True
        if (latest := board.count("pulses")) != pulses:
            pulses, last_pulse = latest, time.monotonic()
        if is_over or time.monotonic() - last_pulse > _SECONDS_OF_SILENCE:
            break
        time.sleep(0.2)
    return False


def _say(message: str) -> None:
    print(f"myext: {message}", file=sys.stderr, flush=True)
