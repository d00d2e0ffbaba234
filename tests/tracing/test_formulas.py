"""analyze counts each kind of op exactly, in every grad mode and on real, meta and fake tensors."""

from math import prod

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn, ones
from torch.ao import quantization
from torch.ao.nn import quantized
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention
from torch.nn.utils.rnn import pack_sequence

import torch_ext
from torch_ext._costs.counter import op_families
from torch_ext._costs.counter.counter import OpCounter

from .jobs import Calls
from .settings import SETTINGS, analyzed

pytestmark = pytest.mark.filterwarnings("ignore", "error:myext")
aten, sdpa = torch.ops.aten, F.scaled_dot_product_attention


def heads(query_heads=4, key_heads=4, value_width=8):
    return ones(2, query_heads, 5, 8), ones(2, key_heads, 7, 8), ones(2, key_heads, 7, value_width)


def with_kernel(kernel, function):
    with sdpa_kernel(kernel):
        return function()


def self_attention(layer, x, **options):
    return layer.eval()(x, x, x, **options)


def encoder_layer():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()


def half(*shape):
    return ones(shape, dtype=torch.bfloat16)


def offsets(*ends):
    return torch.tensor(ends, dtype=torch.int32)


def scaled_mm():
    left, right = (ones(shape).to(torch.float8_e4m3fn) for shape in ((16, 32), (48, 32)))
    return torch._scaled_mm(left, right.T, ones(()), ones(()), out_dtype=torch.float32)


def jagged(*shape, layout=torch.jagged):
    return torch.nested.nested_tensor([ones(3, *shape), ones(5, *shape)], layout=layout)


