"""Starts the ranks of a run on this host, the way torchrun would."""

import dataclasses
import json
import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor, as_completed

import torch.distributed as dist

from torch_ext._backend.build import loader
from torch_ext._cli.bench.openmpi import find_mpirun
from torch_ext._cli.bench.plan import Plan

_LOOPBACK = "127.0.0.1"


def run_ranks(plan: Plan) -> int:
    """Returns the exit status. The first rank to fail ends the others."""
    if {"myext", "noop"} & set(plan.peers):
        loader.ensure_built()
    listener = socket.create_server((_LOOPBACK, 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore(_LOOPBACK, port, is_master=True, master_listen_fd=listener.detach())
    environment = {
        "GLOO_SOCKET_IFNAME": "lo",
        **{name: value for name, value in os.environ.items() if name not in ("RANK", "LOCAL_RANK")},
        "MASTER_ADDR": _LOOPBACK,
        "MASTER_PORT": str(store.port),
        "TORCHELASTIC_USE_AGENT_STORE": "True",
        "OMP_NUM_THREADS": str(plan.threads),
    }
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
    processes: list[subprocess.Popen[bytes]] = []
    with ThreadPoolExecutor(plan.ranks) as waiters:
        try:
            for command, extra in _commands(plan):
                processes.append(subprocess.Popen(command, env=environment | extra, stdin=subprocess.DEVNULL))
            for exited in as_completed([waiters.submit(process.wait) for process in processes]):
                if exited.result() != 0:
                    print(f"myext: a benchmark rank failed with status {exited.result()}", file=sys.stderr)
                    return 1
            return 0
        finally:
            for process in processes:
                process.terminate()


def _commands(plan: Plan) -> list[tuple[list[str], dict[str, str]]]:
    """Each process to start, with what it adds to the environment."""
    rank = ["-m", "torch_ext._cli.bench.rank", json.dumps(dataclasses.asdict(plan))]
    if "openmpi" not in plan.peers:
        return [([sys.executable, *rank], {"RANK": str(number)}) for number in range(plan.ranks)]
    # All peers then live in the same processes, so Open MPI never spins while another peer is timed.
    mpirun = [str(find_mpirun()), "-n", str(plan.ranks), "--oversubscribe", "--bind-to", "none"]
    settings = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    if plan.ranks > len(os.sched_getaffinity(0)):
        settings["OMPI_MCA_mpi_yield_when_idle"] = "1"  # Its own default ignores the affinity mask.
    if (plan.hosts or 1) > 1:
        settings |= {"OMPI_MCA_pml": "ob1", "OMPI_MCA_btl": "self,tcp", "OMPI_MCA_btl_tcp_if_include": "lo"}
    # Under `-m mpi4py` an exception aborts the job, where a plain exit would wait for the other ranks.
    return [([*mpirun, sys.executable, "-m", "mpi4py", *rank], settings)]
