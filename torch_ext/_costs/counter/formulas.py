"""The multiply-adds of the ops that torch.utils.flop_counter lacks or misreads.

A formula gets the op's arguments by their place and by their name in its schema. It returns None to leave the
call to torch's formula.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

import torch
from torch import Tensor

from torch_ext._compat.tensors import has_values
from torch_ext._costs.counter import op_families as ops
from torch_ext._graphs.calls.callers import frames


@dataclass(frozen=True)
class OpCall:
    args: Sequence[Any]
    named: dict[str, Any]
    output: Any  # The first, if there are several.
    operator: str  # What the program called, of which this op may be a part. Empty if that is not known.


Formula = Callable[[OpCall], int | None]

_SPARSE = (torch.sparse_coo, torch.sparse_csr, torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc)


def _samples(*tensors: Tensor) -> Iterator[Sequence[Tensor]]:
    """Nested tensors piece by piece, since only the pieces have shapes."""
    if any(tensor.is_nested for tensor in tensors):
        yield from zip(*(tensor.unbind() for tensor in tensors), strict=True)
    else:
        yield tensors


def _rows(tensor: Tensor) -> int:
    return sum(prod(sample.shape[:-1]) for (sample,) in _samples(tensor))


def _stored(sparse: Tensor) -> int:
    return (sparse.coalesce() if sparse.is_sparse else sparse).values().numel()


def _values_per_element(tensor: Tensor) -> int:
    return 2 if tensor.dtype == torch.float4_e2m1fn_x2 else 1


def _sparse_product(left: Tensor, right: Tensor) -> int:
    """Each element of a column on the left meets each element of that row on the right."""
    columns, rows = (each.to_sparse().coalesce().indices()[dim] for each, dim in ((left, 1), (right, 0)))
    return int(rows.bincount(minlength=len(right))[columns].sum())


def _product(left: Tensor, right: Any, output: Tensor) -> int:
    if left.layout in _SPARSE and right.layout in _SPARSE:
        return _sparse_product(left, right)
    if left.layout in _SPARSE:
        return _stored(left) * (right.size(-1) if right.dim() > 1 else 1)
    if isinstance(right, Tensor) and right.layout in _SPARSE:
        return _stored(right) * left.size(-2)
    return sum(out.numel() * a.size(-1) for a, out in _samples(left, output)) * _values_per_element(left)


def _grouped_matmul(call: OpCall) -> int:
    """`offs` splits the one dimension that the groups share. What lies past its end is not computed."""
    left, right = call.args[:2]
    rows, inner, columns = left.size(-2), left.size(-1), right.size(-1)
    sizes = {
        (2, 3): (rows, inner * columns),
        (3, 2): (columns, rows * inner),
        (2, 2): (inner, rows * columns),
    }
    length, each = sizes.get((left.dim(), right.dim()), (len(left), rows * inner * columns))
    offsets = call.named["offs"]
    if offsets is not None and has_values(offsets) and offsets.numel():
        length = min(length, int(offsets[-1]))
    return length * each * _values_per_element(left)


def _trilinear(call: OpCall) -> int:
    """The first two operands are contracted, and their product with the third."""
    sizes: dict[int, int] = {}
    spans = []
    for tensor, expanded in zip(call.args[:3], call.args[3:6], strict=True):
        dims = [dim for dim in range(tensor.dim() + len(expanded)) if dim not in expanded]
        sizes.update(zip(dims, tensor.shape, strict=True))
        spans.append(set(dims))
    first = spans[0] | spans[1]
    second = (first - set(call.named["sumdim"])) | spans[2]
    return sum(prod(sizes[dim] for dim in dims) for dims in (first, second))


def _half_sparse_product(call: OpCall) -> int:
    dense = call.named["dense_B" if "dense_B" in call.named else "mat2"]
    return call.output.numel() * len(dense) // 2


def _product_by_element(call: OpCall) -> int | None:
    if call.operator:
        is_part = call.operator in ops.PRODUCTS_BY_ELEMENT
    else:  # Of those operators, only einsum shows on the Python stack.
        is_part = any(frame.f_code is torch.einsum.__code__ for frame in frames())
    return call.output.numel() if is_part else None


def _convolution(positions: Tensor, weight: Tensor) -> int:
    """Every weight is used once per position: of the output, or of the input if it is transposed."""
    return len(positions) * prod(positions.shape[2:]) * weight.numel()


def _weight(call: OpCall) -> Tensor:
    return next(call.named[name] for name in ("weight", "W", "qw") if name in call.named)


def _convolution_backward(call: OpCall) -> int:
    """torch's formula forgets the groups in the gradient of the weight."""
    output_gradient, input, weight = call.args[:3]
    forward = _convolution(input if call.named["transposed"] else output_gradient, weight)
    return forward * sum(call.named["output_mask"][:2])


def _quantized_convolution(call: OpCall) -> int:
    packed: Any = next(arg for arg in call.args if isinstance(arg, torch.ScriptObject))
    return _convolution(call.args[0] if packed.transpose() else call.output, packed.weight())


def _attention(*, length_dim: int, backward: bool) -> Formula:
    """Each query meets every key, whatever the mask, and however many heads or samples share the keys."""
    # Backward computes the scores again, and then two gradients for each of the two products.
    score_products, value_products = (3, 2) if backward else (1, 1)

    def formula(call: OpCall) -> int | None:
        named = call.named
        if length_dim == -3 and named.get("cum_seq_q", named.get("cu_seqlens_q")) is not None:
            return None
        return sum(
            _rows(query)
            * key.size(length_dim)
            * (score_products * key.size(-1) + value_products * value.size(-1))
            for query, key, value in _samples(named["query"], named["key"], named["value"])
        )

    return formula