ATTENTION = 2 * 4 * 5 * 7 * (8 + 8)
SELF_ATTENTION = 4 * 10 * 8 * 8 + 2 * 2 * 5 * 5 * 8
ENCODER_LAYER = SELF_ATTENTION + 2 * 10 * 8 * 16 + 2 * 5 * 10 * 8
ANYWHERE = {
    "broadcast_matmul": (lambda: ones(3, 4) @ ones(5, 4, 2), 120),
    "both_broadcast": (lambda: ones(2, 1, 3, 4) @ ones(5, 4, 2), 240),
    "matrix_vector": (lambda: ones(6, 9) @ ones(9), 54),
    "vector_batch": (lambda: ones(9) @ ones(2, 9, 6), 108),
    "dot": (lambda: ones(9) @ ones(9), 9),
    "empty_matmul": (lambda: ones(0, 4) @ ones(4, 2), 0),
    "into_out": (lambda: torch.mm(ones(3, 4), ones(4, 2), out=ones(3, 2)), 24),
    "baddbmm": (lambda: torch.baddbmm(ones(1), ones(5, 3, 4), ones(5, 4, 2)), 120),
    "in_place": (lambda: ones(5, 3, 2).baddbmm_(ones(5, 3, 4), ones(5, 4, 2)), 120),
    "addbmm": (lambda: torch.addbmm(ones(1), ones(5, 3, 4), ones(5, 4, 2)), 120),
    "addmv": (lambda: torch.addmv(ones(6), ones(6, 9), ones(9)), 54),
    "addr": (lambda: torch.addr(ones(1), ones(6), ones(9)), 54),
    "linear_of_a_vector": (lambda: nn.Linear(9, 6)(ones(9)), 54),
    "bilinear": (lambda: nn.Bilinear(3, 4, 5)(ones(2, 3), ones(2, 4)), 2 * 5 * (3 * 4 + 4)),
    "tensordot": (lambda: torch.tensordot(ones(3, 4, 5), ones(4, 5, 6)), 360),
    "long_einsum": (lambda: torch.einsum("bik,bkj->bij", ones(7, 11, 13), ones(7, 13, 17)), 17017),
    "einsum_of_three": (lambda: torch.einsum("ij,jk,kl", ones(2, 3), ones(3, 4), ones(4, 5)), 24 + 40),
    "vmap": (lambda: torch.vmap(torch.mv)(ones(5, 3, 4), ones(5, 4)), 60),
    "grouped_convolution": (lambda: nn.Conv2d(4, 6, 3, 2, groups=2)(ones(2, 4, 9, 9)), 2 * 16 * 6 * 2 * 9),
    "unbatched_convolution": (lambda: nn.Conv1d(4, 6, 3, padding="same")(ones(4, 9)), 9 * 6 * 4 * 3),
    "transposed_convolution": (
        lambda: nn.ConvTranspose3d(4, 6, 2, 2, groups=2)(ones(1, 4, 3, 3, 3)),
        27 * 4 * 3 * 8,
    ),
    "attention": (lambda: sdpa(*heads()), ATTENTION),
    "math_attention": (lambda: with_kernel(SDPBackend.MATH, lambda: sdpa(*heads())), ATTENTION),
    "causal_attention": (lambda: sdpa(*heads(), is_causal=True), ATTENTION),
    "masked_attention": (lambda: sdpa(*heads(), ones(5, 7).tril().bool()), ATTENTION),
    "attention_with_dropout": (lambda: sdpa(*heads(), dropout_p=0.5), ATTENTION),
    "grouped_queries": (lambda: sdpa(*heads(key_heads=2), enable_gqa=True), ATTENTION),
    "one_key_head": (lambda: sdpa(*heads(key_heads=1)), ATTENTION),
    "narrow_values": (lambda: sdpa(*heads(value_width=4)), ATTENTION * 3 // 4),
    "attention_without_heads": (lambda: sdpa(*(each[0] for each in heads())), ATTENTION // 2),
    "flex_attention": (lambda: flex_attention(*heads(key_heads=2), enable_gqa=True), ATTENTION),
    "flex_with_gradients": (lambda: flex_attention(*(x.requires_grad_() for x in heads())), ATTENTION),
    "multi_head": (
        lambda: self_attention(nn.MultiheadAttention(8, 2, batch_first=True), ones(2, 5, 8)),
        SELF_ATTENTION,
    ),
    "multi_head_without_weights": (
        lambda: self_attention(nn.MultiheadAttention(8, 2), ones(5, 2, 8), need_weights=False),
        SELF_ATTENTION,
    ),
    "cross_attention": (
        lambda: nn.MultiheadAttention(8, 2, kdim=3, vdim=4)(ones(5, 8), ones(7, 3), ones(7, 4)),
        2 * 5 * 8 * 8 + 7 * (3 + 4) * 8 + 2 * 5 * 7 * 8,
    ),
    "encoder_layer": (lambda: encoder_layer()(ones(2, 5, 8)), ENCODER_LAYER),
    "rnn": (lambda: nn.RNN(3, 4)(ones(5, 2, 3)), 10 * 4 * (3 + 4)),
    "gru": (lambda: nn.GRU(3, 4, 2)(ones(5, 2, 3)), 10 * 12 * (3 + 4 + 4 + 4)),
    "lstm": (lambda: nn.LSTM(3, 4, 2, bidirectional=True)(ones(5, 2, 3)), 2 * 10 * 16 * (3 + 4 + 8 + 4)),
    "lstm_without_bias": (lambda: nn.LSTM(3, 4, bias=False, batch_first=True)(ones(2, 5, 3)), 10 * 16 * 7),
    "projected_lstm": (lambda: nn.LSTM(3, 4, proj_size=2)(ones(5, 2, 3)), 10 * (16 * (3 + 2) + 4 * 2)),
    "lstm_cell": (lambda: nn.LSTMCell(3, 4)(ones(2, 3)), 2 * 16 * 7),
    "grouped_rows": (lambda: F.grouped_mm(half(16, 8), half(2, 8, 24), offs=offsets(8, 16)), 16 * 8 * 24),
    "grouped_float32": (lambda: F.grouped_mm(ones(16, 8), ones(2, 8, 24), offs=offsets(8, 16)), 16 * 8 * 24),
    "grouped_columns": (lambda: F.grouped_mm(half(2, 16, 8), half(8, 24), offs=offsets(8, 24)), 16 * 8 * 24),
    "grouped_sums": (lambda: F.grouped_mm(half(8, 16), half(16, 24), offs=offsets(8, 16)), 8 * 16 * 24),
    "grouped_batch": (lambda: F.grouped_mm(half(2, 16, 8), half(2, 8, 24)), 2 * 16 * 8 * 24),
    "scaled_mm": (scaled_mm, 16 * 32 * 48),
    "int_mm": (lambda: torch._int_mm(ones(32, 8).char(), ones(8, 16).char()), 32 * 8 * 16),
    "int8_weights": (lambda: torch._weight_int8pack_mm(half(3, 32), ones(8, 32).char(), half(8)), 3 * 32 * 8),
    "global_pooling": (lambda: F.adaptive_avg_pool2d(ones(2, 3, 4, 5), 1), 120),
    "global_pooling_of_a_sequence": (lambda: F.adaptive_avg_pool1d(ones(2, 3, 4), 1), 24),
    "plain_mean": (lambda: ones(2, 3, 4, 5).mean((-1, -2), keepdim=True), 0),
    "exact_nearest": (lambda: F.interpolate(ones(1, 2, 3, 3), (4, 5), mode="nearest-exact"), 40),
    "vecdot": (lambda: torch.linalg.vecdot(ones(6, 7), ones(3, 1, 7)), 3 * 6 * 7),
    "vecdot_of_vectors": (lambda: torch.linalg.vecdot(ones(7), ones(7)), 7),
    "outer": (lambda: torch.outer(ones(6), ones(7)), 42),
    "inner": (lambda: torch.inner(ones(2, 7), ones(3, 7)), 42),
    "kron": (lambda: torch.kron(ones(2, 3), ones(1, 7)), 42),
    "full_contraction": (lambda: torch.tensordot(ones(7, 6).T, ones(6, 7)), 42),
    "multi_dot": (lambda: torch.linalg.multi_dot([ones(2, 3), ones(3, 4), ones(4, 5)]), 24 + 40),
}
ON_REAL_TENSORS = {
    "unused_result": (lambda: [ones(3, 4) @ ones(4, 2), ones(1)][1], 24),
    "read_by_item": (lambda: ones(1) * (ones(3, 4) @ ones(4, 2)).sum().item(), 24),
    "autocast": (lambda: torch.autocast("cpu")(lambda: sdpa(*heads()) @ ones(8, 1))(), ATTENTION + 320),
    "flash_attention": (lambda: with_kernel(SDPBackend.FLASH_ATTENTION, lambda: sdpa(*heads())), ATTENTION),
    "flex_with_a_mask": (
        lambda: flex_attention(
            *heads(),
            score_mod=lambda score, b, h, q, k: score + ones(4)[h],
            block_mask=create_block_mask(lambda b, h, q, k: q >= k, None, None, 5, 7, device="cpu"),
        ),
        ATTENTION,
    ),
    "compiled_flex": (lambda: torch.compile(flex_attention, fullgraph=True)(*heads()), ATTENTION),
    "packed_sequences": (lambda: nn.LSTM(3, 4)(pack_sequence([ones(5, 3), ones(2, 3)])), 7 * 16 * 7),
    "rows_past_the_last_group": (lambda: F.grouped_mm(half(16, 8), half(2, 8, 8), offs=offsets(3, 8)), 512),
    "time_first_convolution": (lambda: F.conv_tbc(ones(9, 2, 4), ones(3, 4, 6), ones(6)), 7 * 2 * 72),
    "dilated_kernel": (
        lambda: aten.slow_conv_dilated2d(ones(2, 4, 5, 5), ones(6, 4, 3, 3), [3, 3]),
        2 * 9 * 216,
    ),
    "transposed_kernel": (
        lambda: aten.slow_conv_transpose2d(ones(2, 4, 5, 5), ones(4, 6, 3, 3), [3, 3]),
        2 * 25 * 216,
    ),
    "sampled": (lambda: torch.sparse.sampled_addmm(torch.eye(6).to_sparse_csr(), ones(6, 5), ones(5, 6)), 30),
    "sparse_result": (lambda: torch.smm(torch.eye(6).to_sparse(), ones(6, 5)), 30),
    "sparse_left": (lambda: torch.sparse.mm(torch.eye(6).to_sparse(), ones(6, 5)), 30),
    "sparse_right": (lambda: ones(5, 6) @ torch.eye(6).to_sparse_csr(), 30),
    "both_sparse": (lambda: ones(3, 3).tril().to_sparse() @ ones(3, 3).triu().to_sparse(), 9 + 4 + 1),
    "nested_linear": (lambda: nn.Linear(4, 6)(jagged(4, layout=torch.strided)), 8 * 4 * 6),
    "jagged_linear": (lambda: nn.Linear(4, 6)(jagged(4)), 8 * 4 * 6),
    "jagged_attention": (lambda: sdpa(*[jagged(2, 8).transpose(1, 2)] * 3), 2 * (9 + 25) * 16),
}


@pytest.mark.parametrize(
    ("name", "setting"),
    [(name, setting) for name in ANYWHERE for setting in SETTINGS]
    + [(name, setting) for name in ON_REAL_TENSORS for setting in ("grad", "inference")],
)
def test_closed_form(name, setting):
    function, expected = (ANYWHERE | ON_REAL_TENSORS)[name]
    with SETTINGS[setting]():
        assert analyzed(function).flops == expected


def test_attention_with_a_bias_object():
    bias = causal_lower_right(5, 7)
    assert analyzed(lambda: sdpa(*heads(), bias)).flops == ATTENTION


@pytest.mark.parametrize("setting", ["grad", "no_grad", "inference"])
def test_fast_paths_and_padding_do_not_change_an_encoders_rows(setting):
    model, padding = (
        nn.TransformerEncoder(encoder_layer(), 2).eval(),
        torch.arange(5) >= torch.tensor([[3], [5]]),
    )
    with SETTINGS[setting]():
        report = torch_ext.analyze(model, ones(2, 5, 8), kwargs={"src_key_padding_mask": padding})
    assert (report.flops, report.flops_by_module["layers.1.self_attn"]) == (2 * ENCODER_LAYER, SELF_ATTENTION)
    assert model.use_nested_tensor


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from(["lo", "ro", "lr", "lro"]), st.integers(1, 3)), max_size=5))
def test_an_einsum_costs_the_product_of_its_sizes(indices):
    """Each index is in the left operand, the right one or the output, and in two of them at least."""

    def term(part):
        return "".join("abcde"[i] for i, (parts, _) in enumerate(indices) if part in parts)

    left, right = (ones([size for parts, size in indices if part in parts]) for part in "lr")
    report = analyzed(lambda: torch.einsum(f"{term('l')},{term('r')}->{term('o')}", left, right))
    assert report.flops == prod(size for _, size in indices)


