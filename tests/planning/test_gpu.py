"""The pretend GPU: its interface, and what its kernels save. The expected bytes are from torch's source."""

import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.nn import attention
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint

import torch_ext
from torch_ext._costs.plan.gpu import autocast

from .tools import plan_of, result_of, results_of, training


def test_each_way_to_put_a_tensor_on_the_gpu():
    def step(rank):
        index, x = rank % 2, torch.ones(2)
        torch.cuda.set_device(index)
        torch.empty(1, device="cuda")
        with torch.device("cuda"):
            by_default = [torch.ones(2), torch.tensor([1.0, 1]), nn.Linear(2, 2).weight]
        layers = [nn.Linear(2, 2).cuda(), nn.Linear(2, 2).to(index), nn.Linear(2, 2, device="cuda")]
        ones = [
            *(x.cuda(), x.cuda(index), x.to(index), x.to("cuda", non_blocking=True), x.to(x.cuda())),
            *(x.to(device=f"cuda:{index}"), x.to(torch.device(index)), x.pin_memory().cuda()),
            *(torch.ones(2, device=index), torch.tensor([1, 1], device="cuda"), x.cuda().new_tensor([1, 1])),
            *(torch.as_tensor(x, device="cuda"), torch.ones_like(x.cuda()), x.type("torch.cuda.HalfTensor")),
            torch.from_numpy(x.numpy()).cuda(),
            (torch.tensor(1) * x.cuda()[0]).expand(2),
        ]
        drawn = torch.randn(2, device="cuda", generator=torch.Generator("cuda").manual_seed(0))
        sharded = distribute_tensor(x, init_device_mesh("cuda", (4,)), [Shard(0)], src_data_rank=None)
        tensors = [*by_default, *ones, *(layer.weight for layer in layers), drawn, sharded, sharded * 2]
        assert all(each.is_cuda and each.get_device() == index for each in tensors)
        assert [each.tolist() for each in ones] == [[1, 1]] * len(ones)
        assert [each.device.type for each in (x, x.cuda().cpu(), torch.ones(2, pin_memory=True))] == [
            "cpu"
        ] * 3
        with pytest.raises(RuntimeError, match=r"cpu( and|,) cuda:1"):
            x + x.cuda()
        return sorted({str(each.device) for each in tensors}), torch.cuda.device_count()

    plan, results = results_of(step, 4, [3], ranks_per_host=2)
    assert (plan.device, results) == ("cuda", {3: [["cuda:1"], 2]})
    assert "on cuda" in str(plan)


def test_only_the_gpus_memory_counts_and_torch_reports_it():
    def step(rank):
        host, kept = torch.empty(1 << 20), torch.empty(100, device="cuda")
        torch.empty(1000, device="cuda")
        seen = [torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), len(host) + len(kept)]
        torch.cuda.reset_peak_memory_stats()
        free, total = torch.cuda.mem_get_info()
        return [*seen[:2], torch.accelerator.max_memory_allocated(), total - free]

    plan, results = results_of(step)
    assert (plan.ranks[0].peak_bytes, results[0]) == (4400, [400, 4400, 400, 400])
    assert plan_of(lambda rank: torch.empty(9), 1).device == "cpu"


def test_a_call_on_a_side_stream_hides_behind_compute():
    def step(rank):
        side, start, done = torch.cuda.Stream(), *(torch.cuda.Event(enable_timing=True) for _ in range(2))
        x = torch.empty(10, 10, device="cuda")
        start.record()
        with torch.cuda.stream(side):
            dist.all_reduce(torch.empty(100, device="cuda"))
            x.record_stream(side)
            done.record()
        x @ x
        torch.cuda.current_stream().wait_event(done)
        x @ x
        torch.cuda.synchronize()
        assert start.elapsed_time(done) > 0

    hardware = torch_ext.Hardware(flops=2000, bandwidth=200, latency=0)
    assert plan_of(step, 2, [0]).estimate(hardware).step_seconds == 2 + 1


def saved_bytes(function, *inputs):
    """Beyond the inputs."""
    storages = {}

    def note(tensor):
        storages[id(tensor.untyped_storage())] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        output = function(*inputs)
    output.sum().backward()
    given = {id(each.untyped_storage()) for each in inputs}
    return sum(each.nbytes() for key, each in storages.items() if key not in given and each.nbytes() > 16)


