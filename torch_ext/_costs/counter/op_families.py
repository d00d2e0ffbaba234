"""torch's ops, grouped by what they cost. A name that this torch lacks is never met, and does no harm."""

import functools
import re


def _ops(**names_by_namespace: str) -> frozenset[str]:
    return frozenset(
        f"{space}::{name}" for space, names in names_by_namespace.items() for name in names.split()
    )


# The first two arguments are multiplied. The second may be packed, so that its shape means nothing.
MATMULS = _ops(
    aten="""
        mm bmm mv dot vdot matmul linear mkldnn_linear hspmm _int_mm _scaled_mm _scaled_mm_v2
        _sparse_sparse_matmul _sparse_mm_reduce_impl
        _weight_int8pack_mm _weight_int4pack_mm _weight_int4pack_mm_for_cpu
        _weight_int4pack_mm_with_scales_and_zeros _dyn_quant_matmul_4bit _mixed_dtypes_linear
        fbgemm_linear_int8_weight fbgemm_linear_int8_weight_fp32_activation
        fbgemm_linear_fp16_weight fbgemm_linear_fp16_weight_fp32_activation
        _wrapped_quantized_linear_prepacked""",
    quantized="""
        matmul linear linear_relu linear_leaky_relu linear_tanh linear_dynamic linear_relu_dynamic
        linear_dynamic_fp16 linear_relu_dynamic_fp16 linear_dynamic_fp16_unpacked_weight
        linear_with_input_q_dq_qweight_dq_output_fp32 linear_with_input_q_dq_qweight_dq_relu_output_fp32
        int4mm_packed_weight_cpu""",
    _quantized="""
        linear linear_dynamic wrapped_quantized_linear wrapped_fbgemm_linear_fp16_weight
        _wrapped_quantized_linear_prepacked""",
    sparse="qlinear qlinear_relu qlinear_dynamic qlinear_relu_dynamic",
    onednn="qlinear_pointwise linear_dynamic_fp16 linear_relu_dynamic_fp16",
    mkldnn="_linear_pointwise",
    mkl="_mkl_linear",
)
# The product of the second and third arguments is added to the first.
ADDED_MATMULS = _ops(
    aten="addmm addmm_ baddbmm baddbmm_ addmv addmv_ _addmm_activation _sparse_addmm sspaddmm"
)
SAMPLED_MATMULS = _ops(aten="sparse_sampled_addmm")
SUMMED_MATMULS = _ops(aten="addbmm addbmm_")
OUTER_PRODUCTS = _ops(aten="addr addr_")
MATMUL_LISTS = _ops(aten="_foreach_mm")
GROUPED_MATMULS = _ops(aten="_grouped_mm _scaled_grouped_mm _scaled_grouped_mm_v2")
TRILINEAR = _ops(aten="_trilinear")
# Each stored element of a 2:4 sparse matrix meets one row of the dense one.
HALF_SPARSE_MATMULS = _ops(aten="_cslt_sparse_mm _sparse_semi_structured_mm _sparse_semi_structured_addmm")
HALF_SPARSE_LINEARS = _ops(aten="_sparse_semi_structured_linear")
# Operators that may reach the dispatcher as an elementwise product, with or without a sum.
PRODUCTS_BY_ELEMENT = _ops(aten="einsum linalg_vecdot tensordot inner outer ger kron")

