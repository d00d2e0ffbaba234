"""What `torch.cuda` is for CUDA, as far as torch's parallel training needs it."""

import torch

Stream, Event = torch.Stream, torch.Event
current_stream = torch.accelerator.current_stream
current_device = torch.accelerator.current_device_index
set_device = torch.accelerator.set_device_index


def stream(stream):
    return stream


def device_count():
    return 2


def is_available():
    return True


def is_initialized():
    return True


def _is_in_bad_fork():
    return False


def manual_seed_all(seed):
    """The device's random numbers come from the CPU's generator."""


def _lazy_init():
    """Without it torch 2.11 takes the device for unused, and `torch.accelerator.synchronize` does nothing."""
