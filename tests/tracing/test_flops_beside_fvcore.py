"""torch_ext.flops gives what fvcore gives, and each difference is a closed form."""

import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch import nn, ones

from tests.torchscript import HAS_TORCHSCRIPT, needs_torchscript
from torch_ext import flops as ours

from .jobs import Calls

if HAS_TORCHSCRIPT:
    from fvcore import nn as theirs
    from fvcore.nn.flop_count import _DEFAULT_SUPPORTED_OPS as FVCORES_HANDLES
    from fvcore.nn.jit_handles import elementwise_flop_counter, get_shape

pytestmark = [needs_torchscript, pytest.mark.filterwarnings("ignore", "error:myext")]


def results(counter, model, x, mode="owner", depth=3, handles=None, activation_handles=None):
    flops = counter.FlopCountAnalysis(model, x).set_op_handle(**handles or {})
    activations = counter.ActivationCountAnalysis(model, x).set_op_handle(**activation_handles or {})
    found = {
        "table": counter.flop_count_table(flops.ancestor_mode(mode), depth, activations.ancestor_mode(mode)),
        "plain table": counter.flop_count_table(flops, depth, show_param_shapes=False),
        "text": counter.flop_count_str(flops, activations),
        "plain text": counter.flop_count_str(flops),
        "parameters": list(counter.parameter_count(model).items()),
        "parameter table": counter.parameter_count_table(model, depth),
        "uncalled": flops.uncalled_modules(),
    }
    for name, analysis in (("flops", flops), ("activations", activations)):
        found[name] = list(analysis.by_module_and_operator().items())
        found[f"unsupported {name}"] = {each: analysis.unsupported_ops(each) for each in analysis.by_module()}
    return found


class Block(nn.Module):
    def __init__(self, rng, children):
        super().__init__()
        self.parts = nn.ModuleList(children)
        self.is_residual, self.calls_forward = rng.random() < 0.5, rng.random() < 0.3
        if rng.random() < 0.3:
            self.spare = rng.choice([nn.Linear(2, 3), nn.ReLU()])

    def forward(self, x):
        y = x
        for part in self.parts:
            y = part.forward(y) if self.calls_forward else part(y)
        return x + y if self.is_residual else y


def random_model(rng, width, depth, made):
    """Every module keeps the shape [batch, width, width, width]."""
    if made and rng.random() < 0.1:
        return rng.choice(made)
    if depth and rng.random() < 0.8:
        children = [random_model(rng, width, depth - 1, made) for _ in range(rng.randint(1, 3))]
        made.append(Block(rng, children) if rng.random() < 0.5 else nn.Sequential(*children))
        return made[-1]
    flag = rng.random() < 0.5
    leaves = [
        lambda: nn.Conv2d(width, width, 3, padding=1, groups=width if flag else 1, bias=flag),
        lambda: nn.Conv2d(width, width, 3, padding=1, padding_mode="reflect"),
        lambda: nn.ConvTranspose2d(width, width, 3, padding=1),
        lambda: nn.Linear(width, width, bias=flag),
        lambda: nn.BatchNorm2d(width, affine=flag).train(rng.random() < 0.5),
        lambda: nn.GroupNorm(1, width, affine=flag),
        lambda: nn.LayerNorm(width, elementwise_affine=flag),
        lambda: nn.InstanceNorm2d(width, affine=flag),
        lambda: nn.Sequential(nn.AdaptiveAvgPool2d(1 + flag), nn.Upsample((width, width))),
        lambda: nn.Sequential(nn.MaxPool2d(2), nn.Upsample((width, width), mode="bilinear")),
        lambda: rng.choice([nn.GELU(), nn.ReLU(), nn.Softmax(1), nn.Dropout(), nn.Identity(), nn.PReLU()]),
        lambda: Calls(lambda x: F.silu(x * 2, inplace=True)),
        lambda: Calls(lambda x: x @ x.transpose(2, 3)),
        lambda: Calls(lambda x: torch.linalg.matmul(x, torch.concat([x]).clip(0).multiply(2))),
        lambda: Calls(lambda x: torch.cat(x.chunk(2, 1)[::-1], 1)[:, :].contiguous().clone()),
        lambda: Calls(lambda x: torch.bmm(x[0], x[0]).expand_as(x) - torch.addmm(x[0, 0], x[0, 0], x[0, 1])),
        lambda: Calls(lambda x: torch.einsum("nct,ncp->ntp", x[0], x[0]) + x),
    ]
    made.append(rng.choice(leaves)())
    return made[-1]


@pytest.mark.parametrize("seed", range(30))
def test_random_models(seed):
    rng = random.Random(seed)
    width = rng.choice([2, 3, 12])
    model = nn.Sequential(random_model(rng, width, 3, []), nn.Linear(width, 1))
    model = nn.DataParallel(model) if seed % 5 == 0 else model
    arguments = model, ones(2, width, width, width), rng.choice(["owner", "caller"]), rng.randint(0, 5)
    assert results(ours, *arguments) == results(theirs, *arguments)


