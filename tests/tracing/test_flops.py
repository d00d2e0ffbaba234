"""torch_ext.flops has fvcore's interface and exact counts. These tests need neither fvcore nor the tracer."""

import copy
import logging
import threading
import warnings
from collections import Counter
from math import prod

import numpy
import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from torch import nn, ones
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.nn.attention.flex_attention import flex_attention
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pack_sequence
from torch.utils.checkpoint import checkpoint

import torch_ext
from torch_ext import flops
from torch_ext.flops import ActivationCountAnalysis, FlopCountAnalysis, get_shape

from .jobs import Calls, run_job, sample
from .models import MoCo
from .settings import SETTINGS

pytestmark = pytest.mark.filterwarnings("ignore", "error:myext")


def counted(function, kind=FlopCountAnalysis):
    return kind(Calls(lambda _: function()), None)


def elements(inputs, outputs):
    return prod(get_shape(outputs[0]))


class Net(nn.Module):
    """One layer is shared, one is reached through a method of its owner, and one is never used."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(2, 4, 3), nn.BatchNorm1d(4), nn.GELU())
        self.mix = nn.Linear(6, 6)
        self.again = nn.Sequential(self.mix)
        self.head = nn.Sequential(nn.Linear(6, 50, bias=False))
        self.spare, self.nothing = nn.Linear(1, 1), nn.Identity()

    def forward(self, x):
        return self.head.forward(self.again(self.nothing(self.mix(self.stem(x)))))


CONV, NORM, MIX, HEAD = 6 * 24, 2 * 24, 4 * 36, 4 * 300


@pytest.fixture
def analysis():
    return FlopCountAnalysis(Net().eval(), ones(1, 2, 8))


@pytest.mark.parametrize("setting", SETTINGS)
def test_counts_by_module_and_operator(setting):
    with SETTINGS[setting]():
        model, x = Net().eval(), ones(1, 2, 8)
        analysis, activations = FlopCountAnalysis(model, x), ActivationCountAnalysis(model, (x,))
        assert analysis.by_operator() == {"conv": CONV, "batch_norm": NORM, "linear": 2 * MIX + HEAD}
        assert activations.by_operator() == {"conv": 24, "linear": 2 * 24 + 200}
        assert analysis.by_module() == torch_ext.analyze(model, x).flops_by_module
    assert analysis.by_module_and_operator()["stem"] == {"conv": CONV, "batch_norm": NORM}
    assert analysis.unsupported_ops() == analysis.unsupported_ops("stem.2") == {"aten::gelu": 1}
    assert activations.unsupported_ops() == {"aten::gelu": 1, "aten::batch_norm": 1}


def test_shared_and_uncalled_modules_in_both_ancestor_modes(analysis):
    assert analysis.canonical_module_name("again.0") == "mix"
    assert [analysis.total(name) for name in ("again.0", "again", "head")] == [2 * MIX, 0, HEAD]
    assert analysis.uncalled_modules() == {"spare", "nothing"}
    analysis.ancestor_mode("caller")
    assert [analysis.total(name) for name in ("again.0", "again", "head")] == [2 * MIX, MIX, 0]
    assert analysis.uncalled_modules() == {"spare", "nothing", "head"}


def test_units():
    model, x = nn.Sequential(nn.Linear(50, 40), nn.Tanh()), ones(10, 50)
    assert flops.flop_count(model, (x,)) == ({"linear": 2e-5}, {"aten::tanh": 1})
    counts, unsupported = flops.activation_count(model, (x,), supported_ops={"aten::tanh": elements})
    assert (dict(counts), counts["absent"], unsupported) == ({"linear": 4e-4, "tanh": 4e-4}, 0, {})


def test_handles_add_replace_ignore_and_clear(analysis):
    analysis.total()
    analysis.set_op_handle("aten::gelu", elements, "aten::batch_norm", None)
    analysis.set_op_handle(**{"aten::linear": lambda *_: Counter(a=1, b=numpy.float64(0.5))})
    assert analysis.by_operator() == {"conv": CONV, "gelu": 24, "a": 3, "b": 1.5}
    assert not analysis.unsupported_ops()
    assert analysis.clear_op_handles().total() == 0
    assert analysis.unsupported_ops("stem") == {
        "aten::_convolution": 1,
        "aten::batch_norm": 1,
        "aten::gelu": 1,
    }


def test_a_copy_keeps_every_setting(analysis):
    analysis.set_op_handle("aten::_convolution", None).ancestor_mode("caller")
    twin = analysis.copy(new_inputs=ones(3, 2, 8))
    assert (twin.total("again"), twin.total("stem"), analysis.total("stem")) == (3 * MIX, 3 * NORM, NORM)
    twin.clear_op_handles()
    assert analysis.copy(nn.Linear(8, 5)).by_module() == {"": 80}


def test_a_handle_reads_shapes_constants_and_lists():
    def read(value):
        items = [read(item) for item in value.node().inputs()] if value.type().kind() == "ListType" else None
        return items or (value.type().sizes() if value.isCompleteTensor() else value.toIValue())

    def note(inputs, outputs):
        seen.append([read(value) for value in inputs + outputs])
        return 0

    def run():
        F.max_pool2d(ones(1, 4, 6), 2, 1) + 1
        torch.einsum("ij,jk", ones(2, 3), ones(3, 4)).unsqueeze_(0)

    seen, names = [], ["aten::max_pool2d", "aten::add", "aten::einsum", "aten::unsqueeze_"]
    counted(run).set_op_handle(**dict.fromkeys(names, note)).total()
    assert seen == [
        [[1, 4, 6], [2, 2], [1, 1], [0, 0], [1, 1], False, [1, 3, 5]],
        [[1, 3, 5], [], 1, [1, 3, 5]],
        ["ij,jk", [[2, 3], [3, 4]], None, [2, 4]],
        [[2, 4], 0, [1, 2, 4]],
    ]


class Scan(torch.autograd.Function):
    @staticmethod
    def forward(ctx, steps, x):
        return x.cumsum(0)


class Same(torch.autograd.Function):
    forward = staticmethod(lambda x: x)
    setup_context = staticmethod(lambda *_: None)


class Gram(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: (x @ x.t()).exp())


ALIAS = Scan.apply


def test_a_function_counts_by_its_handle_or_else_by_its_inside():
    analysis = counted(lambda: Gram.apply(Same.apply(ALIAS(2, ones(3, 5, requires_grad=True)))))
    assert analysis.by_operator() == {"matmul": 45}
    assert analysis.unsupported_ops() == {"prim::PythonOp.Scan": 1, "prim::PythonOp.Same": 1, "aten::exp": 1}
    analysis.set_op_handle("prim::PythonOp.Scan", lambda inputs, _: prod(get_shape(inputs[0])))
    analysis.set_op_handle("prim::PythonOp.Gram", elements, "prim::PythonOp.Same", None)
    assert analysis.by_operator() == {"PythonOp.Scan": 15, "PythonOp.Gram": 9}
    assert not analysis.unsupported_ops()


@pytest.mark.parametrize("name", ["aten::_convolution", "aten::_convolution_mode"])
def test_same_padding_takes_either_handle(name):
    analysis = FlopCountAnalysis(nn.Conv1d(2, 4, 2, padding="same"), ones(1, 2, 10))
    assert analysis.set_op_handle(name, elements).total() == 40


def dynamically_quantized():
    return torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(6, 8)))


HEADS = (1, 2, 5, 8)
WHERE_FVCORE_IS_WRONG = {
    "attention": (
        lambda: (Calls(lambda x: F.scaled_dot_product_attention(x, x, x)), ones(HEADS)),
        {"scaled_dot_product_attention": 800},
    ),
    "flex": (lambda: (Calls(lambda x: flex_attention(x, x, x)), ones(HEADS)), {"flex_attention": 800}),
    "lstm": (lambda: (nn.LSTM(6, 9), ones(7, 3, 6)), {"lstm": 11340}),
    "packed": (lambda: (nn.GRU(3, 4), pack_sequence([ones(5, 3), ones(2, 3)])), {"gru": 7 * 12 * 7}),
    "same": (lambda: (nn.Conv1d(2, 4, 3, padding="same"), ones(1, 2, 10)), {"conv": 240}),
    "broadcast": (lambda: (Calls(lambda x: x @ ones(5, 7, 3)), ones(6, 7)), {"matmul": 630}),
    "compiled": (
        lambda: (nn.Sequential(torch.compile(nn.Linear(6, 8), backend="eager")), ones(4, 6)),
        {"linear": 192},
    ),
    "checkpoint": (
        lambda: (Calls(lambda x: checkpoint(torch.mm, x, x.t(), use_reentrant=True)), ones(4, 6)),
        {"mm": 96},
    ),
    "quantized": (lambda: (dynamically_quantized(), ones(4, 6)), {"linear": 192}),
    "any_inputs": (
        lambda: (Calls(lambda batch: len(batch["x"] @ ones(6))), {"x": ones(4, 6)}),
        {"matmul": 24},
    ),
}


@pytest.mark.parametrize("name", WHERE_FVCORE_IS_WRONG)
def test_exact_counts(name):
    build, expected = WHERE_FVCORE_IS_WRONG[name]
    analysis = FlopCountAnalysis(*build())
    assert analysis.by_operator() == expected
    assert not analysis.unsupported_ops() or name == "flex"  # It makes a mask.


@pytest.mark.parametrize("need_weights", [False, True])
def test_activations_of_attention_are_the_same_on_the_fast_path(need_weights):
    model = Calls(lambda x: model.layer(x, x, x, need_weights=need_weights))
    model.layer = nn.MultiheadAttention(8, 2, batch_first=True).eval()
    for setting in ("grad", "no_grad"):
        with SETTINGS[setting]():
            assert ActivationCountAnalysis(model, ones(3, 5, 8)).total() == 5 * 120 + need_weights * 150


def test_a_dtensor_counts_by_its_shard_also_in_a_handle():
    with torch_ext.dry_run(world_size=4), torch.device("meta"):
        model = parallelize_module(nn.Linear(6, 8), init_device_mesh("cpu", (4,)), ColwiseParallel())
        analysis = FlopCountAnalysis(model, ones(5, 6))
        assert (analysis.total(), ActivationCountAnalysis(model, ones(5, 6)).total()) == (60, 10)
        assert not analysis.unsupported_ops()
        assert analysis.set_op_handle("aten::linear", elements).total() == 10


def test_one_rank_counts_its_ddp_model_alone_and_leaves_it_as_it_was():
    def body(rank):
        model = DistributedDataParallel(MoCo())
        before = copy.deepcopy(model.state_dict())
        totals = FlopCountAnalysis(model, sample(rank, 0)).by_module() if rank == 1 else Counter()
        torch.testing.assert_close(model.state_dict(), before, atol=0, rtol=0)
        model(sample(rank, 0)).sum().backward()
        return totals[""], totals["module.query"], model.module.queue.shape

    (_, _, queue), (total, query, _) = run_job(body, 2)
    assert (total, query) == (2 * query + 6 * queue.numel(), 6 * 4 * 8)


@pytest.mark.parametrize(
    "write",
    [
        lambda weight: weight.mul_(2),
        lambda weight: weight.data.T[0].zero_(),
        lambda weight: torch.add(weight, 1, out=weight),
        lambda weight: torch._foreach_add_([weight], 1),
        lambda weight: weight.detach().numpy().fill(7),
        lambda weight: weight.data.numpy().fill(7),
        lambda weight: torch.distributed.all_reduce(weight),
        lambda weight: F.embedding(torch.arange(4), weight, max_norm=0.01),
        lambda weight: F.batch_norm(sample(0, 0), weight[0], weight[1], training=True),
    ],
)
@pytest.mark.parametrize("grad_mode", [torch.no_grad, torch.inference_mode])
def test_weights_are_put_back_however_they_are_written(write, grad_mode):
    model = Calls(lambda _: write(model.weight))
    model.weight = nn.Parameter(sample(0, 0, (4, 4)), requires_grad=False)
    with grad_mode(), torch_ext.dry_run(world_size=2):
        FlopCountAnalysis(model, None).total()
        assert torch.equal(model.weight, sample(0, 0, (4, 4)))


def test_a_training_step_is_undone():
    def step(x):
        model.net(x).sum().backward()
        optimizer.step()

    model = Calls(step)
    model.net = Net()
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    model.net(ones(2, 2, 8)).sum().backward()
    before = copy.deepcopy([model.state_dict(), [each.grad for each in model.parameters()]])
    assert FlopCountAnalysis(model, ones(2, 2, 8)).by_operator()["mm"] == 2 * 2 * (2 * MIX + HEAD)
    after = [model.state_dict(), [each.grad for each in model.parameters()]]
    torch.testing.assert_close(after, before, atol=0, rtol=0)


def test_another_thread_is_not_counted():
    def run():
        thread = threading.Thread(target=lambda: results.append(Gram.apply(ones(3, 5))))
        thread.start()
        thread.join()

    results = []
    assert (counted(run).total(), len(results)) == (0, 1)


def test_warnings(analysis, caplog):
    analysis.copy().unsupported_ops_warnings(False).uncalled_modules_warnings(False).total()
    flops.flop_count_table(analysis.copy())
    assert not caplog.records
    analysis.total()
    unsupported, uncalled = caplog.record_tuples
    assert unsupported == (
        "torch_ext.flops",
        logging.WARNING,
        "Unsupported operator aten::gelu encountered 1 time(s)",
    )
    assert "never called" in uncalled[2]
    assert uncalled[2].endswith("\nspare")
    flops.flop_count_table(counted(lambda: torch.fft.fft(ones(4)).exp()))
    assert caplog.messages[2:] == ["Unsupported operator aten::fft_fft encountered 1 time(s)"]


@pytest.mark.parametrize(("mode", "shown"), [("all", 1), ("no_tracer_warning", 1), ("none", 0)])
def test_the_models_own_warnings(mode, shown):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        counted(lambda: warnings.warn("mine", stacklevel=1)).tracer_warnings(mode).total()
    assert [str(each.message) for each in caught].count("mine") == shown


def test_printing(analysis):
    model = analysis._model
    activations = ActivationCountAnalysis(model, ones(1, 2, 8))
    texts = [
        flops.flop_count_table(analysis, activations=activations),
        flops.flop_count_table(analysis, max_depth=1, show_param_shapes=False),
        flops.parameter_count_table(model, max_depth=1),
        flops.parameter_count_table(nn.ReLU()),
        flops.flop_count_str(analysis.copy(model.head, ones(4, 6))),
    ]
    assert_expected_inline(
        "\n\n".join(texts),
        """\
