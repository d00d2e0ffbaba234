"""The grad modes and kinds of tensor in which a count must be the same."""

import contextlib

import torch
from torch._subclasses import FakeTensorMode

import torch_ext

from .jobs import Calls

SETTINGS = {
    "grad": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "meta": lambda: torch.device("meta"),
    "fake": FakeTensorMode,
}


def analyzed(function):
    return torch_ext.analyze(Calls(lambda _: function()), None)
