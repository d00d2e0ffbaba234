"""myext as the process group between the replicas of torchft, which this module needs installed."""

import torch.distributed as dist
from torchft.process_group import ProcessGroupWrapper

from torch_ext._backend import BACKEND_NAME
from torch_ext._backend.creator import merge_groups
from torch_ext._backend.device import disclaim_absent_gpus
from torch_ext._backend.lookup import find_backend
from torch_ext._backend.register import register
from torch_ext._compat import groups

__all__ = ["ProcessGroupMyext"]


class ProcessGroupMyext(ProcessGroupWrapper):
    """Takes the place of ``torchft.ProcessGroupGloo`` or ``ProcessGroupNCCL``, and the same `timeout`."""

    def _create_pg(self, store: dist.Store, rank: int, world_size: int) -> dist.ProcessGroup:
        register()
        disclaim_absent_gpus()
        backend = merge_groups(store, "torchft", rank, world_size, self._timeout)
        group = dist.ProcessGroup(store, rank, world_size)
        groups.serve_with(group, backend, dist.Backend.backend_capability[BACKEND_NAME])
        return group

    def errored(self) -> Exception | None:
        """Why this step must not be committed. On NCCL a call's `wait` returns before that can be known."""
        backend = find_backend(self._pg)
        if backend is None:
            return dist.DistBackendError("myext: the process group has been aborted, or never configured")
        try:
            backend._await_gpu()
            error = backend._error()
        except dist.DistBackendError as destroyed:  # By torchft's thread that reconfigures.
            return destroyed
        return dist.DistBackendError(error) if error else None

    def getBackendName(self) -> str:
        return "torchft-myext"
