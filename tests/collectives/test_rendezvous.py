"""The ways to start a job."""

import os
import socket
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from pathlib import Path

import pytest
import torch.distributed as dist

from tests.jobs import run_fresh
from tests.placements import PAIR, TRIO, TWO_HOSTS, placed
from tests.reference import assert_same

TIMEOUT = timedelta(seconds=60)


def serve_store():
    return dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False, timeout=TIMEOUT)


@pytest.mark.parametrize("method", ["env", "tcp", "file", "store"])
def test_rank_and_size_come_from_arguments_or_elsewhere_in_any_mix(method, tmp_path):
    # What is passed as an argument. torch takes the rest from the environment, or all of it from the URL.
    mixes = [("rank", "world_size"), (), ("rank",), ("world_size",)][: {"env": 4, "store": 1}.get(method, 2)]
    servers = [serve_store() for _ in mixes]
    ports = [server.port for server in servers]
    if method == "tcp":  # Rank 0 serves the store. Otherwise the test does, as torchrun's agent would.
        servers.clear()

    def body(job):
        os.environ["TORCHELASTIC_USE_AGENT_STORE"] = str(method == "env")
        for port, passed in zip(ports, mixes, strict=True):
            facts = {"rank": job.rank, "world_size": job.size}
            options = {name: facts.pop(name) for name in passed}
            query = "?" + "&".join(f"{name}={value}" for name, value in facts.items()) if facts else ""
            if method == "env":
                os.environ.update({name.upper(): str(value) for name, value in facts.items()})
                os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
            elif method == "store":
                options["store"] = dist.TCPStore("127.0.0.1", port, timeout=TIMEOUT)
            else:
                place = f"127.0.0.1:{port}" if method == "tcp" else tmp_path / str(port)
                options["init_method"] = f"{method}://{place}{query}"
            dist.init_process_group("myext", timeout=TIMEOUT, **options)
            assert (dist.get_backend(), dist.get_rank(), dist.get_world_size()) == ("myext", job.rank, 2)
            job.check_group()
            dist.destroy_process_group()
            for name in facts:
                os.environ.pop(name.upper(), None)

    run_fresh(PAIR, body)


@placed(PAIR, TWO_HOSTS)
def test_a_job_may_start_again_on_the_same_store(placement, tmp_path):
    def body(job):
        store = dist.FileStore(str(tmp_path / "store"), -1)
        for _ in range(4):
            dist.init_process_group("myext", store=store, rank=job.rank, world_size=job.size, timeout=TIMEOUT)
            job.check_group(dist.new_group())
            dist.all_reduce(tensor := job.full(1), async_op=True).wait()
            assert_same(tensor, job.full(job.size))
            dist.destroy_process_group()
            assert "memfd:myext" not in Path("/proc/self/maps").read_text()

    run_fresh(placement, body)


@placed(TRIO, TWO_HOSTS)
def test_the_programs_default_timeout_for_sockets_does_not_matter(placement):
    def body(job):
        socket.setdefaulttimeout(0)
        job.init()
        job.check_group(dist.new_group())

    run_fresh(placement, body)


def test_two_jobs_on_one_host_never_meet(tmp_path):
    def run(value):
        def body(job):
            # All four ranks start together, and stay until both jobs are done.
            everyone = dist.FileStore(str(tmp_path / "store"), -1)
            for stage in ("start", "end"):
                everyone.set(f"{stage} {value} {job.rank}", "")
                everyone.wait([f"{stage} {other} {rank}" for other in (1, 100) for rank in (0, 1)], TIMEOUT)
                if stage == "start":
                    job.init()
                for _ in range(100):
                    dist.all_reduce(tensor := job.full(value))
                    assert_same(tensor, job.full(2 * value))

        run_fresh(PAIR, body)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, (1, 100)))
