#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "kernels/reduction.h"

namespace myext {

// ATen has no arithmetic on the wider unsigned types, whose sums and products have the signed ones' bits.
DType arithmetic_type(DType dtype);
DType accumulator_type(DType dtype);

// `kernels::fold` in ATen operations, so on any device. All tensors are one-dimensional; `out` may be a
// source.
void fold_tensors(const kernels::Reduction& reduction, const std::vector<at::Tensor>& sources,
                  at::Tensor out);

}  // namespace myext