def test_the_gpus_kernels_on_meta_tensors():
    with torch.device("meta"):
        query, key, value = (each.half() for each in heads(key_heads=2))
        length_first = [each.transpose(1, 2) for each in (query, key, value)]
        packed, ends = ones(10, 4, 8).half(), torch.empty(3, dtype=torch.int32)
        compressed = half(32, 36).half()
        lstm, state = [each.detach() for each in nn.LSTM(3, 4).parameters()], ones(1, 2, 4)
    options = (2, 4, 0, 1, False, 0.0, False, False, [], None)
    for function, expected in [
        (lambda: aten._scaled_dot_product_flash_attention(query, key, value), ATTENTION),
        (lambda: aten._scaled_dot_product_efficient_attention(query, key, value, None, False), ATTENTION),
        (lambda: aten._scaled_dot_product_cudnn_attention(query, key, value, None, False), ATTENTION),
        (
            lambda: aten._flash_attention_forward(*length_first, None, None, 5, 7, 0.0, False, False),
            ATTENTION,
        ),
        (lambda: aten._efficient_attention_forward(*length_first, *[None] * 5, 0.0, 0), ATTENTION),
        (lambda: aten._flash_attention_forward(*[packed] * 3, ends, ends, 5, 5, 0.0, False, False), 3200),
        (lambda: aten._cudnn_rnn(state.new_ones(5, 2, 3), lstm, 4, None, state, state, *options), 1120),
        (lambda: aten._cslt_sparse_mm(compressed, query.new_ones(64, 16)), 32 * 64 // 2 * 16),
        (lambda: torch.bmm(query[0], key.new_ones(4, 8, 3), out_dtype=torch.float32), 480),
    ]:
        assert analyzed(function).flops == expected


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(3, 4), (5, 2, 3)),
        (nn.LSTM(3, 4, 2, bidirectional=True), (5, 2, 3)),
        (nn.GRU(3, 4, 2), (5, 2, 3)),
        (nn.LSTMCell(3, 4), (2, 3)),
        (nn.RNNCell(3, 4), (2, 3)),
    ],
)
def test_dynamic_quantization_keeps_the_count(layer, shape):
    model = nn.Sequential(layer)
    small = quantization.quantize_dynamic(model, {type(layer)})
    assert type(small[0]) is not type(layer)
    assert torch_ext.analyze(small, ones(shape)).flops == torch_ext.analyze(model, ones(shape)).flops > 0


