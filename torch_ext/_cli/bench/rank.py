"""One rank of a benchmark run. Rank 0 also shows progress and reports."""

import json
import os
import platform
import re
import sys
from datetime import datetime, timezone
from pathlib import Path

import torch
import torch.distributed as dist

from torch_ext import __version__
from torch_ext._backend.inspection import group_info
from torch_ext._backend.register import register
from torch_ext._cli.bench import report, timing, workloads
from torch_ext._cli.bench.openmpi import OpenMpiPeer
from torch_ext._cli.bench.peers import CopyPeer, NoopPeer, Peer, TorchPeer
from torch_ext._cli.bench.plan import Case, Plan

_SPECIAL_PEERS: dict[str, type[Peer]] = {"openmpi": OpenMpiPeer, "copy": CopyPeer, "noop": NoopPeer}


def run(plan: Plan, rank: int) -> None:
    torch.set_num_threads(plan.threads)
    if plan.hosts:
        os.environ["MYEXT_HOST_ID"] = f"host{rank * plan.hosts // plan.ranks}"
    device = torch.device("cpu")
    if plan.device == "cuda":
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", rank)) % torch.cuda.device_count())
        torch.cuda.set_device(device)
    os.environ.pop("MYEXT_REPLACE", None)  # The peers must be the real ones.
    register()
    dist.init_process_group("gloo", rank=rank, world_size=plan.ranks)
    peers = {
        name: _SPECIAL_PEERS[name]() if name in _SPECIAL_PEERS else TorchPeer(name) for name in plan.peers
    }

    results = []
    cases = plan.cases()
    for number, case in enumerate(cases, 1):
        if rank == 0:
            print(f"[{number}/{len(cases)}] {case}", file=sys.stderr, flush=True)
        results.append(_measure(case, peers, plan.rounds, device))
    setup = _describe_setup(plan, peers, device)
    dist.destroy_process_group()
    if rank == 0:
        _publish(plan, setup, results)


def _measure(case: Case, peers: dict[str, Peer], rounds: int, device: torch.device) -> report.Result:
    workload = workloads.prepare(case, peers, device)
    samples = timing.measure(workload.trials, rounds, device)
    return report.Result(case, {name: report.Timing(samples[name]) for name in samples}, workload.bus_bytes)


def _describe_setup(plan: Plan, peers: dict[str, Peer], device: torch.device) -> report.Setup:
    host_names = [None] * plan.ranks
    dist.all_gather_object(host_names, platform.node())
    model = re.search(r"^model name\s*:\s*(.+)", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    versions = {"myext": __version__, "torch": str(torch.__version__)}
    if isinstance(openmpi := peers.get("openmpi"), OpenMpiPeer):
        versions["openmpi"] = openmpi.version
    network = group_info(ours.group).network if isinstance(ours := peers.get("myext"), TorchPeer) else None
    return report.Setup(
        date=datetime.now(timezone.utc).isoformat(timespec="seconds"),
        versions=versions,
        cpu=model[1] if model else platform.machine(),
        cores=len(os.sched_getaffinity(0)),
        gpu=torch.cuda.get_device_name(device) if device.type == "cuda" else None,
        ranks=plan.ranks,
        threads=plan.threads,
        hosts=len(set(host_names)),
        pretend_hosts=plan.hosts,
        rounds=plan.rounds,
        network=network.engine if network else None,
    )


def _publish(plan: Plan, setup: report.Setup, results: list[report.Result]) -> None:
    print(report.as_text(setup, results), flush=True)
    if plan.json:
        Path(plan.json).write_text(report.as_json(setup, results))
    if plan.plot:
        from torch_ext._cli.bench.plot import draw

        draw(setup, results, plan.plot)


if __name__ == "__main__":
    run(Plan(**json.loads(sys.argv[1])), int(os.environ.get("RANK") or os.environ["OMPI_COMM_WORLD_RANK"]))
