"""The backend's part in torch's `shrink_group`, where the program says whom to leave out."""

from typing import TYPE_CHECKING, Any

import torch.distributed as dist

from torch_ext._backend.inspection import find_backend
from torch_ext._backend.survival import replace_group as succession
from torch_ext._backend.survival.agreement import Agreement, Request
from torch_ext._compat import groups

if TYPE_CHECKING:
    from torch_ext._C import Backend


def shrink_backend(token: str, excluded: list[int], flags: int, nccl_options: Any) -> "Backend":
    """The C++ backend with this token calls it. torch has checked the ranks."""
    for group in groups.members_by_group():
        if (backend := find_backend(group)) and backend._token() == token:
            break
    else:
        raise ValueError("myext: only a group that torch.distributed knows can be shrunk")
    agreement = Agreement(group, backend, Request(excluded=excluded, nccl_options=nccl_options))
    if flags & dist.distributed_c10d.SHRINK_ABORT:
        backend._fail(f"myext: rank {dist.get_rank()} called shrink_group with SHRINK_ABORT")
    succession.complete_shrunk_groups_of(find_backend)
    return agreement.reach()[0]
