"""FLOPs, calls and memory, against closed forms and against real ranks."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import pipelining
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import torch_ext
from tests.ranks import run_ranks

from . import real_runs
from .tools import plan_of, training

BATCH, WIDTH = 8, 64
PRODUCT, WEIGHT, ROWS = 2 * BATCH * WIDTH**2, 4 * WIDTH**2, 4 * BATCH * WIDTH


def layers(count=3):
    return nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(count)))


def one_rank(make, world_size=4):
    def setup():
        model = make()
        return training(model, torch.randn(BATCH, WIDTH), torch.optim.AdamW(model.parameters()))

    plan = torch_ext.plan(setup, world_size)
    assert plan.problems == []
    return plan.ranks[0]


def test_plans_equal_four_real_ranks():
    setups = {name: functools.partial(layout, real_runs.SMALL) for name, layout in real_runs.LAYOUTS.items()}
    real = run_ranks(
        lambda rank: {name: real_runs.measured(each) for name, each in setups.items()}, 4, timeout=400
    )
    for name, setup in setups.items():
        plan = torch_ext.plan(setup, 4, "all")
        assert plan.problems == []
        for rank, measured in zip(plan.ranks, real, strict=True):
            flops, calls, peak = measured[name]
            assert real_runs.planned(rank) == (flops, calls, pytest.approx(peak, rel=0.05)), (name, rank.rank)


@pytest.mark.parametrize(
    ("options", "buckets"), [({}, 3), ({"static_graph": True}, 3), ({"gradient_as_bucket_view": True}, 0)]
)
def test_ddp_in_the_steady_state(options, buckets):
    rank = one_rank(lambda: DistributedDataParallel(layers(), **options), 1024)
    assert rank.flops == {"forward": 3 * PRODUCT, "backward": 5 * PRODUCT, "optimizer": 0}
    assert [(call.kind, call.input_bytes, call.phase) for call in rank.collectives] == [
        ("all_reduce", 3 * WEIGHT, "backward")
    ]
    assert rank.memory["parameters"] == rank.memory["gradients"] == 3 * WEIGHT
    assert rank.memory["optimizer_state"] == 3 * (2 * WEIGHT + 4)
    assert 0 <= rank.memory["buffers"] - buckets * WEIGHT < 4 * WEIGHT  # The input, and AdamW's temporaries.
    assert rank.peak_bytes == sum(rank.memory.values())


def sharded(device="cpu"):
    with torch.device(device):
        model = layers()
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    return model.to_empty(device="cpu") if device == "meta" else model


def test_fsdp_calls_name_the_module_that_they_move():
    rank = one_rank(sharded)
    calls = [f"{call.phase} {call.kind} {call.module}" for call in rank.collectives]
    assert calls == [
        *(f"forward all_gather {layer}" for layer in range(3)),
        *("backward all_gather 2", "backward all_gather 1", "backward reduce_scatter 2"),
        *("backward all_gather 0", "backward reduce_scatter 1", "backward reduce_scatter 0"),
    ]
    assert one_rank(lambda: sharded("meta")) == rank


def test_casts_copies_and_tied_weights():
    def make():
        model = copy.deepcopy(layers()).to(torch.bfloat16).float()
        nn.init.trunc_normal_(model[0].weight)
        model[2].weight = model[0].weight
        return model

    assert one_rank(make).memory["parameters"] == 2 * WEIGHT


class Checkpointed(nn.Sequential):
    def forward(self, x):
        for block in self:
            x = checkpoint(block, x, use_reentrant=self.is_reentrant)
        return x


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_checkpointing_trades_memory_for_backward_flops(is_reentrant):
    def setup(kind):
        model = kind(*(nn.Sequential(*layers(4), nn.Tanh()) for _ in range(4)))
        model.is_reentrant = is_reentrant
        return lambda: model(torch.randn(1024, WIDTH, requires_grad=True)).sum().backward()

    plain, saving = (
        torch_ext.plan(functools.partial(setup, k), 1).ranks[0] for k in (nn.Sequential, Checkpointed)
    )
    forward = 16 * 2 * 1024 * WIDTH**2
    assert (plain.flops["backward"], plain.recomputed_flops) == (2 * forward, 0)
    assert (saving.flops["backward"], saving.recomputed_flops) == (3 * forward, forward)
    assert saving.memory["activations"] < 0.6 * plain.memory["activations"]


def test_attention_and_convolution_under_autocast_with_a_scaler():
    def setup():
        convolution = nn.Conv2d(2, 4, 3, padding=1)
        optimizer, scaler = torch.optim.SGD(convolution.parameters()), torch.amp.GradScaler("cpu")

        def step():
            with torch.autocast("cpu", torch.float16):
                x = convolution(torch.randn(1, 2, 16, 8))
                loss = F.scaled_dot_product_attention(x, x, x, is_causal=True).sum()
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()

        return step

    convolution, attention = 2 * 16 * 8 * 4 * 2 * 9, 2 * 2 * 4 * 16 * 16 * 8
    flops = torch_ext.plan(setup, 1).ranks[0].flops
    assert flops == {
        "forward": convolution + attention,
        "backward": convolution + 2.5 * attention,
        "optimizer": 0,
    }


class Orthogonalising(torch.optim.SGD):
    def step(self, closure):
        closure()
        with torch.no_grad():
            for weight in self.param_groups[0]["params"]:
                weight -= weight.grad @ weight.grad


@pytest.mark.parametrize("by_hand", [False, True])
def test_the_phases_of_a_step_without_modules(by_hand):
    def setup():
        weight, x = nn.Parameter(torch.randn(WIDTH, WIDTH)), torch.randn(BATCH, WIDTH)
        optimizer = Orthogonalising([weight])

        def closure():
            for _ in range(2):
                loss = (x @ weight).sum()
                dist.all_reduce(loss.detach())
                loss.backward()
            dist.all_reduce(weight.grad)

        def step():
            closure()
            with torch.no_grad():
                weight.sub_(weight.grad @ weight.grad)

        return step if by_hand else lambda: optimizer.step(closure)

    (rank,) = torch_ext.plan(setup, 2).ranks
    assert rank.flops == {"forward": 2 * PRODUCT, "backward": 2 * PRODUCT, "optimizer": 2 * WIDTH**3}
    assert [(call.phase, call.module) for call in rank.collectives[:2]] == [("forward", None)] * 2
    assert rank.collectives[2].phase == ("backward" if by_hand else "forward")
    assert rank.memory["parameters"] == rank.memory["gradients"] == WEIGHT


class ReducesItsGradient(nn.Module):
    def forward(self, x):
        x = x.clone()
        x.register_hook(lambda gradient: dist.all_reduce(gradient.clone()))
        return x


def test_a_call_in_backward_belongs_to_the_module_whose_gradient_it_is():
    rank = one_rank(lambda: nn.Sequential(layers(1), nn.Sequential(ReducesItsGradient()), layers(1)))
    assert [(call.phase, call.module, call.input_bytes) for call in rank.collectives] == [
        ("backward", "1.0", ROWS)
    ]


@pytest.mark.parametrize(
    ("kind", "stages"),
    [
        (pipelining.ScheduleGPipe, [[0], [1], [2]]),
        (pipelining.ScheduleInterleaved1F1B, [[0, 3], [1, 4], [2, 5]]),
        (pipelining.ScheduleZBVZeroBubble, [[0, 5], [1, 4], [2, 3]]),
    ],
)
def test_a_stage_learns_its_shapes_from_its_own_pipeline_only(kind, stages, capsys):
    count = 3 * len(stages[0])

    def setup():
        print(f"{dist.get_rank()} ", end="")
        mesh = init_device_mesh("cpu", (3, 8), mesh_dim_names=("pp", "dp"))["pp"]
        own = [
            pipelining.PipelineStage(layers(1), index, count, torch.device("cpu"), group=mesh.get_group())
            for index in stages[mesh.get_local_rank()]
        ]
        schedule = kind(own if len(own) > 1 else own[0], 6, loss_fn=F.mse_loss)
        x = torch.randn(6 * BATCH, WIDTH)
        return lambda: schedule.step(*[x][: own[0].is_first], target=x if own[-1].is_last else None)

    plan = torch_ext.plan(setup, 24, [10])
    assert (plan.problems, set(map(int, capsys.readouterr().out.split()))) == ([], {2, 10, 18})
    (rank,), products = plan.ranks, 6 * len(stages[1]) * PRODUCT
    assert rank.flops == {"forward": products, "backward": 2 * products, "optimizer": 0}
    calls = [(call.kind, call.phase, call.input_bytes + call.output_bytes) for call in rank.collectives]
    each = [(kind, phase, ROWS) for kind in ("recv", "send") for phase in ("backward", "forward")]
    assert sorted(calls) == sorted(each * 6 * len(stages[1]))


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_a_pipeline_that_torch_splits_by_tracing():
    def setup():
        x = torch.randn(2 * BATCH, WIDTH)
        pipe = pipelining.pipeline(layers(), (x[:BATCH],), split_spec={"1": pipelining.SplitPoint.BEGINNING})
        stage = pipe.build_stage(dist.get_rank(), torch.device("cpu"))
        schedule = pipelining.ScheduleGPipe(stage, 2)
        return lambda: schedule.step(*[x][: stage.is_first])

    assert [rank.flops["forward"] for rank in torch_ext.plan(setup, 2, "all").ranks] == [
        2 * PRODUCT,
        4 * PRODUCT,
    ]


def test_an_op_that_may_be_heavy_is_reported():
    with pytest.warns(UserWarning, match="leaves out ops that may be heavy: aten::_fft_r2c"):
        plan = plan_of(lambda rank: torch.fft.rfft(torch.randn(8)), 1)
    assert "Warning: the count leaves out" in str(plan)


class Heads(nn.ModuleList):
    def forward(self, x):
        return self[dist.get_rank() % 2](x)


@pytest.mark.parametrize("options", [{"find_unused_parameters": True}, {"static_graph": True}])
def test_weights_that_only_a_peer_uses_get_gradients(options):
    rank = one_rank(lambda: DistributedDataParallel(Heads(layers(3)), **options), 2)
    assert (rank.memory["gradients"], rank.memory["optimizer_state"]) == (2 * WEIGHT, 2 * (2 * WEIGHT + 4))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_packed_sequence_and_an_encoder_with_a_padding_mask(device):
    def packed():
        lstm, x = nn.LSTM(6, 9).to(device), torch.randn(3, 7, 6, device=device, requires_grad=True)
        sequence = nn.utils.rnn.pack_padded_sequence(x, [4, 7, 2], batch_first=True, enforce_sorted=False)
        output, lengths = nn.utils.rnn.pad_packed_sequence(lstm(sequence)[0], batch_first=True)
        assert (output.shape, lengths.tolist()) == ((3, 7, 9), [4, 7, 2])
        output.sum().backward()

    @torch.inference_mode()
    def encoded():
        encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1)
        padding = torch.arange(5, device=device) >= torch.tensor([[5], [3]], device=device)
        encoder.to(device).eval()(torch.randn(2, 5, 16, device=device), src_key_padding_mask=padding)

    flops = [
        torch_ext.plan(lambda s=step: s, 1, warmup=0).ranks[0].flops["forward"] for step in (packed, encoded)
    ]
    assert flops == [2 * 13 * 4 * 9 * (6 + 9), 2 * (8 * (4 * 16 * 16 + 2 * 16 * 32) + 2 * (25 + 9) * 16)]
