"""Writes this rank's recent calls in the format of torch's flight recorder."""

import os
from pathlib import Path

from torch_ext._backend.build import loader
from torch_ext._backend.lookup import find_backend
from torch_ext._compat.groups import members_by_group


def dump_flight_record(path: str | os.PathLike[str] | None = None) -> Path:
    """Writes this rank's recent calls on all myext groups for ``torchfrtrace``, and returns the file.

    By default it goes where a failure would write it. It does not communicate.

    >>> import pickle, tempfile, torch, torch.distributed as dist, torch_ext
    >>> _ = torch_ext.ensure_process_group()
    >>> dist.all_reduce(torch.ones(4))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     record = pickle.loads(torch_ext.dump_flight_record(f"{folder}/rank_0").read_bytes())
    >>> record["entries"][-1]["input_sizes"]
    [[4]]
    """
    backend = next(filter(None, map(find_backend, members_by_group())), None)
    if backend is None:
        raise ValueError('dump_flight_record needs a group made with backend="myext" or under MYEXT_REPLACE')
    return Path(os.fsdecode(loader.load().dump_flight_record(backend, os.fsencode(path or ""))))
