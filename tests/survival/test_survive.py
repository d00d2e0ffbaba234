"""``python -m torch_ext survive`` hides a death from torchrun, and nothing else."""

import os
import re
import signal
import subprocess
import sys

import pytest
import torch

from examples import surviving_digits
from tests.integration.launch import run_as_torchrun
from tests.ranks import run_ranks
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


@pytest.mark.parametrize(
    ("programs", "expected"),
    [
        ((KILL, "time.sleep(0.5)"), [0, 0]),
        ((KILL, KILL), [-9, -9]),
        ((KILL, "time.sleep(0.5); sys.exit(3)"), [-9, 3]),
        (("sys.exit(4)", "time.sleep(0.5)"), [4, 0]),
        (("os.kill(os.getppid(), 15); time.sleep(600)", "pass"), [-15, 0]),
        (("sys.exit(5)",), [5]),
    ],
    ids=["one dies", "all die", "the rest fail", "one errs", "told to end", "alone"],
)
def test_only_a_death_that_the_job_outlives_is_hidden(programs, expected):
    assert statuses(*programs) == expected


def test_the_error_of_a_rank_that_was_left_behind_is_hidden():
    join = "import torch.distributed as dist, torch_ext; dist.init_process_group('myext'); "
    assert statuses(join + "assert torch_ext.shrink() == [0]", join + "sys.exit(3)") == [0, 0]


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


def test_the_example_brings_a_rank_level_that_is_one_step_behind():
    def body(rank):
        training = surviving_digits.Training()
        if rank != 0:
            training.module(training.images).sum().backward()
            training.optimizer.step()
            training.steps_done = 1
        training.level()
        return training.steps_done, training.module.state_dict(), training.optimizer.state_dict()["state"]

    behind, ahead = run_ranks(body, 2)
    assert behind[0] == 1
    torch.testing.assert_close(behind, ahead, rtol=0, atol=0)
