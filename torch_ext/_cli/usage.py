"""What the commands refuse before they start."""

import os
from pathlib import Path


class UsageError(ValueError):
    """A flag that cannot be honoured."""


def why_unwritable(path: Path) -> str | None:
    """Finds out now what would otherwise lose the results of a long run."""
    if os.path.isdir(path):
        return "it is a folder"
    if not os.path.isdir(path.parent):
        return "its folder does not exist"
    return None if os.access(path if os.path.exists(path) else path.parent, os.W_OK) else "Permission denied"