| module        | #parameters or shape   | #flops   | #activations   |
|:--------------|:-----------------------|:---------|:---------------|
| model         | 0.38K                  | 1.68K    | 0.272K         |
| stem          | 36                     | 0.192K   | 24             |
| stem.0        | 28                     | 0.144K   | 24             |
| stem.0.weight | (4, 2, 3)              |          |                |
| stem.0.bias   | (4,)                   |          |                |
| stem.1        | 8                      | 48       | 0              |
| stem.1.weight | (4,)                   |          |                |
| stem.1.bias   | (4,)                   |          |                |
| mix           | 42                     | 0.288K   | 48             |
| mix.weight    | (6, 6)                 |          |                |
| mix.bias      | (6,)                   |          |                |
| head.0        | 0.3K                   | 1.2K     | 0.2K           |
| head.0.weight | (50, 6)                |          |                |
| spare         | 2                      |          |                |
| spare.weight  | (1, 1)                 |          |                |
| spare.bias    | (1,)                   |          |                |

| module   | #parameters   | #flops   |
|:---------|:--------------|:---------|
| model    | 0.38K         | 1.68K    |
| stem     | 36            | 0.192K   |
| mix      | 42            | 0.288K   |
| head.0   | 0.3K          | 1.2K     |
| spare    | 2             |          |