@pytest.mark.parametrize(
    ("kind", "sizes", "shape"),
    [
        ("Linear", (3, 4), (2, 3)),
        ("Conv1d", (4, 6, 3), (2, 4, 9)),
        ("Conv2d", (4, 6, 3, 2, 0, 1, 2), (2, 4, 9, 9)),
        ("ConvTranspose2d", (4, 6, 3, 2), (2, 4, 5, 5)),
        ("BatchNorm2d", (4,), (2, 4, 5, 5)),
        ("BatchNorm3d", (4,), (2, 4, 5, 5, 5)),
    ],
)
def test_static_quantization_keeps_the_count(kind, sizes, shape):
    small = torch_ext.analyze(
        getattr(quantized, kind)(*sizes), torch.quantize_per_tensor(ones(shape), 1.0, 0, torch.quint8)
    )
    assert small.flops == torch_ext.analyze(getattr(nn, kind)(*sizes).eval(), ones(shape)).flops > 0


@pytest.mark.parametrize(
    "layer", [nn.LayerNorm(5), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4, affine=True), nn.InstanceNorm2d(4)]
)
def test_quantized_norms_keep_the_count(layer):
    layer.activation_post_process = quantization.MinMaxObserver()
    small = getattr(quantized, type(layer).__name__).from_float(layer)
    x = ones(2, 4, 5, 5)
    report = torch_ext.analyze(small, torch.quantize_per_tensor(x, 1.0, 0, torch.quint8))
    assert report.flops_by_operator == torch_ext.analyze(layer, x).flops_by_operator != {}