def test_what_the_kernels_save():
    def measure():
        def make(*shape, dtype=torch.bfloat16, device="cuda"):
            return torch.randn(shape, dtype=dtype, device=device, requires_grad=True)

        def attend(x, keys=None, **options):
            keys = x if keys is None else keys
            return saved_bytes(lambda q, k: F.scaled_dot_product_attention(q, k, k, **options), x, keys)

        x, mask = make(2, 4, 64, 16), torch.ones(64, 64, dtype=torch.bool, device="cuda")
        with attention.sdpa_kernel(attention.SDPBackend.MATH):
            plain = attend(x)
        return {
            "flash": [
                attend(x, dropout_p=0.1, is_causal=True),
                attend(x, make(2, 2, 64, 16), enable_gqa=True),
            ],
            "masked": attend(x, attn_mask=mask, dropout_p=0.1),
            "float32": attend(make(2, 4, 64, 16, dtype=torch.float32), dropout_p=0.1),
            "plain": min(plain, attend(make(2, 4, 64, 16, device="cpu"), dropout_p=0.1)),
            "dropout": [saved_bytes(F.dropout, make(100, device=each)) for each in ("cuda", "cpu")],
            "rms_norm": [
                saved_bytes(lambda x, w: F.rms_norm(x, [64], w), make(10, 64, device=d), make(64, device=d))
                for d in ("cuda", "cpu")
            ],
        }

    saved, output, log_sums = result_of(measure), 2 * 4 * 64 * 16, 2 * 4 * 64 * 4
    assert saved["flash"] == [2 * output + log_sums] * 2
    assert saved["masked"] == 2 * output + log_sums + 2 * 64 * 64
    assert saved["float32"] == 4 * output + log_sums
    assert saved["plain"] > 4 * 2 * 4 * 64 * 64
    assert saved["dropout"] == [100, 200]
    x, weight = (torch.randn(shape, dtype=torch.bfloat16, requires_grad=True) for shape in ((10, 64), 64))
    assert saved["rms_norm"] == [4 * 10, saved_bytes(lambda x, w: F.rms_norm(x, [64], w), x, weight)]


def test_autocast_has_the_lists_of_torchs_header():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text()
    for macro, ours in (
        ("LOWER_PRECISION_FP", autocast.LOWER_PRECISION),
        ("FP32_SET_OPT_DTYPE", autocast.FLOAT32_RESULT),
        ("PROMOTE", autocast.WIDEST),
    ):
        lines = re.search(rf"#define AT_FORALL_{macro}\(_\)(.*?)\n\n", header, re.DOTALL)[1]
        assert set(re.findall(r" _\((\w+)", lines)) == ours


def test_autocast_follows_cudas_rules_on_the_gpu_alone():
    def dtypes():
        layer, x = nn.Linear(64, 64, bias=False).cuda(), torch.randn(4, 64, device="cuda")
        with torch.autocast("cuda"):
            y = layer(x)
            before = torch.cuda.memory_allocated()
            again = layer(y)
            assert torch.cuda.memory_allocated() - before == again.nbytes  # The weight is cast once.
            results = [y, y.softmax(1), y.sum(), y.sum(dtype=torch.half), y.exp(), y.norm(), y.relu()]
            results += [F.layer_norm(y, [64]), y.addcmul(y, x), y.addcmul(y, y), x.cpu() @ x.cpu().T]
            with pytest.raises(RuntimeError, match="unsafe to autocast"):
                F.binary_cross_entropy(x, x)
        with torch.autocast("cpu"):
            results += [layer(x), x.cpu() @ x.cpu().T]
        y.sum().backward()
        return [each.element_size() for each in (*results, layer.weight.grad)]

    assert result_of(dtypes) == [2, 4, 4, 2, 4, 4, 2, 4, 4, 2, 4, 4, 2, 4]


def test_the_optimizers_temporaries_are_the_gpus():
    def temporaries(**options):
        def setup():
            model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(8))).cuda()
            return training(
                model, torch.randn(64, device="cuda"), torch.optim.AdamW(model.parameters(), **options)
            )

        return round(torch_ext.plan(setup, 1).ranks[0].peak_bytes / (4 * 64 * 64)) - 4 * 8

    assert [temporaries(), temporaries(fused=True), temporaries(foreach=False)] == [8, 0, 3]