| name   | #elements or shape   |
|:-------|:---------------------|
| model  | 0.4K                 |
| stem   | 36                   |
| mix    | 42                   |
| head   | 0.3K                 |
| spare  | 2                    |

| name   |   #elements or shape |
|:-------|---------------------:|
| model  |                    0 |

Sequential(
  #params: 0.3K, #flops: 1.2K
  (0): Linear(
    in_features=6, out_features=50, bias=False
    #params: 0.3K, #flops: 1.2K
  )
)""",
    )


def test_bad_arguments(analysis):
    def message(kind, function, *args):
        with pytest.raises(kind) as error:
            function(*args)
        return error.value.args[0]

    messages = [
        message(TypeError, FlopCountAnalysis, torch.relu, ones(1)),
        message(KeyError, analysis.total, "stem.7"),
        message(TypeError, analysis.total, analysis._model),
        message(TypeError, analysis.set_op_handle, "aten::gelu"),
        message(TypeError, analysis.set_op_handle, "aten::gelu", 3),
        message(ValueError, analysis.ancestor_mode, "parent"),
        message(ValueError, analysis.tracer_warnings, "some"),
        message(ValueError, analysis.set_op_handle("aten::gelu", lambda *_: numpy.int32(1)).total),
    ]
    assert_expected_inline(
        "\n".join(messages),
        """\
myext: FlopCountAnalysis needs a torch.nn.Module, but got builtin_function_or_method
myext: the model has no module named 'stem.7'
myext: a module's name must be a str, but is a Net
myext: set_op_handle takes pairs of an operator's name and its handle
myext: set_op_handle takes a name and a function or None, not 'aten::gelu' and 3
myext: ancestor_mode takes one of 'owner', 'caller', but got 'parent'
myext: tracer_warnings takes one of 'all', 'no_tracer_warning', 'none', but got 'some'
myext: the handle of aten::gelu must count in int, float or their 64-bit kin, not int32""",
    )
