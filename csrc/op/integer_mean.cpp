#include "op/integer_mean.h"

#include <ATen/ops/stack.h>

namespace myext {
namespace {

constexpr int64_t kHalfRange = int64_t{1} << 32;

}  // namespace

int64_t words_per_element(const at::Tensor& values) { return values.element_size() == 8 ? 2 : 1; }

at::Tensor widen_for_mean(const at::Tensor& values) {
  if (words_per_element(values) == 1) return values.view(-1).to(at::kLong);
  const at::Tensor bits = values.view(at::kLong).view(-1);
  const at::Tensor high = bits.bitwise_right_shift(32);
  const bool is_signed = values.scalar_type() == at::kLong;
  return at::stack({is_signed ? high : high.bitwise_and(kHalfRange - 1), bits.bitwise_and(kHalfRange - 1)}, 1)
      .view(-1);
}

void narrow_to_mean(const at::Tensor& sums, int ranks, const at::Tensor& means) {
  if (words_per_element(means) == 1) {
    means.view(-1).copy_(sums.div(ranks, "trunc"));
    return;
  }
  // Long division, which rounds down.
  const at::Tensor high = sums.view({means.numel(), 2}).select(1, 0);
  const at::Tensor rest =
      high.remainder(ranks).mul_(kHalfRange).add_(sums.view({means.numel(), 2}).select(1, 1));
  at::Tensor mean = high.div(ranks, "floor").bitwise_left_shift_(32).add_(rest.div(ranks, "floor"));
  if (means.scalar_type() == at::kLong) mean.add_(mean.lt(0).logical_and_(rest.remainder(ranks)));
  means.view(at::kLong).view(-1).copy_(mean);
}

}  // namespace myext
