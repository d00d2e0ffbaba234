"""Flight records, as torch's own torchfrtrace reads them."""

import os
import pickle
import stat
import subprocess
import sys
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from torch.distributed.flight_recorder.components.builder import build_db
from torch.distributed.flight_recorder.components.config_manager import JobConfig
from torch.distributed.flight_recorder.components.loader import read_dump

import torch_ext
from tests.faults.jobs import LARGE, error_of, fresh_store, on_one_host_and_two
from tests.ranks import job_folder, run_placed
from tests.status.jobs import in_the_loader, look, run_observed, status_json, waiting
from torch_ext._backend.build import loader


def into(folder, **more):
    return {"TORCH_FR_DUMP_TEMP_FILE": f"{folder}/trace_", **more}


def verdicts(folder):
    """What torchfrtrace makes of each call, without a process of its own."""
    details = {path.name: read_dump("trace_", str(path)) for path in sorted(folder.iterdir())}
    return build_db(details, JobConfig().parse_args([str(folder)]), "2.10").collectives


def entries_in(path):
    return pickle.loads(path.read_bytes())["entries"]


def every_kind_of_call(rank):
    def pieces(*counts):
        return [torch.ones(count) for count in counts]

    ends = dist.new_group([0, 2])
    if rank != 1:
        dist.all_reduce(torch.ones(2), group=ends)
        dist.destroy_process_group(ends)
    dist.barrier()
    dist.all_reduce(torch.ones((2, 3) if rank else (6,)), async_op=True).wait()
    dist.all_reduce(torch.ones(3).to_sparse())
    dist.reduce(torch.ones(2), 1)
    dist.broadcast(torch.ones(2, dtype=torch.int8), 2)
    dist.all_gather(pieces(2, 2, 2), torch.ones(2))
    dist.all_gather(pieces(1, 2, 3), torch.ones(rank + 1))
    dist.reduce_scatter(torch.ones(2), pieces(2, 2, 2))
    dist.reduce_scatter(torch.ones(rank + 1), pieces(1, 2, 3))
    dist.gather(torch.ones(2), pieces(2, 2, 2) if rank == 1 else None, 1)
    dist.scatter(torch.ones(2), pieces(2, 2, 2) if rank == 0 else None, 0)
    dist.all_to_all(pieces(1, 2, 3), pieces(*[rank + 1] * 3))
    if rank == 2:
        for work in [dist.isend(torch.ones(LARGE), 0, tag=1), dist.isend(torch.ones(5), 0, tag=2)]:
            work.wait()
    elif rank == 0:
        dist.recv(torch.ones(5), tag=2)
        dist.recv(torch.ones(LARGE), 2, tag=1)
    dist.barrier()


@on_one_host_and_two
def test_torchfrtrace_finds_the_mismatch_and_nothing_else(placement, tmp_path):
    def body(rank):
        every_kind_of_call(rank)
        error_of(dist.all_reduce, torch.ones(7 if rank == 2 else 8))
        assert entries_in(tmp_path / f"trace_{rank}")[-1]["state"] == "started"  # Before the error is raised.

    run_placed(body, placement, env=into(tmp_path))
    *agreed, last = verdicts(tmp_path)
    assert len(agreed) == 16
    assert [call for call in agreed if not call.pass_check or call.missing_ranks] == []
    assert (last.collective_seq_id, last.pass_check, list(last.mismatch_collectives)) == (14, False, [2])
    if placement == "aaa":
        command = [sys.executable, "-m", "torch.distributed.flight_recorder.fr_trace", tmp_path]
        report = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stderr
        assert "Collective sequence number: 14 has errors" in report and "SIZE_OR_SYNTAX_MISMATCH" in report


def test_a_rank_that_makes_no_call_writes_its_record_too(tmp_path):
    def body(rank):
        dist.barrier()
        if rank == 0:
            dist.group.WORLD.set_timeout(timedelta(seconds=0.1))
            return error_of(dist.all_reduce, torch.ones(1))
        while not (tmp_path / "trace_1").exists():
            time.sleep(0.01)

    run_placed(body, "aa", env=into(tmp_path))
    assert [call.missing_ranks for call in verdicts(tmp_path)] == [None, {1}]


def test_status_has_a_stuck_job_write_its_records(tmp_path):
    def body(rank):
        if rank == 1:
            in_the_loader()
        dist.all_reduce(torch.ones(1))

    def observe(pids):
        look(pids, waiting(0))
        assert list(tmp_path.iterdir()) == []
        return [rank["flight_record"] for rank in status_json("--dump", pids[0])["jobs"][0]["ranks"]]

    assert run_observed("aa", body, observe, env=into(tmp_path))[-1] == [
        f"{tmp_path}/trace_{rank}" for rank in (0, 1)
    ]
    assert verdicts(tmp_path)[-1].missing_ranks == {1}


