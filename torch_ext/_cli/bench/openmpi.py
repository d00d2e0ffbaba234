"""Open MPI as a peer, through mpi4py."""

import importlib.util
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from torch_ext._cli.bench.buffers import Buffers
from torch_ext._cli.bench.peers import Call, Peer, in_sequence


def find_mpirun() -> str | None:
    """Open MPI's launcher, if it and mpi4py are installed. A venv's own is preferred, activated or not."""
    path = os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path()])
    mpirun = shutil.which("mpirun", path=path)
    if not mpirun or not importlib.util.find_spec("mpi4py"):
        return None
    version = subprocess.run([mpirun, "--version"], capture_output=True, text=True).stdout
    return mpirun if "Open MPI" in version else None


class OpenMpiPeer(Peer):
    def __init__(self) -> None:
        import mpi4py

        mpi4py.rc.thread_level = "funneled"  # By default Open MPI takes locks that it does not need.
        from mpi4py import MPI

        self._mpi: Any = MPI
        self._world: Any = MPI.COMM_WORLD

    @property
    def version(self) -> str:
        return ".".join(map(str, self._mpi.get_vendor()[1]))

    def align(self) -> None:
        self._world.Barrier()

    def collective(self, buffers: Buffers, asynchronous: bool) -> Call | None:
        if "reduce" in buffers.op and buffers.input.dtype != torch.float32:
            return None  # MPI cannot add 16-bit floats.
        bind = partial(self._bind, asynchronous)
        source, target = self._message(buffers.input), self._message(buffers.output)
        if buffers.op == "ping_pong":
            last = buffers.ranks - 1
            if buffers.rank == 0:
                return in_sequence(bind("Send", source, last), bind("Recv", target, last))
            if buffers.rank == last:
                return in_sequence(bind("Recv", target, 0), bind("Send", target, 0))
            return lambda: None
        in_place = self._mpi.IN_PLACE  # As torch's reductions are.
        return {
            "all_reduce": bind("Allreduce", in_place, source),
            "all_gather": bind("Allgather", source, target),
            "reduce": bind("Reduce", in_place, source) if buffers.rank == 0 else bind("Reduce", source, None),
            "reduce_scatter": bind("Reduce_scatter_block", source, target),
            "broadcast": bind("Bcast", source),
            "all_to_all": bind("Alltoall", source, target),
        }[buffers.op]

    def barrier(self, asynchronous: bool) -> Call:
        return self._bind(asynchronous, "Barrier")

    def new_group(self, clean_ups: list[Call]) -> Call:
        def call() -> None:
            group = self._world.Split()
            group.Barrier()
            clean_ups.append(group.Free)

        return call

    def _message(self, tensor: torch.Tensor) -> list[object]:
        """Wraps the memory once, so that mpi4py does not inspect the tensor on every call."""
        datatype = self._mpi.FLOAT if tensor.dtype == torch.float32 else self._mpi.INT16_T
        return [self._mpi.buffer.fromaddress(tensor.data_ptr(), tensor.nbytes), datatype]

    def _bind(self, asynchronous: bool, name: str, *arguments: object) -> Call:
        if not asynchronous:
            return partial(getattr(self._world, name), *arguments)
        start: Callable[[], Any] = partial(getattr(self._world, f"I{name.lower()}"), *arguments)
        return lambda: start().Wait()
