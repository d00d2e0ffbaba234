"""The tensors of one collective, and the values that they must hold after it."""

import math

import torch

from torch_ext._cli.bench.plan import Case

_PERIOD = 1009  # A prime, so that a chunk which lands in the wrong place shows.


class Buffers:
    """All peers of a case work on these same tensors. Rank 0 is the root, and pings the last rank."""

    def __init__(self, case: Case, rank: int, ranks: int, device: torch.device) -> None:
        assert case.dtype and case.size
        self.op, self.rank, self.ranks = case.op, rank, ranks
        dtype = getattr(torch, case.dtype)
        parts = ranks if case.op in ("reduce_scatter", "all_to_all") else 1
        count = math.ceil(case.size / dtype.itemsize / parts) * parts
        outputs = {
            "all_gather": count * ranks,
            "reduce_scatter": count // ranks,
            "all_to_all": count,
            "ping_pong": count,
        }
        self.input = torch.zeros(count, dtype=dtype, device=device)
        self.output = self.input.new_zeros(outputs[case.op]) if case.op in outputs else self.input
        # Whole numbers whose sums stay within 256 are exact in every dtype and order of addition.
        bound = max(1, 256 // ranks)
        generator = torch.Generator().manual_seed(0)
        patterns = torch.randint(-bound, bound + 1, (ranks, _PERIOD), generator=generator)
        self._patterns = patterns.to(self.input)

    def fill_for_check(self) -> None:
        self.output.fill_(math.nan)
        self.input.copy_(_repeat(self._patterns[self.rank], 0, len(self.input)))

    def fill_for_timing(self) -> None:
        """Zero is the one value that repeated in-place sums take neither to infinity nor to denormals."""
        self.output.zero_()
        self.write_input()

    def write_input(self) -> None:
        # With vector stores, as a kernel would. `zero_` may call memset, which can skip the cache.
        self.input.fill_(0)

    def is_correct(self) -> bool:
        """Whether one call after `fill_for_check` left the right values."""
        sources, start = self._expected_sources()
        parts = self.output.chunk(max(1, len(sources)))
        return all(
            torch.equal(part, _repeat(pattern, start, len(part)))
            for part, pattern in zip(parts, sources, strict=False)
        )

    def bus_bytes(self) -> float:
        """The numerator of bus bandwidth, as nccl-tests defines it."""
        others = (self.ranks - 1) / self.ranks
        factors = {
            "all_reduce": 2 * others,
            "all_gather": self.ranks * others,
            "reduce_scatter": others,
            "all_to_all": others,
        }
        return self.input.nbytes * factors.get(self.op, 1)

    def _expected_sources(self) -> tuple[list[torch.Tensor], int]:
        """The pattern of each equal part of this rank's output, and the index at which the parts start."""
        total = self._patterns.sum(dim=0)
        own_slice = self.rank * (len(self.input) // self.ranks)
        return {
            "all_reduce": ([total], 0),
            "all_gather": (list(self._patterns), 0),
            "reduce": ([total] if self.rank == 0 else [], 0),
            "reduce_scatter": ([total], own_slice),
            "broadcast": ([self._patterns[0]], 0),
            "all_to_all": (list(self._patterns), own_slice),
            "ping_pong": ([self._patterns[0]] if self.rank in (0, self.ranks - 1) else [], 0),
        }[self.op]


def _repeat(pattern: torch.Tensor, start: int, count: int) -> torch.Tensor:
    return pattern.roll(-start).repeat(math.ceil(count / _PERIOD))[:count]