def test_torchs_variables_say_how_much_is_written_and_where(tmp_path):
    def record(calls, **variables):
        os.environ.update(variables)
        dist.init_process_group("myext", store=dist.HashStore(), rank=0, world_size=1)
        other = dist.new_group()
        for call in range(calls):
            dist.all_reduce(torch.ones(1), group=other if call % 2 else None)
        assert len(torch_ext.group_info().recent) == min(calls // 2, 128)
        try:
            os.environ["TORCH_FR_DUMP_TEMP_FILE"] = f"{tmp_path}/later"
            path = torch_ext.dump_flight_record()
        finally:
            dist.destroy_process_group()
            for name in {*variables, "TORCH_FR_DUMP_TEMP_FILE"}:
                del os.environ[name]
        return str(path.relative_to(tmp_path)), [entry["record_id"] for entry in entries_in(path)]

    def body(rank):
        os.environ.pop("TORCH_FR_DUMP_TEMP_FILE", None)
        with pytest.raises(ValueError, match="needs a group"):
            torch_ext.dump_flight_record()
        assert record(5000, **into(tmp_path)) == ("trace_0", [*range(3000, 5000)])
        assert record(10, **into(tmp_path / "new", TORCH_FR_BUFFER_SIZE=" 3")) == ("new/trace_0", [7, 8, 9])
        assert record(2, TORCH_FR_DUMP_DYNAMIC_FILE_NAME="True") == ("later", [0, 1])
        older = {"TORCH_NCCL_DEBUG_INFO_TEMP_FILE": f"{tmp_path}/old_", "TORCH_NCCL_TRACE_BUFFER_SIZE": "1"}
        assert record(2, **older) == ("old_0", [1])
        with pytest.raises(RuntimeError, match="TORCH_FR_BUFFER_SIZE is 0"):
            record(2, TORCH_FR_BUFFER_SIZE="0")
        with pytest.raises(OSError, match="old_0"):
            record(2, **into(tmp_path / "old_0"))
        with pytest.raises(dist.DistBackendError, match="TORCH_FR_BUFFER_SIZE='many' is not a whole number"):
            record(2, TORCH_FR_BUFFER_SIZE="many")

    run_placed(body, "a", backend=None)


@pytest.mark.parametrize("world", ["myext", "gloo"])
def test_each_job_gets_a_private_folder_of_its_own_which_the_error_names(world, tmp_path):
    folders = tmp_path / "torch" / "myext"
    old, foreign = folders / ("0" * 16), folders / "notes"
    for folder in (old, foreign):
        folder.mkdir(parents=True)
        os.utime(folder, (0, 0))

    def fail(rank, job):
        dist.init_process_group(world, store=fresh_store(job), rank=rank, world_size=4)
        pairs = [dist.new_group(pair, backend="myext") for pair in ([0, 1], [2, 3])]
        with pytest.raises(dist.DistBackendError) as caught:
            dist.all_reduce(torch.ones(rank), group=pairs[rank // 2])
        dist.barrier()
        dist.destroy_process_group()
        return str(caught.value).splitlines()[-1]

    def body(rank):
        loader.load()  # Before XDG_CACHE_HOME moves the build cache.
        os.environ.update(XDG_CACHE_HOME=str(tmp_path), TORCH_FR_DUMP_TEMP_FILE="")
        return fail(rank, "first"), fail(rank, "second")

    (lines,) = set(run_placed(body, "aaaa", backend=None))
    written = set(folders.iterdir()) - {old, foreign}
    said = "Flight records were written. To compare the ranks' calls: torchfrtrace "
    assert len(written) == 2 and set(lines) == {f"{said}{folder}" for folder in written}
    for folder in written:
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in folder.iterdir()}
        assert modes == {f"rank_{rank}": 0o600 for rank in range(4)}
    assert foreign.exists() and old.exists() == (world == "gloo")


def test_only_one_recorder_sees_a_call():
    def body(rank):
        groups = [dist.group.WORLD, dist.new_group(backend="cpu:myext")]
        hooks = getattr(dist.distributed_c10d._world, "pg_flight_recorder_hooks", None)
        return hooks if hooks is None else [group in hooks for group in groups]

    if (hooked := run_placed(body, "a")[0]) is None:
        pytest.skip("this torch attaches no recorder of its own")
    assert hooked == [False, False]


def test_a_record_that_is_off_or_cannot_be_written_leaves_the_error_as_it_is(tmp_path):
    def body(rank):
        os.dup2(os.open(job_folder() / f"log-{rank}", os.O_WRONLY | os.O_CREAT), 2)
        assert "disagree" in error_of(dist.all_reduce, torch.ones(rank))
        return (job_folder() / f"log-{rank}").read_text()

    settings = [into(tmp_path, TORCH_FR_BUFFER_SIZE="0"), into("/dev/null")]
    off, unwritable = run_placed(body, "aa", env=settings.__getitem__)
    assert (off, list(tmp_path.iterdir())) == ("", [])
    assert unwritable.startswith("myext: could not write the flight record: ")
