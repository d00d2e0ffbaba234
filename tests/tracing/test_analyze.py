"""analyze reports compute and communication, and changes nothing."""

import copy
import ctypes
import dataclasses
import json
import random
import types

import numpy
import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import torch_ext
from tests.torchscript import needs_torchscript

from .cases import reduced
from .jobs import DATA, Calls, on_both_backends, run_job, sample
from .models import ClipLoss, ColumnLinear, GatheredLinear, MoCo, ParallelMLP


def stack():
    return nn.Sequential(ParallelMLP(512, 256), nn.Linear(512, 10), nn.Tanh(), GatheredLinear())


def test_table():
    assert_expected_inline(
        str(torch_ext.analyze(stack(), torch.ones(32, 512), world_size=8)),
        """\
One forward pass on rank 0 of 8. FLOPs are multiply-adds
| module     |   FLOPs | collectives            |     input | output | ring sends | reduce FLOPs |
| ---------- | ------- | ---------------------- | --------- | ------ | ---------- | ------------ |
| (model)    |   8.55M | all_reduce, all_gather | 64.12 KiB | 65 KiB | 112.88 KiB |       14.34K |
|  0         |   8.39M | all_reduce             |    64 KiB | 64 KiB |    112 KiB |       14.34K |
|   0.up     |   4.19M |                        |           |        |            |              |
|   0.down   |   4.19M | all_reduce             |    64 KiB | 64 KiB |    112 KiB |       14.34K |
|  1         | 163.84K |                        |           |        |            |              |
|  3         |     320 | all_gather             |     128 B |  1 KiB |      896 B |            0 |
|   3.linear |     320 |                        |           |        |            |              |
Counted as 0 FLOPs: aten::tanh""",
    )


def test_repeated_blocks_share_their_rows_and_empty_columns_go():
    def block(width):
        return nn.Sequential(nn.Linear(8, width), nn.ReLU(), nn.Linear(width, 8), nn.Linear(8, 8))

    model = nn.Sequential(nn.Sequential(*(block(2 + 2 * (i % 2)) for i in range(80))), nn.Linear(8, 1))
    report = torch_ext.analyze(model, torch.ones(1, 8))
    assert_expected_inline(
        f"{report}\n{report.table(depth=1)}",
        """\
One forward pass on rank 0 of 1. FLOPs are multiply-adds
| module                          | FLOPs |
| ------------------------------- | ----- |
| (model)                         | 8.97K |
|  0                              | 8.96K |
|   0.{0, 2, ..., 78} (x40, each) |    96 |
|    0.0.{0, 2} (x2, each)        |    16 |
|    0.0.3                        |    64 |
|   0.{1, 3, ..., 79} (x40, each) |   128 |
|    0.1.{0, 2} (x2, each)        |    32 |
|    0.1.3                        |    64 |
|  1                              |     8 |
One forward pass on rank 0 of 1. FLOPs are multiply-adds
| module  | FLOPs |
| ------- | ----- |
| (model) | 8.97K |
|  0      | 8.96K |
|  1      |     8 |""",
    )
    assert len(report.table(depth=0).splitlines()) == 4
    with pytest.raises(ValueError, match="depth must be None or a whole number of at least 0, but is -1"):
        report.table(depth=-1)


def test_a_table_of_unlike_blocks_stops_at_the_depth_that_fits():
    model = nn.Sequential(
        *(nn.Sequential(nn.Linear(4, n), nn.Linear(n, 4), nn.Linear(4, 4)) for n in range(5, 25))
    )
    report = torch_ext.analyze(model, torch.ones(1, 4))
    assert (
        str(report)
        == f"{report.table(depth=1)}\nShown to depth 1. The report's table(depth=2) has every module"
    )
    assert len(report.table(depth=2).splitlines()) == 4 + 20 * 3