# torch.nn reaches these through aten::convolution, which has a formula. Some programs call them directly.
CONVOLUTIONS = _ops(
    aten="""
        cudnn_convolution cudnn_convolution_relu cudnn_convolution_add_relu miopen_convolution
        miopen_convolution_relu miopen_convolution_add_relu mkldnn_convolution _slow_conv2d_forward
        slow_conv3d_forward slow_conv_dilated2d slow_conv_dilated3d _conv_depthwise2d conv_depthwise3d
        miopen_depthwise_convolution _mps_convolution _nnpack_spatial_convolution""",
    mkldnn="_convolution_pointwise _convolution_pointwise_",
    onednn="qconv_pointwise qconv1d_pointwise qconv2d_pointwise qconv3d_pointwise",
)
TRANSPOSED_CONVOLUTIONS = _ops(
    aten="""
        cudnn_convolution_transpose miopen_convolution_transpose slow_conv_transpose2d slow_conv_transpose3d
        _mps_convolution_transpose""",
    mkldnn="_convolution_transpose_pointwise",
)
TIME_FIRST_CONVOLUTIONS = _ops(aten="conv_tbc")
CONVOLUTION_BACKWARDS = _ops(aten="convolution_backward")
QUANTIZED_CONVOLUTIONS = _ops(
    quantized="""
        conv1d conv2d conv3d conv1d_relu conv2d_relu conv3d_relu conv2d_add conv2d_add_relu
        conv1d_dynamic conv2d_dynamic conv3d_dynamic conv_transpose1d conv_transpose2d conv_transpose3d
        conv_transpose1d_dynamic conv_transpose2d_dynamic conv_transpose3d_dynamic""",
    _quantized="conv2d conv3d conv2d_relu conv3d_relu conv_transpose1d conv_transpose2d",
)

# Their tensors are [batch, heads, length, width].
ATTENTIONS = _ops(
    aten="""
        _scaled_dot_product_flash_attention _scaled_dot_product_flash_attention_for_cpu
        _scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention
        _scaled_dot_product_fused_attention_overrideable _scaled_dot_product_attention_math_for_mps""",
    higher_order="flex_attention",
)
ATTENTION_BACKWARDS = frozenset(f"{name}_backward" for name in ATTENTIONS if not name.endswith("_mps"))
# Their tensors are [batch, length, heads, width], or packed sequences with their offsets.
LENGTH_FIRST_ATTENTIONS = _ops(
    aten="_flash_attention_forward _flash_attention_forward_no_dropout_inplace _efficient_attention_forward"
)
LENGTH_FIRST_ATTENTION_BACKWARDS = _ops(aten="_flash_attention_backward _efficient_attention_backward")
MULTI_HEAD_ATTENTIONS = _ops(aten="_native_multi_head_attention _triton_multi_head_attention")
ENCODER_LAYERS = _ops(aten="_transformer_encoder_layer_fwd")

RECURRENT_LAYERS = _ops(aten="mkldnn_rnn_layer")
RECURRENT_LAYER_BACKWARDS = _ops(aten="mkldnn_rnn_layer_backward")
RECURRENT_STACKS = _ops(aten="_cudnn_rnn miopen_rnn _lstm_mps")
RECURRENT_STACK_BACKWARDS = _ops(aten="_cudnn_rnn_backward miopen_rnn_backward")
QUANTIZED_LSTMS = _ops(aten="quantized_lstm", quantized="quantized_lstm_cell_dynamic")
QUANTIZED_GRUS = _ops(aten="quantized_gru", quantized="quantized_gru_cell_dynamic")
QUANTIZED_RNNS = _ops(quantized="quantized_rnn_tanh_cell_dynamic quantized_rnn_relu_cell_dynamic")

NORMS = _ops(
    aten="native_layer_norm native_group_norm _batch_norm_with_update _batch_norm_with_update_functional",
    quantized="layer_norm group_norm instance_norm",
)
BATCH_NORMS = _ops(
    aten="""
        native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit
        _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _batch_norm_no_update
        batch_norm_elemt quantized_batch_norm""",
    quantized="""
        batch_norm batch_norm1d batch_norm2d batch_norm3d
        batch_norm_relu batch_norm1d_relu batch_norm2d_relu batch_norm3d_relu""",
    onednn="qbatch_norm2d",
)
BATCH_STATISTICS = _ops(aten="batch_norm_stats batch_norm_update_stats")
ADAPTIVE_POOLS = _ops(
    aten="adaptive_avg_pool1d adaptive_avg_pool2d _adaptive_avg_pool2d mkldnn_adaptive_avg_pool2d"
)
NEAREST_RESAMPLINGS = _ops(aten="upsample_nearest2d _upsample_nearest_exact2d")
LINEAR_RESAMPLINGS = _ops(
    aten="""
        upsample_bilinear2d grid_sampler_2d grid_sampler_3d cudnn_grid_sampler
        _grid_sampler_2d_cpu_fallback"""
)

