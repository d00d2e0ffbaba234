"""Unchanged fvcore and mmengine code counts models that communicate."""

import contextlib
import copy

import pytest
import torch
import torch.distributed as dist
from expecttest import assert_expected_inline
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.flop_counter import FlopCounterMode

import torch_ext
from tests.torchscript import HAS_TORCHSCRIPT, needs_torchscript

from .cases import CASES, reduced
from .jobs import Calls, on_both_backends, run_job, sample
from .models import MODELS, ClipLoss, GatheredLinear, MoCo, ParallelMLP

if HAS_TORCHSCRIPT:
    from fvcore.nn import ActivationCountAnalysis, FlopCountAnalysis, flop_count_table

pytestmark = needs_torchscript


def multiply_adds(model, x):
    with FlopCounterMode(display=False) as counter:
        model(x)
    return counter.get_total_flops() // 2


def foreign_ops(analysis):
    return [op for op in analysis.unsupported_ops() if not op.startswith("aten::")]


@on_both_backends
@pytest.mark.parametrize("world_size", [1, 2, 3])
def test_table_of_a_ddp_model_that_gathers_its_output(backend, world_size):
    def body(rank):
        model, x = DistributedDataParallel(GatheredLinear()), torch.randn(100, 10)
        return [flop_count_table(FlopCountAnalysis(subject, x)) for subject in (model, model.module)]

    tables = run_job(body, world_size, backend)
    assert tables == [tables[0]] * world_size
    assert_expected_inline(
        "\n".join(tables[0]),
        """\
| module        | #parameters or shape   | #flops   |
|:--------------|:-----------------------|:---------|
| module.linear | 11                     | 1K       |
| weight        | (1, 10)                |          |
| bias          | (1,)                   |          |
| module   | #parameters or shape   | #flops   |
|:---------|:-----------------------|:---------|
| linear   | 11                     | 1K       |
| weight   | (1, 10)                |          |
| bias     | (1,)                   |          |""",
    )


@on_both_backends
def test_one_rank_counts_every_form_alone_and_the_job_goes_on(backend):
    def body(rank):
        counts = {}
        for name, function in CASES.items() if rank == 1 else ():
            model = nn.Sequential(nn.Linear(4, 4), Calls(function), Calls(lambda y: y @ y.mT))
            analysis = FlopCountAnalysis(model, sample(rank, 0)).unsupported_ops_warnings(False)
            with torch_ext.dry_run():
                expected = multiply_adds(model, sample(rank, 0))
            counts[name] = (analysis.total(), foreign_ops(analysis)), (expected, [])
        return counts, reduced(torch.tensor(rank + 1.0)).item()

    (_, first_sum), (counts, second_sum) = run_job(body, 2, backend)
    assert first_sum == second_sum == 3
    assert counts.keys() == CASES.keys()
    assert {name: pair for name, pair in counts.items() if pair[0] != pair[1]} == {}


