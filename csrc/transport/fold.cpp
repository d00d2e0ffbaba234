#include "transport/fold.h"

#include <ATen/ATen.h>

namespace myext {
namespace {

void combine(ReduceKind kind, at::Tensor& total, const at::Tensor& next) {
  // clang-format off
  switch (kind) {
    case ReduceKind::kProduct: total.mul_(next); break;
    case ReduceKind::kMin:     at::minimum_out(total, total, next); break;
    case ReduceKind::kMax:     at::maximum_out(total, total, next); break;
    case ReduceKind::kAnd:     total.bitwise_and_(next); break;
    case ReduceKind::kOr:      total.bitwise_or_(next); break;
    case ReduceKind::kXor:     total.bitwise_xor_(next); break;
    default:                   total.add_(next);
  }
  // clang-format on
}

}  // namespace

DType arithmetic_type(DType dtype) {
  if (dtype == at::kUInt16) return at::kShort;
  if (dtype == at::kUInt32) return at::kInt;
  return dtype == at::kUInt64 ? at::kLong : dtype;
}

DType accumulator_type(DType dtype) {
  if (!is_small_float(dtype)) return dtype;
  return at::isComplexType(dtype) ? at::kComplexFloat : at::kFloat;
}

void fold_tensors(const kernels::Reduction& reduction, const std::vector<at::Tensor>& sources,
                  at::Tensor out) {
  const ReduceKind kind = reduction.kind;
  const DType stored = reduction.dtype;
  const bool adds_natively = stored == at::kFloat || stored == at::kHalf || stored == at::kBFloat16;
  if (kind == ReduceKind::kSum && sources.size() == 2 && adds_natively) {
    at::add_out(out, sources[0], sources[1]);  // One kernel, which itself adds in fp32 and rounds once.
    return;
  }
  // Complex numbers add as pairs of reals; ATen would multiply by 1+0j, which turns infinities into NaN.
  const DType type =
      kind == ReduceKind::kProduct ? arithmetic_type(stored) : arithmetic_type(c10::toRealValueType(stored));
  // Flipping the top bit makes signed order agree with unsigned order.
  const bool flips = type != stored && (kind == ReduceKind::kMin || kind == ReduceKind::kMax);
  const int64_t top_bit = std::numeric_limits<int64_t>::min() >> (flips ? 64 - 8 * at::elementSize(type) : 0);
  const auto load = [&](size_t index) {
    const at::Tensor term = sources[index].view(type).to(accumulator_type(type), false, /*copy=*/index == 0);
    if (flips) return term.bitwise_xor(top_bit);
    return reduction.weights != nullptr ? term.mul(reduction.weights[index]) : term;
  };
  at::Tensor total = load(0);
  for (size_t index = 1; index < sources.size(); ++index) combine(kind, total, load(index));
  // CUDA would multiply by the reciprocal of a number, which rounds twice.
  if (reduction.divisor != 1) total.div_(total.new_full({}, reduction.divisor));
  if (flips) total.bitwise_xor_(top_bit);
  out.view(type).copy_(total);
}

}  // namespace myext