# Not even listed among the ops counted as 0: the kinds that fvcore passes over, and torch's own plumbing.
UNLISTED = _ops(
    aten="""
        arange bitwise_and bitwise_not cat clamp clamp_ constant_pad_nd copy_ empty eq floor floor_divide full
        full_like gather ge gt index index_put_ masked_fill max new_empty new_full new_zeros nonzero ones relu
        relu_ remainder roll stack zeros zeros_like unsafe_split unsafe_split_with_sizes native_dropout
        _to_copy _unsafe_view _local_scalar_dense"""
)
UNLISTED_NAMESPACES = frozenset(
    {"prim", "profiler", "c10d", "_c10d_functional", "_c10d_functional_autograd", "_dtensor", "fsdp"}
)
# What torch.nn.functional calls the ops that reach the dispatcher under another name.
FAMILIAR_NAMES = {
    "aten::_softmax": "aten::softmax",
    "aten::_log_softmax": "aten::log_softmax",
    "aten::max_pool2d_with_indices": "aten::max_pool2d",
    "aten::max_pool3d_with_indices": "aten::max_pool3d",
}

_OWN_NAMESPACES = ("aten", "prims", "quantized", "quantized_decomposed")
_NO_ARITHMETIC = re.compile(
    r"""
    empty.* | new_.* | .*_like | .*_copy | (select|slice|diagonal|as_strided)_(scatter|backward) | .*_pad\dd
    | (pixel|channel)_(un)?shuffle | .*(nested|jagged|padded)(?!.*softmax).* | to_.* | sparse_.*_tensor.*
    | (sym|is|q)_.* | .*assert.* | .*(pre|un)pack.* | rand(n|int|perm)? | tri[lu](_indices)? | foreach_copy
    | (unsafe_)?index(_select|_put|_fill)? | masked_(fill|scatter|select) | repeat(_interleave)?
    | clone | copy | fill | zero | set | resize(_as)? | eye | scalar_tensor | embedding | scatter | take | put
    | flip | rot90 | where | im2col | chunk_cat | record_stream | pin_memory | local_scalar_dense
    | bernoulli | uniform | normal | random | (lt|le|ne|any|all|equal) | logical_.* | bitwise_.*
    | stack | index_put_impl | nonzero_static | fused_sdp_choice
    | convert_.* | .*_reorder_.* | .*_flatten_weight | has_same_storage_numel | efficientzerotensor | linspace
    """,
    re.VERBOSE,
)
_HEAVY = re.compile(
    r"""
    .*(mm|matmul|attention|conv\dd|convolution|conv_|rnn|lstm|gru|fft_[cr]2|cdist|pdist|euclidean_dist
       |cholesky|solve|ormqr|geqrf|(?<!bi)(?<!tri)linear(?!\dd)|linalg_(?!vector_norm|cross|check|_powsum)).*
    """,
    re.VERBOSE,
)
_LIGHT = re.compile(r".*(gamma|hamming|cummax|cummin|fused_(lstm|gru)_cell).*")


def does_arithmetic(name: str) -> bool:
    """False for an op that only makes, moves or compares values."""
    namespace, _, short_name = name.partition("::")
    return namespace not in _OWN_NAMESPACES or not _NO_ARITHMETIC.fullmatch(short_name.strip("_"))


@functools.cache
def may_be_heavy(name: str) -> bool:
    """Whether an op may do more than a few operations per element, as any that we do not know may."""
    namespace, _, short_name = name.partition("::")
    if namespace not in _OWN_NAMESPACES:
        return True
    return does_arithmetic(name) and bool(_HEAVY.fullmatch(short_name)) and not _LIGHT.fullmatch(short_name)
