"""The storages of a rank's fake tensors: when each lives, what it is for, and what is known of its values."""

import functools
import itertools
import weakref
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_ext._compat.tensors import plain_tensors
from torch_ext._costs.plan.events import Compute, Posted
from torch_ext._costs.plan.values import SMALL_BYTES, Contents, Layout, Lazy

# A storage that is of several kinds counts as the first.
KINDS = ("parameters", "gradients", "optimizer_state", "buffers", "activations")


@dataclass(eq=False, slots=True)
class Block:
    """One storage."""

    watcher: Any
    number: int
    is_on_gpu: bool
    nbytes: int = 0
    kind: str | None = None
    module: str | None = None
    """The one that owns it, or else the one that made it."""
    made_in: Compute | None = None
    phase: str = "forward"
    """Of its last write."""
    is_blank: bool = False
    """Allocated, and not yet written."""
    holds_weights: bool = False
    """Those never have values, so that neither loading them nor a forward pass takes memory."""
    source: Callable[[], torch.UntypedStorage | None] | None = None
    """The real storage that it stands for, until the plan writes it."""
    contents: Contents | None = None
    guess: float = 1.0
    """What its elements are taken to be where they are unknown."""
    pending: tuple[Posted, ...] = ()
    """The calls that may still be writing it, or something that it was computed from."""
    received_by: Posted | None = None

    def mark(self, kind: str, module: str | None = None) -> None:
        if self.kind is None or KINDS.index(kind) < KINDS.index(self.kind):
            self.kind = kind
        self.module = self.module if module is None else module

    @property
    def counts_as(self) -> str:
        is_temporary = self.made_in is not None and self.made_in.phase != "optimizer"
        return self.kind or ("activations" if is_temporary else "buffers")

    def read(self, tensor: Tensor) -> Lazy | None:
        if tensor.numel() == 0:
            return Lazy(value=torch.empty(tensor.shape, dtype=tensor.dtype))
        contents = self.contents or self._source_now()
        if contents is None or tensor.is_conj() or tensor.is_neg():
            return None
        return contents.read(Layout.of(tensor), self.nbytes)

    def _source_now(self) -> Contents | None:
        if (storage := self.source and self.source()) is None:
            return None
        data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        # NumPy may write a small one later. A large one may be mapped from a file, and is best left there.
        value = Lazy(value=data.clone() if len(data) <= SMALL_BYTES else data)
        return Contents(Layout.of(data), value, None, is_whole=True)

    def leave_source(self) -> None:
        self.contents, self.source = self.contents or self._source_now(), None

    def write(self, tensor: Tensor, value: Lazy | None) -> None:
        self.leave_source()
        self.is_blank = False
        if self.holds_weights or (value is None and self.contents is None):
            return
        is_whole = tensor.nbytes == self.nbytes and tensor.is_contiguous()
        before = None if is_whole else self.contents
        self.contents = Contents(Layout.of(tensor), value, before, is_whole) if value or before else None


class Peak(NamedTuple):
    device: str
    by_kind: dict[str, int]
    by_module: dict[str, int]


class Memory:
    def __init__(self) -> None:
        self._blocks: dict[int, Block] = {}
        self._numbers = itertools.count()
        self._changes: list[tuple[Block, int, Compute | None]] | None = None
        self.gpu_bytes = self.most_gpu_bytes = 0
        """For torch.cuda's statistics."""

    def find(self, tensor: Tensor) -> Block | None:
        return self.of_storage(tensor.untyped_storage()) if tensor.layout == torch.strided else None

    def of_storage(self, storage: torch.UntypedStorage) -> Block | None:
        return self._blocks.get(id(storage))  # torch keeps this object for as long as the memory lives.

    def blocks_of(self, tensors: Iterable[Any]) -> list[Block]:
        plain = (each for tensor in tensors if isinstance(tensor, Tensor) for each in plain_tensors(tensor))
        return [block for tensor in plain if (block := self.find(tensor))]

    def add(self, storage: torch.UntypedStorage, is_on_gpu: bool, during: Compute | None) -> Block:
        watcher = weakref.ref(storage, functools.partial(self._free, id(storage)))
        block = Block(
            watcher, next(self._numbers), is_on_gpu, module=during.module if during else None, made_in=during
        )
        self._blocks[id(storage)] = block
        self.resize(block, storage.nbytes(), during)
        return block

    def resize(self, block: Block, nbytes: int, during: Compute | None) -> None:
        if change := nbytes - block.nbytes:
            if self._changes is not None:
                self._changes.append((block, change, during))
            if block.is_on_gpu:
                self.gpu_bytes += change
                self.most_gpu_bytes = max(self.most_gpu_bytes, self.gpu_bytes)
            block.nbytes, block.contents = nbytes, None

    def _free(self, key: int, watcher: Any) -> None:
        self.resize(self._blocks.pop(key), 0, None)

    def mark(self, tensors: Iterable[Any], kind: str, module: str | None = None) -> None:
        for block in self.blocks_of(tensors):
            block.mark(kind, module)

    def start_measuring(self) -> None:
        blocks = list(self._blocks.values())
        self._changes = [(block, block.nbytes, None) for block in blocks]
        for block in blocks:
            block.made_in = None

    def stop_measuring(self) -> Peak:
        """The GPU's peak, if the rank uses it. It is found afterwards, since a gradient shows as one late."""
        changes, self._changes = self._changes or [], None
        is_on_gpu = any(block.is_on_gpu for block, _, _ in changes)
        changes = [change for change in changes if change[0].is_on_gpu == is_on_gpu]
        now, peak, reached = dict.fromkeys(KINDS, 0), dict.fromkeys(KINDS, 0), 0
        for count, (block, change, during) in enumerate(changes, 1):
            now[block.counts_as] += change
            total = sum(now.values())
            if total > sum(peak.values()):
                peak, reached = now.copy(), count
            if during and change > 0 and (during.memory is None or total > sum(during.memory.values())):
                during.memory = now.copy()
        modules: Counter[str] = Counter()
        for block, change, _ in changes[:reached]:
            if block.module is not None:
                modules[block.module] += change
        return Peak("cuda" if is_on_gpu else "cpu", peak, dict((+modules).most_common()))
