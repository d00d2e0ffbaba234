"""Sets up each case for the peers that can run it, and checks their results before any is timed."""

from dataclasses import dataclass

import torch
import torch.distributed as dist

from torch_ext._cli.bench import programs
from torch_ext._cli.bench.buffers import Buffers
from torch_ext._cli.bench.peers import Call, NoopPeer, Peer, TorchPeer
from torch_ext._cli.bench.plan import LIMITS, PROGRAMS, SIZED_OPS, Case
from torch_ext._cli.bench.timing import Trial


class WrongResult(RuntimeError):
    def __init__(self, peer: str, case: Case) -> None:
        super().__init__(f"{peer} gave a wrong result for {case} on rank {dist.get_rank()}")


@dataclass(frozen=True)
class Workload:
    trials: dict[str, Trial]
    bus_bytes: float | None = None


def prepare(case: Case, peers: dict[str, Peer], device: torch.device) -> Workload:
    if case.op in SIZED_OPS:
        return _collective(case, peers, device)
    if case.op in PROGRAMS:
        return _program(case, peers, device)
    trials = {}
    for name, peer in peers.items():
        clean_ups: list[Call] = []
        call = peer.barrier(case.mode == "async") if case.op == "barrier" else peer.new_group(clean_ups)
        if call:
            trials[name] = Trial(call, peer.align, clean_ups=clean_ups)
    return Workload(trials)


def _collective(case: Case, peers: dict[str, Peer], device: torch.device) -> Workload:
    buffers = Buffers(case, dist.get_rank(), dist.get_world_size(), device)
    trials = {}
    for name, peer in peers.items():
        call = peer.collective(buffers, case.mode == "async")
        if not call:
            continue
        if name not in LIMITS:
            buffers.fill_for_check()
            call()
            if not buffers.is_correct():
                raise WrongResult(name, case)
        # Ping-pong is reported one way, as half a round trip.
        transfers = 2 if case.op == "ping_pong" and name != "copy" else 1
        write_input = None if isinstance(peer, NoopPeer) else buffers.write_input  # It reads none.
        trials[name] = Trial(call, peer.align, transfers, write_input=write_input)
    buffers.fill_for_timing()
    return Workload(trials, buffers.bus_bytes())


def _program(case: Case, peers: dict[str, Peer], device: torch.device) -> Workload:
    program = programs.BY_NAME[case.op](device)
    trials = {}
    for name, peer in peers.items():
        if not isinstance(peer, TorchPeer) or not (step := program.on(peer)):
            continue
        for _ in range(2):  # DDP rebuilds its buckets in the second step.
            step.call()
        error = (step.result() - program.expected).norm()
        if name not in LIMITS and not error <= program.tolerance * program.expected.norm():
            raise WrongResult(name, case)
        trials[name] = Trial(step.call, peer.align)
    return Workload(trials)