def test_json_is_as_released():
    report = torch_ext.analyze(stack(), torch.ones(32, 512), world_size=4, rank=1)
    released = json.loads((DATA / "report_1.json").read_text())
    del released["unsupported_ops"][
        "aten::numpy_T"
    ]  # A view, which the dispatcher does not see by that name.
    document = json.loads(report.to_json())
    assert {key: document.pop(key) for key in released} == released
    by_module = {
        "": 24928,
        "0": 24576,
        "0.up": 8192,
        "0.down": 16384,
        "1": 320,
        "2": 0,
        "3": 32,
        "3.linear": 32,
    }
    assert document == {
        "flops_by_operator": {"matmul": 4194304, "linear": 4358464},
        "activations": report.activations,
        "activations_by_module": by_module,
        "parameters": sum(parameter.numel() for parameter in stack().parameters()),
        "parameters_by_module": report.parameters_by_module,
    }
    assert (report.activations, report.parameters_by_module["1"]) == (24928, 5130)


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
@needs_torchscript
def test_counts_by_module_are_fvcores(grad_mode):
    from fvcore.nn import FlopCountAnalysis

    shared = nn.Linear(4, 4)
    block = nn.Sequential(nn.Conv1d(6, 6, 3, padding=1), nn.BatchNorm1d(6), shared)
    images = nn.Sequential(
        nn.Unflatten(2, (2, 2)),
        nn.Upsample(scale_factor=2),
        nn.GroupNorm(2, 6),
        nn.Upsample(scale_factor=2, mode="bilinear"),
        nn.InstanceNorm2d(6, track_running_stats=True).eval(),
        Calls(lambda x: nn.functional.grid_sample(x, x[..., :2], align_corners=True)),
        nn.BatchNorm2d(6).eval(),
        nn.AvgPool2d(2),
        nn.AdaptiveAvgPool2d(2),
        nn.MaxPool2d(1),
        nn.Flatten(2),
    )
    norms = nn.LayerNorm(4), nn.LayerNorm(4, elementwise_affine=False), nn.Softmax(-1)
    head = nn.ConvTranspose1d(6, 2, 2), nn.Flatten(), nn.GRUCell(10, 3)
    model, x = nn.Sequential(block, shared, images, *norms, *head), torch.ones(2, 6, 4)
    with grad_mode():
        report, analysis = torch_ext.analyze(model, x), FlopCountAnalysis(model, x)
        assert report.flops_by_module == dict(analysis.by_module())
    for name in ("aten::avg_pool2d", "aten::max_pool2d", "aten::softmax", "aten::sigmoid_"):
        assert report.unsupported_ops[name] == analysis.unsupported_ops()[name]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_world_of_1024(device):
    with torch.device(device):
        report = torch_ext.analyze(ClipLoss(), torch.ones(6, 4), world_size=1024, rank=1000)
    assert report.flops == 2 * 6 * 4 * 8 + 6 * 8 * 6 * 1024
    [call] = report.collectives
    assert (call.kind, call.module, call.group) == ("all_gather", "", tuple(range(1024)))
    assert (call.input_bytes, call.output_bytes, call.ring_bytes) == (192, 192 * 1024, 192 * 1023)


@on_both_backends
def test_one_rank_analyzes_its_ddp_model_at_another_size(backend):
    def body(rank):
        model = DistributedDataParallel(GatheredLinear())
        reports = [torch_ext.analyze(model, torch.ones(100, 10), size) for size in (None, 8) if rank == 1]
        calls = [(r.rank, r.flops, c.module, c.output_bytes) for r in reports for c in r.collectives]
        return calls, reduced(torch.tensor(rank + 1)).item()

    assert run_job(body, 2, backend) == [([], 3), ([(1, 1000, "module", 800), (1, 1000, "module", 3200)], 3)]


class Restless(MoCo):
    def __init__(self, fails):
        super().__init__()
        self.fails, self.steps, self.norm = fails, 0, nn.BatchNorm1d(4)
        self.generator = torch.Generator()
        self.register_buffer("last", torch.zeros(1), persistent=False)

    def forward(self, x):
        dist.all_reduce(x)
        self.steps += 1
        self.last = (
            torch.rand(1) + torch.rand(1, generator=self.generator) + random.random() + numpy.random.rand()
        )
        self.query.weight.data = self.query.weight.data * 2
        logits = super().forward(self.norm(x))
        if self.fails:
            raise KeyError
        return logits


