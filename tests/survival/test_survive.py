"""``python -m torch_ext survive`` hides a death from torchrun, and nothing else."""

import os
import re
import signal
import subprocess
import sys

import pytest
import torch.distributed as dist

import torch_ext
from examples import surviving_digits
from tests.integration.launch import run_as_torchrun
from tests.survival.tools import kill_self
from torch_ext._cli import survive
from torch_ext._cli.main import main

KILL = "os.kill(os.getpid(), 9)"


def statuses(*programs):
    """What torchrun would see of ranks that run these. Their parents are forked, which is quick."""

    def body(rank):
        program = f"import os, sys, time\n{programs[rank]}"
        sys.argv = ["torch_ext", "survive", "--", "-c", program]
        if (parent := os.fork()) == 0:
            os._exit(main())
        return os.waitstatus_to_exitcode(os.waitpid(parent, 0)[1])

    return run_as_torchrun(body, len(programs))


def forked(program):
    """Stands in for the child of `survive`, and spares it the import of torch."""

    class Child:
        told_to_end = False

        def __init__(self, command, supervised):
            self._pid = os.fork()
            if self._pid == 0:
                os.environ[survive.SUPERVISED] = "1"
                try:
                    program()
                finally:
                    os._exit(sys.exc_info()[0] is not None)

        def wait(self):
            return os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])

    return Child


@pytest.mark.parametrize(
    ("programs", "expected"),
    [
        ((KILL, "time.sleep(0.5)"), [-9, 0]),
        ((KILL, KILL), [-9, -9]),
        ((KILL, "time.sleep(0.5); sys.exit(3)"), [-9, 3]),
        (("sys.exit(4)", "time.sleep(0.5)"), [4, 0]),
        (("os.kill(os.getppid(), 15); time.sleep(600)", "pass"), [-15, 0]),
        (("sys.exit(5)",), [5]),
    ],
    ids=["one dies", "all die", "the rest fail", "one errs", "told to end", "alone"],
)
def test_nothing_is_hidden_unless_the_job_has_shrunk(programs, expected):
    assert statuses(*programs) == expected


def test_a_failure_is_hidden_only_if_the_job_went_on_without_that_rank():
    def leave_in_turn():
        dist.init_process_group("myext")
        rank = dist.get_rank()
        if rank == 0:
            os._exit(3)
        assert torch_ext.shrink() == [1, 2, 3]
        if rank == 2:
            kill_self()
        dist.shrink_group([1])
        if rank == 1:  # In its last save, say.
            kill_self()

    def body(rank):
        if (parent := os.fork()) == 0:
            survive._Rank = forked(leave_in_turn)
            sys.argv = ["torch_ext", "survive", "unused.py"]
            os._exit(main())
        return os.waitstatus_to_exitcode(os.waitpid(parent, 0)[1])

    assert run_as_torchrun(body, 4) == [0, -9, 0, 0]


def test_a_death_before_the_group_is_made_ends_its_set_up(capfd):
    join = """
import torch.distributed as dist
try:
    dist.init_process_group('myext')
except dist.DistBackendError as error:
    sys.exit(7 if 'rank 1 died or exited' in str(error) else 1)
"""
    assert statuses(join, KILL) == [7, -9]


def test_a_parent_does_not_wait_for_a_host_that_is_lost():
    def body(rank):
        if rank == 0:
            survive._SECONDS_OF_SILENCE = 0.5
            sys.argv = ["torch_ext", "survive", "--", "-c", "raise SystemExit(3)"]
            return main()

    assert run_as_torchrun(body, 2) == [3, None]


def test_arguments_output_and_signals_pass_through_once(tmp_path):
    (tmp_path / "echo.py").write_text(
        "import signal, sys\n"
        "signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])\n"
        "print(sys.argv[1:], input())\n"
        "signal.sigwait([signal.SIGUSR1])\n"
        "print('again' if signal.sigtimedwait([signal.SIGUSR1], 0.3) else 'once', file=sys.stderr)\n"
        "signal.pause()\n"
    )
    command = [sys.executable, "-m", "torch_ext", "survive", "-m", "echo", "-m", "--help", "--", "a b"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(command, cwd=tmp_path, text=True, start_new_session=True, **pipes) as parent:
        try:
            print("typed", file=parent.stdin, flush=True)
            assert parent.stdout.readline() == "['-m', '--help', '--', 'a b'] typed\n"
            os.killpg(parent.pid, signal.SIGUSR1)  # As torchrun sends them.
            assert "once\n" in iter(parent.stderr.readline, "")
        finally:
            parent.kill()
        assert parent.stdout.read() == ""  # The child has let go of the pipe: it ends with its parent.


@pytest.mark.slow
def test_the_example_loses_a_rank_under_torchrun_and_learns_as_usual():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=4", "--standalone"]
    command = [*torchrun, "--local-addr=127.0.0.1", "-m", "torch_ext", "survive", surviving_digits.__file__]
    result = subprocess.run(
        [*command, "--steps=200", "--kill=0"], capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    assert "myext: rank 0 died of signal 9" in result.stderr
    ends = re.findall(r"rank (\d): test accuracy ([\d.]+)%, weights (\w+)", result.stdout)
    assert sorted(rank for rank, _, _ in ends) == ["1", "2", "3"]
    ((accuracy, _),) = {end[1:] for end in ends}
    assert float(accuracy) > 94
