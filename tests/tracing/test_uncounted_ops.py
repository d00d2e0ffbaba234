"""A report says what its count leaves out."""

from math import prod

import pytest
import torch
from torch import ones
from torch.utils.flop_counter import register_flop_formula

import torch_ext

from .jobs import Calls
from .settings import SETTINGS, analyzed


def custom_op(name):
    schema = "(Tensor a, Tensor b) -> Tensor"
    op = torch.library.custom_op(f"counting_tests::{name}", torch.mm, mutates_args=(), schema=schema)
    op.register_fake(torch.mm)
    return op


UNKNOWN, KNOWN = custom_op("unknown"), custom_op("known")
register_flop_formula(torch.ops.counting_tests.known)(lambda a, b, out_shape: 2 * a[1] * prod(out_shape))


@pytest.mark.parametrize("setting", SETTINGS)
def test_a_custom_op_is_counted_by_its_formula_or_flagged(setting):
    with SETTINGS[setting](), pytest.warns(UserWarning, match="may be heavy: counting_tests::unknown x2"):
        report = analyzed(lambda: [op(ones(3, 4), ones(4, 2)).tanh() for op in (KNOWN, UNKNOWN, UNKNOWN)])
    assert (report.flops, report.unsupported_ops) == (24, {"aten::tanh": 3, "counting_tests::unknown": 2})
    assert str(report).splitlines()[-2:] == [
        "Counted as 0 FLOPs: aten::tanh x3",
        "Warning: the count leaves out ops that may be heavy: counting_tests::unknown x2. "
        "Give them a formula with torch.utils.flop_counter.register_flop_formula",
    ]


@pytest.mark.parametrize(
    "function",
    [
        torch.fft.fft,
        torch.linalg.inv,
        lambda x: torch.cdist(x, x),
    ],
)
def test_heavy_ops_of_torch_without_a_formula_are_flagged(function):
    with pytest.warns(UserWarning, match="may be heavy"):
        assert torch_ext.analyze(Calls(function), torch.eye(4)).flops == 0


def test_only_arithmetic_is_printed():
    report = analyzed(lambda: torch.empty_like(x := ones(2)).expand_as(x).clone().lgamma().softmax(0))
    assert list(report.unsupported_ops) == [
        "aten::clone",
        "aten::empty_like",
        "aten::lgamma",
        "aten::softmax",
    ]
    assert str(report).endswith("Counted as 0 FLOPs: aten::lgamma, aten::softmax")