@pytest.mark.parametrize("seed", range(10))
def test_fvcores_own_handles_work_unchanged(seed):
    def pooling(inputs, outputs):
        kernel = [side.toIValue() for side in inputs[1].node().inputs()]
        return Counter(pool=kernel[0] * kernel[1] * get_shape(outputs[0])[1] / 4)

    model, x = random_model(random.Random(seed), 3, 4, []), ones(2, 3, 3, 3)
    handles = FVCORES_HANDLES | dict.fromkeys(["aten::add", "aten::relu"], elementwise_flop_counter(1, 2))
    handles |= {"aten::max_pool2d": pooling, "aten::gelu": None}
    model = nn.Sequential(model, nn.Linear(3, 1))
    assert results(ours, model, x, handles=handles) == results(theirs, model, x, handles=handles)


@pytest.mark.parametrize("count", [7, 2.5, 100, 101, 10**5, 10**5 + 1, 123456789, 3 * 10**12, 10**18])
def test_every_size_prints_alike(count):
    model = nn.Sequential(nn.Sequential(nn.Tanh(), nn.Sigmoid(), nn.Linear(1, 1)))
    handles = {"aten::tanh": lambda *_: count, "aten::sigmoid": lambda *_: 11}
    assert results(ours, model, ones(1), handles=handles) == results(theirs, model, ones(1), handles=handles)


class Gram(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x @ x.T)


@pytest.mark.parametrize(
    ("model", "shape", "wrong", "right"),
    [
        (Calls(lambda x: F.scaled_dot_product_attention(x, x, x)), (1, 2, 5, 8), 0, 2 * 2 * 5 * 5 * 8),
        (nn.LSTM(6, 9), (7, 3, 6), 0, 21 * 4 * 9 * (6 + 9)),
        (nn.Conv1d(2, 4, 3, padding="same"), (1, 2, 10), 0, 10 * 2 * 4 * 3),
        (Calls(lambda x: x @ ones(5, 7, 3)), (6, 7), 126, 5 * 6 * 7 * 3),
        (Calls(lambda x: torch.baddbmm(x, x, x)), (2, 3, 3), 0, 2 * 3 * 3 * 3),
        (Calls(lambda x: torch.einsum("ij,kj->ik", x, x)), (111, 7), 86250, 111 * 111 * 7),
        (Calls(lambda x: torch.einsum("i,j->ij", x, x)), (10,), 50, 10 * 10),
        (Calls(Gram.apply), (3, 5), 0, 3 * 3 * 5),
        (Calls(lambda x: (x @ x.T, x + 1)[1]), (3, 5), 0, 3 * 3 * 5),
        (nn.AdaptiveAvgPool1d(2), (3, 8), 0, 3 * 8),
    ],
)
def test_the_differences_that_the_manual_lists(model, shape, wrong, right):
    assert [counter.FlopCountAnalysis(model, ones(shape)).total() for counter in (theirs, ours)] == [
        wrong,
        right,
    ]


def attention(inputs, outputs):
    (batch, heads, queries, width), keys = get_shape(inputs[0]), get_shape(inputs[1])[2]
    return 2 * batch * heads * queries * keys * width


IMAGE, VIDEO = (1, 3, 224, 224), (1, 3, 4, 56, 56)
# The tracer turns arithmetic on sizes into operators, which fvcore then lists as unsupported.
ON_SIZES = {"aten::mul", "aten::div", "aten::rsub", "aten::pow"}


@pytest.mark.parametrize(
    ("name", "shape", "missed"),
    [
        ("resnet50", IMAGE, 0),
        ("regnet_y_400mf", IMAGE, 0),
        ("convnext_tiny", IMAGE, 0),
        ("vit_b_16", IMAGE, 12 * 2 * 197 * 197 * 768),
        ("swin_t", IMAGE, 0),
        ("r2plus1d_18", VIDEO, 0),
    ],
)
def test_torchvision(name, shape, missed):
    model, x = pytest.importorskip("torchvision").models.get_model(name).eval(), ones(shape)
    sdpa = "aten::scaled_dot_product_attention"
    mended = {"handles": {sdpa: attention}, "activation_handles": {sdpa: elementwise_flop_counter(0, 1)}}
    found, expected = results(ours, model, x), results(theirs, model, x, **mended)
    for key in ("unsupported flops", "unsupported activations"):
        listed, listed_by_fvcore = found.pop(key)[""], expected.pop(key)[""]
        assert not listed - listed_by_fvcore
        assert (listed_by_fvcore - listed).keys() <= (ON_SIZES if name in ("vit_b_16", "swin_t") else set())
    assert found == expected
    assert sum(found["flops"][0][1].values()) - theirs.FlopCountAnalysis(model, x).total() == missed