@pytest.mark.parametrize(
    ("make", "shape", "ratio"),
    [
        (lambda: nn.Linear(4, 6), (2, 4), 2),
        (lambda: nn.Conv2d(4, 6, 3, groups=2), (2, 4, 9, 9), 2),
        (lambda: nn.ConvTranspose2d(4, 6, 3, 2, groups=2), (2, 4, 9, 9), 2),
        (lambda: Calls(lambda x: sdpa(x, x, x)), (2, 4, 5, 8), 2.5),
        (lambda: Calls(lambda x: nn.LSTM(3, 3)(x, (x[:1], x[:1]))[0]), (5, 2, 3), 2),
    ],
)
@pytest.mark.parametrize("setting", ["grad", "fake"])
def test_the_counter_serves_a_backward_pass(make, shape, ratio, setting):
    def products(function):
        costs = []
        with OpCounter(lambda name, cost: costs.append(cost)):
            result = function()
        return result, sum(cost.products for cost in costs if cost)

    with SETTINGS[setting]():
        model, x = make(), ones(shape, requires_grad=True)
        loss, forward = products(lambda: F.layer_norm(y := model(x), y.shape).sum())
        assert products(loss.backward)[1] == ratio * forward > 0


@pytest.mark.skipif(torch.__version__ < "2.13", reason="some of the ops are newer")
def test_every_op_that_has_a_formula_exists():
    known = {name.partition(".")[0] for name in torch._C._dispatch_get_all_op_names()}
    families = [each for name, each in vars(op_families).items() if isinstance(each, frozenset)]
    names = {name for family in families for name in family if "::" in name and "higher_order" not in name}
    assert {name for name in names - known if not name.startswith(("mkl", "onednn"))} == set()
