#pragma once

#include <ATen/core/Tensor.h>

// AVG of integers as a sum that cannot overflow, so that every transport gives the exact mean.
namespace myext {

// An int64 for each element of a contiguous tensor, or two for the halves of one that has 64 bits.
at::Tensor widen_for_mean(const at::Tensor& values);
int64_t words_per_element(const at::Tensor& values);
// Writes the means, truncated toward zero as NCCL's are, from the sums of `ranks` widened tensors.
void narrow_to_mean(const at::Tensor& sums, int ranks, const at::Tensor& means);

}  // namespace myext
