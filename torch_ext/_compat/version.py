"""Which releases of torch will do."""

import torch

OLDEST_TORCH = "2.11"


def is_too_old() -> bool:
    return torch.__version__ < f"{OLDEST_TORCH}.0.dev0"