@pytest.mark.parametrize("fails", [False, True])
def test_model_inputs_and_random_state_are_left_as_they_were(fails):
    def random_state():
        return torch.get_rng_state().tolist(), random.getstate(), str(numpy.random.get_state())

    model, x = Restless(fails), sample(0, 0)
    twin, queue, before = copy.deepcopy(model), model.queue, random_state()
    with pytest.raises(KeyError) if fails else torch.enable_grad():
        torch_ext.analyze(model, x, world_size=2)
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), atol=0, rtol=0)
    assert torch.equal(x, sample(0, 0))
    assert (model.steps, model.last.item(), random_state()) == (0, 0, before)
    assert model.queue is queue
    assert torch.equal(model.generator.get_state(), torch.Generator().get_state())
    assert not any(module._forward_hooks or module._forward_pre_hooks for module in model.modules())
    assert not dist.is_initialized()


def test_a_weight_written_through_its_pointer_is_put_back():
    model = Calls(lambda _: ctypes.memset(model.weight.data_ptr(), 0, model.weight.nbytes))
    model.weight = nn.Parameter(torch.ones(4))
    torch_ext.analyze(model, None)
    assert model.weight.tolist() == [1] * 4


class Remembers(nn.Module):
    def __init__(self):
        super().__init__()
        self.history = {"sums": [torch.zeros(())]}

    def forward(self, x, cache):
        self.history["sums"][0] += x.sum()
        self.history["sums"].append(x.sum())
        cache.keys = torch.cat([cache.keys, x])
        return x @ cache.keys.T


def test_containers_and_a_cache_among_the_inputs_are_put_back():
    model, cache = Remembers(), types.SimpleNamespace(keys=torch.ones(2, 4))
    assert torch_ext.analyze(model, (sample(0, 0), cache)).flops == 6 * 4 * 8
    assert (model.history, len(cache.keys)) == ({"sums": [0]}, 2)


def test_tensors_that_cannot_be_compared_or_written():
    model = nn.Linear(4, 4)
    model.packed = torch.zeros(2, dtype=torch.uint8).view(torch.float4_e2m1fn_x2)
    model.others = [torch.tensor([torch.nan]).expand(3), torch.ones(2, dtype=torch.cfloat).conj()]
    assert torch_ext.analyze(model, torch.eye(4).to_sparse()).flops == 4 * 4


def test_a_fake_model_outside_its_mode():
    with FakeTensorMode():
        model, x = ClipLoss(), torch.ones(6, 4)
    assert torch_ext.analyze(model, x, world_size=2).flops == 2 * 6 * 4 * 8 + 6 * 8 * 12


def test_a_backward_pass_that_is_waiting_still_runs():
    model, x = nn.Sequential(nn.Linear(4, 4), Calls(torch.Tensor.sum)), sample(0, 0)
    loss = model(x)
    torch_ext.analyze(Calls(lambda x: model(x.mul_(2))), x)
    loss.backward()
    torch.testing.assert_close(model[0].weight.grad, sample(0, 0).sum(0).expand(4, 4))


@dataclasses.dataclass
class Output:
    logits: torch.Tensor
    label: str


class Flexible(nn.Linear):
    def forward(self, batch, repeats, *, wrap):
        y = batch["x"]
        for _ in range(repeats):
            y = super().forward(y)
        return wrap(y)


@pytest.mark.parametrize(
    "wrap", [lambda y: y, lambda y: {"y": [y, None]}, lambda y: Output(y, "a"), lambda y: y.sum().item()]
)
def test_any_arguments_and_results(wrap):
    report = torch_ext.analyze(Flexible(4, 4), ({"x": sample(0, 0), "id": "a"}, 3), kwargs={"wrap": wrap})
    assert report.flops == 3 * 6 * 4 * 4


