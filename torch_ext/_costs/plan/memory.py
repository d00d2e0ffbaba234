"""The storages of a rank's fake tensors: when each lives, what it is for, and what is known of its values."""

import functools
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from torch_ext._compat.tensors import plain_tensors
from torch_ext._costs.plan.events import Compute, Posted
from torch_ext._costs.plan.values import LARGEST_BYTES, Contents, Layout, Lazy

# A storage that is of several kinds counts as the first.
KINDS = ("parameters", "gradients", "optimizer_state", "buffers", "activations")


@dataclass(eq=False, slots=True)
class Block:
    """One storage."""

    watcher: Any
    nbytes: int = 0
    kind: str | None = None
    is_temporary: bool = False
    """Made by the forward or backward pass of the measured step."""
    phase: str = "forward"
    """Of its last write."""
    contents: Contents | None = None
    pending: tuple[Posted, ...] = ()
    """The calls that may still be writing it, or something that it was computed from."""
    received_by: Posted | None = None

    def mark(self, kind: str) -> None:
        if self.kind is None or KINDS.index(kind) < KINDS.index(self.kind):
            self.kind = kind

    @property
    def counts_as(self) -> str:
        return self.kind or ("activations" if self.is_temporary else "buffers")

    def read(self, tensor: Tensor) -> Lazy | None:
        if tensor.numel() == 0:
            return Lazy(value=torch.empty(tensor.shape, dtype=tensor.dtype))
        if self.contents is None or tensor.nbytes > LARGEST_BYTES or tensor.is_conj() or tensor.is_neg():
            return None
        return self.contents.read(Layout.of(tensor), self.nbytes)

    def write(self, tensor: Tensor, value: Lazy | None) -> None:
        if value is None and self.contents is None:
            return
        before = None if tensor.nbytes == self.nbytes and tensor.is_contiguous() else self.contents
        is_known = self.nbytes <= LARGEST_BYTES and (value or before)
        self.contents = Contents(Layout.of(tensor), value, before) if is_known else None


class Memory:
    def __init__(self) -> None:
        self._blocks: dict[int, Block] = {}
        self._changes: list[tuple[Block, int, Compute | None]] | None = None

    def find(self, tensor: Tensor) -> Block | None:
        return self.of_storage(tensor.untyped_storage()) if tensor.layout == torch.strided else None

    def of_storage(self, storage: torch.UntypedStorage) -> Block | None:
        return self._blocks.get(id(storage))  # torch keeps this object for as long as the memory lives.

    def add(self, storage: torch.UntypedStorage, during: Compute | None) -> Block:
        block = Block(weakref.ref(storage, functools.partial(self._free, id(storage))))
        block.is_temporary = during is not None and during.phase != "optimizer"
        self._blocks[id(storage)] = block
        self.resize(block, storage.nbytes(), during)
        return block

    def resize(self, block: Block, nbytes: int, during: Compute | None) -> None:
        if nbytes != block.nbytes:
            if self._changes is not None:
                self._changes.append((block, nbytes - block.nbytes, during))
            block.nbytes, block.contents = nbytes, None

    def _free(self, key: int, watcher: Any) -> None:
        self.resize(self._blocks.pop(key), 0, None)

    def mark(self, tensors: Iterable[Any], kind: str) -> None:
        for tensor in tensors:
            for plain in plain_tensors(tensor) if isinstance(tensor, Tensor) else ():
                if block := self.find(plain):
                    block.mark(kind)

    def start_measuring(self) -> None:
        self._changes = [(block, block.nbytes, None) for block in list(self._blocks.values())]

    def stop_measuring(self) -> dict[str, int]:
        """The bytes of each kind at the peak. It is found afterwards, since a gradient shows as one late."""
        changes, self._changes = self._changes or [], None
        now, peak = dict.fromkeys(KINDS, 0), dict.fromkeys(KINDS, 0)
        for block, change, during in changes:
            now[block.counts_as] += change
            total = sum(now.values())
            if total > sum(peak.values()):
                peak = now.copy()
            if during and change > 0 and (during.memory is None or total > sum(during.memory.values())):
                during.memory = now.copy()
        return peak