def _multi_head_attention(query: Tensor, key: Tensor) -> int:
    width = query.size(-1)
    scores = sum(_rows(queries) * keys.size(-2) for queries, keys in _samples(query, key))
    return 2 * (_rows(query) + _rows(key)) * width * width + 2 * scores * width


def _encoder_layer(call: OpCall) -> int:
    tokens = call.args[0]
    return _multi_head_attention(tokens, tokens) + 2 * _rows(tokens) * call.named["ffn_weight_1"].numel()


def _recurrent(input: Tensor, weights: Iterable[Tensor]) -> int:
    return _rows(input) * sum(weight.numel() for weight in weights if weight.dim() == 2)


def _recurrent_stack(call: OpCall) -> int:
    return _recurrent(call.args[0], call.named.get("weight") or call.named["params"])


def _quantized_recurrent(gates: int) -> Formula:
    """The weights are packed, so their sizes come from the input and the output."""

    def formula(call: OpCall) -> int:
        input, width = call.args[0], call.output.size(-1)
        hidden = width // 2 if call.named.get("bidirectional") else width
        inputs_of_layers = [input.size(-1)] + [width] * (call.named.get("num_layers", 1) - 1)
        return _rows(input) * sum(gates * width * (size + hidden) for size in inputs_of_layers)

    return formula


def _norm(call: OpCall, *, statistics: bool = True) -> int:
    """fvcore's convention per element: 3 for the statistics, 1 to apply them, and 1 for a weight."""
    return call.args[0].numel() * (3 * statistics + 1 + (call.named["weight"] is not None))


def _batch_norm(call: OpCall) -> int:
    return _norm(call, statistics=call.named.get("training") or call.operator == "aten::instance_norm")


def _global_pool(call: OpCall) -> int | None:
    """Adaptive pooling to one pixel arrives as a mean."""
    return call.args[0].numel() if call.operator in ops.ADAPTIVE_POOLS else None


def _by_name(formulas: dict[frozenset[str], Formula]) -> dict[str, Formula]:
    return {name: formula for family, formula in formulas.items() for name in family}


PRODUCTS = _by_name(
    {
        ops.MATMULS: lambda call: _product(call.args[0], call.args[1], call.output),
        ops.ADDED_MATMULS: lambda call: _product(call.args[1], call.args[2], call.output),
        ops.SUMMED_MATMULS: lambda call: call.args[1].numel() * call.output.size(-1),
        ops.SAMPLED_MATMULS: lambda call: _stored(call.output) * call.args[1].size(-1),
        ops.HALF_SPARSE_MATMULS: _half_sparse_product,
        ops.HALF_SPARSE_LINEARS: lambda call: call.output.numel() * call.args[0].size(-1) // 2,
        ops.OUTER_PRODUCTS: lambda call: call.output.numel(),
        ops.MATMUL_LISTS: lambda call: sum(a.numel() * b.size(-1) for a, b in zip(*call.args, strict=True)),
        ops.GROUPED_MATMULS: _grouped_matmul,
        ops.TRILINEAR: _trilinear,
        frozenset({"aten::mul"}): _product_by_element,
        ops.CONVOLUTIONS: lambda call: _convolution(call.output, _weight(call)),
        ops.TRANSPOSED_CONVOLUTIONS: lambda call: _convolution(call.args[0], _weight(call)),
        ops.TIME_FIRST_CONVOLUTIONS: lambda call: _rows(call.output) * call.args[1].numel(),
        ops.CONVOLUTION_BACKWARDS: _convolution_backward,
        ops.QUANTIZED_CONVOLUTIONS: _quantized_convolution,
        ops.ATTENTIONS: _attention(length_dim=-2, backward=False),
        ops.ATTENTION_BACKWARDS: _attention(length_dim=-2, backward=True),
        ops.LENGTH_FIRST_ATTENTIONS: _attention(length_dim=-3, backward=False),
        ops.LENGTH_FIRST_ATTENTION_BACKWARDS: _attention(length_dim=-3, backward=True),
        ops.MULTI_HEAD_ATTENTIONS: lambda call: _multi_head_attention(*call.args[:2]),
        ops.ENCODER_LAYERS: _encoder_layer,
        ops.RECURRENT_LAYERS: lambda call: _recurrent(call.args[0], call.args[1:3]),
        ops.RECURRENT_LAYER_BACKWARDS: lambda call: 2 * _recurrent(call.args[0], call.args[1:3]),
        ops.RECURRENT_STACKS: _recurrent_stack,
        ops.RECURRENT_STACK_BACKWARDS: lambda call: (
            (1 + call.named["output_mask"][3]) * _recurrent_stack(call)
        ),
        ops.QUANTIZED_LSTMS: _quantized_recurrent(gates=4),
        ops.QUANTIZED_GRUS: _quantized_recurrent(gates=3),
        ops.QUANTIZED_RNNS: _quantized_recurrent(gates=1),
    }
)
"""Matrix products, convolutions and attention: what MFU counts."""

PER_ELEMENT = _by_name(
    {
        ops.NORMS: _norm,
        ops.BATCH_NORMS: _batch_norm,
        ops.BATCH_STATISTICS: lambda call: 3 * call.args[0].numel(),
        ops.ENCODER_LAYERS: lambda call: 2 * 5 * call.args[0].numel(),
        ops.ADAPTIVE_POOLS: lambda call: call.args[0].numel(),
        frozenset({"aten::mean"}): _global_pool,
        ops.NEAREST_RESAMPLINGS: lambda call: call.output.numel(),
        ops.LINEAR_RESAMPLINGS: lambda call: 4 * call.output.numel(),
    }
)
"""Norms, pooling and resampling, as fvcore counts them."""