@pytest.mark.parametrize("model_class", MODELS)
def test_counts_agree_with_flop_counter_mode_on_a_real_run(model_class):
    def body(rank):
        model, x = model_class(), sample(rank, 0)
        with torch_ext.trace_options(inline_functions=True):
            inlined = FlopCountAnalysis(model, x).total()
        return (
            multiply_adds(model, x),
            inlined,
            torch_ext.analyze(model, x).flops,
            FlopCountAnalysis(model, x).total(),
        )

    expected, inlined, analyzed, plain = run_job(body, 3)[2]
    assert expected == inlined == analyzed > 0
    # Plain fvcore does not look inside a Function, and half of this model's work is in one.
    assert plain == (expected // 2 if model_class is ParallelMLP else expected)


def test_activations_and_mmengine():
    pytest.importorskip("mmengine")

    def body(rank):
        from mmengine.analysis import ActivationAnalyzer, FlopAnalyzer, get_model_complexity_info

        if rank == 0:
            model, x = ClipLoss(), sample(rank, 0)
            analyses = [
                kind(model, x) for kind in (FlopAnalyzer, ActivationAnalyzer, ActivationCountAnalysis)
            ]
            flops, mmengine_activations, fvcore_activations = (analysis.total() for analysis in analyses)
            assert [foreign_ops(analysis) for analysis in analyses] == [[], [], []]
            assert flops == get_model_complexity_info(model, inputs=x)["flops"] == 2 * 6 * 4 * 8 + 6 * 8 * 12
            assert mmengine_activations == fvcore_activations == 2 * 6 * 8 + 6 * 12
        return reduced(torch.tensor(rank + 1.0)).item()

    assert run_job(body, 2) == [3, 3]


class Codebook(MoCo):
    """It keeps what collectives give it in every way that a module can."""

    def __init__(self, fails):
        super().__init__()
        self.fails, self.seen, self.norm = fails, [], nn.BatchNorm1d(4)
        self.codes = nn.Parameter(torch.ones(4), requires_grad=False)
        self.register_buffer("center", torch.zeros(4))

    def forward(self, x):
        logits = super().forward(self.norm(x))
        total = reduced(x.sum(0))
        self.center, self.last = self.center + total, total
        self.codes.data.add_(total)
        self.seen.append(total)
        self.has_center = True
        if self.fails:
            raise KeyError
        return logits


@pytest.mark.parametrize("fails", [False, True])
def test_a_count_leaves_no_pretend_data_in_the_model(fails):
    def body(rank):
        model = Codebook(fails)
        before = copy.deepcopy(model.state_dict())
        for block in (contextlib.nullcontext, torch_ext.dry_run) if rank == 0 else ():
            with block(), pytest.raises(KeyError) if fails else contextlib.nullcontext():
                FlopCountAnalysis(model, sample(rank, 0)).total()
        # MoCo moves its key encoder before it communicates, as it does under fvcore with no job.
        changed = {name for name, value in model.state_dict().items() if not value.equal(before[name])}
        return (
            {name for name in changed if not name.startswith("key.")},
            model.seen,
            {"last", "has_center"} & vars(model).keys(),
        )

    assert run_job(body, 2) == [(set(), [], set())] * 2


def test_a_count_that_we_do_not_answer_is_fvcores_own():
    def body(rank):
        norm, model = nn.BatchNorm1d(4), Codebook(fails=False)
        FlopCountAnalysis(norm, sample(rank, 0)).total()
        with torch_ext.trace_options(communicate=True):
            FlopCountAnalysis(model, sample(rank, 0)).total()
        torch.testing.assert_close(model.center, (sample(0, 0) + sample(1, 0)).sum(0))
        return norm.num_batches_tracked.item()

    assert run_job(body, 2) == [1, 1]


class PadsToLongest(nn.Module):
    def forward(self, x):
        longest = torch.tensor([len(x)])
        dist.all_reduce(longest, dist.ReduceOp.MAX)
        return x.new_ones(int(longest), 4) @ x[0, :, None]


def test_communicating_is_an_opt_in():
    def body(rank):
        model, x = PadsToLongest(), torch.ones(2 + 3 * rank, 4)
        alone = FlopCountAnalysis(model, x).total()
        with torch_ext.trace_options(communicate=True):
            report = torch_ext.analyze(model, x)
            return alone, FlopCountAnalysis(model, x).total(), report.flops, len(report.collectives)

    assert run_job(body, 2) == [(8, 20, 20, 1), (20, 20, 20, 1)]


def test_object_collectives_and_traced_functions_are_answered_locally():
    def body(rank):
        traced = torch.jit.trace(reduced, torch.ones(6, 4))

        def function(x):
            lengths = [None, None]
            dist.all_gather_object(lengths, 5)
            return x.new_ones(sum(lengths), 6) @ traced(x)

        flops = FlopCountAnalysis(Calls(function), sample(rank, 0)).total() if rank == 0 else None
        return flops, reduced(torch.tensor(rank + 1.0)).item()

    assert run_job(body, 2) == [(10 * 6 * 4, 3), (None, 3)]
