"""The class of every future in Python, ``torch.futures.Future`` included."""

import torch

Future = torch._C.Future