ALIAS = ColumnLinear.apply


@pytest.mark.parametrize(
    "function", [lambda x: ALIAS(x, x), lambda x: checkpoint(torch.mm, x, x.T, use_reentrant=True)]
)
def test_work_inside_functions_is_counted(function):
    assert torch_ext.analyze(Calls(function), sample(0, 0).requires_grad_()).flops == 6 * 4 * 6


def test_odd_module_names():
    names = ["a/b", 'x|"y"', "two\nlines", "größe"]
    model = nn.Sequential()
    for name in names:
        model.add_module(name, nn.Sequential(nn.Linear(4, 4), Calls(reduced)))
    report = torch_ext.analyze(model, sample(0, 0), world_size=2)
    document = json.loads(report.to_json())
    assert [call["module"] for call in document["collectives"]] == [f"{name}.1" for name in names]
    assert [document["flops_by_module"][name] for name in names] == [96] * 4
    assert_expected_inline(
        str(report).replace("größe", "gr..e"),
        """\
One forward pass on rank 0 of 2. FLOPs are multiply-adds
| module           | FLOPs | collectives   | input | output | ring sends | reduce FLOPs |
| ---------------- | ----- | ------------- | ----- | ------ | ---------- | ------------ |
| (model)          |   384 | all_reduce x4 | 384 B |  384 B |      384 B |           48 |
|  a/b             |    96 | all_reduce    |  96 B |   96 B |       96 B |           12 |
|   a/b.0          |    96 |               |       |        |            |              |
|   a/b.1          |     0 | all_reduce    |  96 B |   96 B |       96 B |           12 |
|  x\\|"y"          |    96 | all_reduce    |  96 B |   96 B |       96 B |           12 |
|   x\\|"y".0       |    96 |               |       |        |            |              |
|   x\\|"y".1       |     0 | all_reduce    |  96 B |   96 B |       96 B |           12 |
|  'two\\nlines'    |    96 | all_reduce    |  96 B |   96 B |       96 B |           12 |
|   'two\\nlines.0' |    96 |               |       |        |            |              |
|   'two\\nlines.1' |     0 | all_reduce    |  96 B |   96 B |       96 B |           12 |
|  gr..e           |    96 | all_reduce    |  96 B |   96 B |       96 B |           12 |
|   gr..e.0        |    96 |               |       |        |            |              |
|   gr..e.1        |     0 | all_reduce    |  96 B |   96 B |       96 B |           12 |""",
    )


def test_inside_a_dry_run_with_subgroups():
    with torch_ext.dry_run(world_size=8, rank=3):
        group = dist.new_group([2, 3])
        report = torch_ext.analyze(Calls(lambda x: reduced(x, group=group)), sample(0, 0))
    assert (report.world_size, report.rank, report.collectives[0].group) == (8, 3, (2, 3))


@needs_torchscript
def test_a_model_whose_convolutions_are_hidden_is_refused():
    fused = torch.jit.optimize_for_inference(torch.jit.script(nn.Conv2d(4, 4, 3).eval()))
    with pytest.raises(
        TypeError, match=r"optimize_for_inference hides convolutions\. Analyze the model from before it"
    ):
        torch_ext.analyze(fused, torch.ones(1))


def test_bad_arguments():
    def message(*args):
        with pytest.raises((TypeError, ValueError)) as error:
            torch_ext.analyze(*args)
        return str(error.value)

    messages = [message(torch.relu, torch.ones(1)), message(nn.LazyLinear(1), torch.ones(1))]
    with torch_ext.trace_options(communicate=True):
        messages.append(message(nn.ReLU(), torch.ones(1), 2))
    assert_expected_inline(
        "\n".join(messages),
        """\
myext: analyze needs a torch.nn.Module, but got builtin_function_or_method
myext: the model has lazy parameters, which a call would create. Run it once first
myext: communicate=True needs a live job, and its own world size and rank""",
    )
