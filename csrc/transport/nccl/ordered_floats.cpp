#include "transport/nccl/ordered_floats.h"

#include <ATen/ATen.h>

namespace myext {
namespace {

constexpr int64_t kChunk = 1 << 22;  // Elements at a time, which bounds the temporaries.

int64_t greatest(const at::Tensor& integers) {
  return std::numeric_limits<int64_t>::max() >> (64 - 8 * integers.element_size());
}

// A negative float grows as its magnitude shrinks. This is its own inverse.
void flip_negatives(const at::Tensor& bits) {
  bits.bitwise_xor_(bits.bitwise_right_shift(8 * bits.element_size() - 1).bitwise_and_(greatest(bits)));
}

}  // namespace

at::Tensor to_ordered_integers(const at::Tensor& floats, ReduceKind kind, bool in_place) {
  const bool is_double = floats.scalar_type() == at::kDouble;
  const at::Tensor wide = floats.to(is_double ? at::kDouble : at::kFloat, false, /*copy=*/!in_place);
  for (const at::Tensor& chunk : wide.split(kChunk)) {
    const at::Tensor is_nan = chunk.isnan();
    const at::Tensor bits = chunk.view(is_double ? at::kLong : at::kInt);
    flip_negatives(bits);
    // Both extremes are NaN again on the way back.
    bits.masked_fill_(is_nan, kind == ReduceKind::kMax ? greatest(bits) : ~greatest(bits));
  }
  return wide.view(is_double ? at::kLong : at::kInt);
}

void from_ordered_integers(const at::Tensor& integers, const at::Tensor& floats) {
  for (const at::Tensor& chunk : integers.split(kChunk)) flip_negatives(chunk);
  if (floats.element_size() == 2) floats.copy_(integers.view(at::kFloat));
}

}  // namespace myext