def test_every_fused_optimizer_steps_under_the_bfloat16_hook():
    def step(rank):
        model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8, bias=False).cuda())
        model.register_comm_hook(None, default_hooks.bf16_compress_hook)
        model(torch.randn(2, 8, device="cuda")).sum().backward()
        on_cpu = nn.Linear(8, 8)  # Older releases fuse Adagrad only there.
        on_cpu(torch.ones(8)).sum().backward()
        for rate in (0.1, torch.tensor(0.1)):
            torch.optim.Adagrad(on_cpu.parameters(), rate, fused=True).step()
            for kind in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW):
                kind(model.parameters(), rate, fused=True).step()

    calls = plan_of(step, 2, [0], warmup=0).ranks[0].collectives
    assert [call.input_bytes for call in calls if call.kind == "all_reduce"] == [8 * 8 * 2]


def test_the_gpu_has_every_property_that_torch_declares():
    stubs = Path(torch.__file__).with_name("_C").joinpath("__init__.pyi").read_text()
    names = re.findall(r"^    (\w+):", stubs.split("class _CudaDeviceProperties:")[1].split("\n\n")[0], re.M)
    assert len(names) > 10
    assert result_of(lambda: sorted({*names} - vars(torch.cuda.get_device_properties(0)).keys())) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_experts_by_grouped_products(dtype):
    def step(rank):
        tokens = torch.randn(16, 8, dtype=dtype, device="cuda", requires_grad=True)
        weights = torch.randn(4, 8, 24, dtype=dtype, device="cuda", requires_grad=True)
        counts = tokens[:, :4].argmax(1).int().histc(4, 0, 3)  # The CPU has no kernel for integers.
        F.grouped_mm(tokens, weights, offs=counts.cumsum(0, dtype=torch.int32)).square().sum().backward()

    forward = 2 * 16 * 8 * 24
    assert plan_of(step, 1).ranks[0].flops == {"forward": forward, "backward": 2 * forward, "optimizer": 0}


def test_sync_batch_norm_a_scaler_and_checkpointing_under_ddp():
    def setup():
        model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.Dropout())
        model = nn.SyncBatchNorm.convert_sync_batchnorm(model).cuda()
        model = nn.parallel.DistributedDataParallel(model, device_ids=[0], broadcast_buffers=False)
        optimizer, scaler = torch.optim.SGD(model.parameters(), momentum=0.9), torch.amp.GradScaler()

        def step():
            with torch.autocast("cuda"):
                loss = checkpoint(torch.sin, model(torch.randn(2, 2, 5, 5)), use_reentrant=False).sum()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 1)
            scaler.step(optimizer)
            scaler.update()
            assert scaler.get_scale() == 65536

        return step

    plan = torch_ext.plan(setup, 4)
    calls = [(call.kind, call.phase, call.input_bytes // 4) for call in plan.ranks[0].collectives]
    assert calls == [
        ("all_gather", "forward", 9),
        ("all_reduce", "backward", 8),
        ("all_reduce", "backward", 84),
    ]
    assert (plan.ranks[0].memory["optimizer_state"], plan.guesses) == (4 * 84, [])


def test_what_fsdp_offloads_takes_no_gpu_memory():
    def setup():
        model = fully_shard(nn.Linear(64, 64), offload_policy=CPUOffloadPolicy())
        return training(model, torch.randn(64, device="cuda"), torch.optim.AdamW(model.parameters()))

    (rank,) = torch_ext.plan(setup, 2).ranks
    assert (rank.device, rank.memory["optimizer_state"]) == ("cuda", 0)


def test_flex_attention_which_torch_traces_with_fake_tensors_of_its_own():
    def step(rank):
        x = torch.randn(1, 2, 16, 8, device="cuda", requires_grad=True)
        flex_attention(x, x, x, lambda score, batch, head, row, column: score + row).sum().backward()

    assert plan_of(step, 1).ranks[0].flops["forward"] == 2 * 2 * 2 * 16 * 16 * 8
