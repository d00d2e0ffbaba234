"""Plans beside four real ranks. ``python -m tests.planning.real_runs`` prints the table in the docs."""

import bisect
import dataclasses
import functools
import statistics
import time
from collections import Counter

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.nn.parallel import DistributedDataParallel

import torch_ext
from examples import llama_layouts as llama
from tests.ranks import run_ranks
from torch_ext._costs.counter.counter import OpCounter
from torch_ext._costs.pretend.dry_run import Logger
from torch_ext._costs.pretend.world import World

RANKS = 4
SMALL = llama.Config(
    layers=1, width=128, hidden=384, head=32, vocabulary=512, length=64, dtype=torch.float32, device="cpu"
)
LARGE = llama.Config(
    layers=2, width=512, hidden=1536, head=64, vocabulary=4096, length=256, dtype=torch.float32, device="cpu"
)


def ddp(config):
    return llama.training(DistributedDataParallel(llama.llama(config)), config, sequences=1)


def tensor_parallel(config):
    model = llama.split(llama.llama(config), init_device_mesh("cpu", (RANKS,)))
    return llama.training(model, config, sequences=2)


def pipeline(config):
    model = llama.llama(dataclasses.replace(config, layers=RANKS * config.layers), dist.get_rank(), RANKS)
    stage = PipelineStage(model, dist.get_rank(), RANKS, torch.device("cpu"))
    return llama.training(
        model, config, RANKS, llama.pipelined(Schedule1F1B(stage, RANKS, llama.loss_of), stage)
    )


LAYOUTS = {
    "DDP": ddp,
    "FSDP2": llama.fsdp,
    "Tensor parallel": tensor_parallel,
    "FSDP2 and tensor parallel": functools.partial(llama.fsdp_and_tensor_parallel, ways=2),
    "Pipeline, 1F1B": pipeline,
}


def calls_of(collectives):
    return [(call.kind, call.group, call.input_bytes, call.output_bytes) for call in collectives]


def planned(rank):
    return dict(Counter(rank.flops) + Counter()), calls_of(rank.collectives), rank.peak_bytes


def peak_of(profile):
    """The profiler misses what the backend's thread frees, but that shows when the address is used again."""
    events, unread = [], list(profile.profiler.kineto_results.experimental_event_tree())
    while unread:
        events.append(unread.pop())
        unread += events[-1].children
    (start,) = (event.start_time_ns for event in events if event.name == "measured")
    starts, sizes, peak = [], {}, 0
    for event in sorted((e for e in events if e.name == "[memory]"), key=lambda event: event.start_time_ns):
        address, size = event.extra_fields.ptr, event.extra_fields.alloc_size
        first, last = bisect.bisect_left(starts, address), bisect.bisect_left(starts, address + max(size, 1))
        if first and starts[first - 1] + sizes[starts[first - 1]] > address:
            first -= 1
        for freed in starts[first:last]:
            del sizes[freed]
        starts[first:last] = [address] * (size > 0)
        if size > 0:
            sizes[address] = size
            peak = max(peak, sum(sizes.values())) if event.start_time_ns >= start else 0
    return peak


def measured(setup):
    """On a real rank: the FLOPs, calls and peak of a step. The profiler sees one that no mode disturbs."""
    with torch.profiler.profile(profile_memory=True) as profile:
        step = setup()
        for _ in range(2):
            step()
        with torch.profiler.record_function("measured"):
            step()
    flops = Counter()

    def count(op, cost):
        flops["forward" if torch._C._current_graph_task_id() == -1 else "backward"] += (
            cost.products if cost else 0
        )

    with Logger(World(None, None), communicate=True) as logger, OpCounter(count):
        step()
    return dict(+flops), calls_of(logger.log), peak_of(profile)


def seconds(function, repeats):
    times = []
    for _ in range(repeats):
        dist.barrier()
        start = time.perf_counter()
        function()
        dist.barrier()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def hardware():
    """What a rank gets while all four work, from a product, a sum and two all_reduces."""
    x, weight = torch.randn(LARGE.length, LARGE.width), torch.randn(LARGE.hidden, LARGE.width)
    small, medium, large = torch.zeros(1), torch.zeros(1 << 19), torch.zeros(1 << 22)
    product = seconds(lambda: [torch.nn.functional.linear(x, weight).sum() for _ in range(50)], 7) / 50
    addition = seconds(lambda: [(medium + medium).dim() for _ in range(200)], 7) / 200
    return torch_ext.Hardware(
        flops=2 * len(x) * weight.numel() / product,
        memory_bandwidth=3 * medium.nbytes / addition,
        latency=seconds(lambda: [dist.all_reduce(small) for _ in range(200)], 7) / 200 / 4,
        bandwidth=1.5 * large.nbytes / seconds(lambda: dist.all_reduce(large), 15),
        streams=False,
    )


def timed(setup):
    step = setup()
    seconds(step, 3)
    return seconds(step, 7)


def main():
    machine = run_ranks(lambda rank: hardware(), RANKS)[0]
    print(machine, end="\n\n")
    print(
        "| Layout | FLOPs | Calls | Planned peak | Profiler's | Off by | Estimated step | Measured | Off by |"
    )
    print("|---|---|---|--:|--:|--:|--:|--:|--:|")
    for name, layout in LAYOUTS.items():
        setup = functools.partial(layout, LARGE)
        plan = torch_ext.plan(setup, RANKS, "all")
        real = run_ranks(lambda rank, setup=setup: measured(setup), RANKS, timeout=600)
        pairs = list(zip(map(planned, plan.ranks), real, strict=True))
        flops, calls = ("equal" if all(a[at] == b[at] for a, b in pairs) else "DIFFER" for at in (0, 1))
        peak, real_peak = max(((a[2], b[2]) for a, b in pairs), key=lambda pair: abs(pair[0] / pair[1] - 1))
        step = plan.estimate(machine).step_seconds
        real_step = run_ranks(lambda rank, setup=setup: timed(setup), RANKS, timeout=600)[0]
        print(
            f"| {name} | {flops} | {calls} | {peak / 2**20:.1f} MiB | {real_peak / 2**20:.1f} MiB "
            f"| {peak / real_peak - 1:+.1%} | {1000 * step:.0f} ms | {1000 * real_step:.0f} ms "
            f"| {step / real_step - 1:+.0%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
