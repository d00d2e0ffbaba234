"""Device memory shared between processes, as torch.multiprocessing shares it."""

import torch


def export_ipc_handle(memory: torch.Tensor) -> tuple:
    return torch.UntypedStorage._share_cuda_(memory.untyped_storage())[1:]


def open_ipc_handle(device: torch.device, handle: tuple) -> torch.UntypedStorage:
    return torch.UntypedStorage._new_shared_cuda(device.index, *handle)
