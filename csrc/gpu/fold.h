#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "cpu/reduction.h"

namespace myext::gpu {

// ATen has no arithmetic on the wider unsigned types, whose sums and products have the signed ones' bits.
DType arithmetic_type(DType dtype);
DType accumulator_type(DType dtype);

// `cpu::fold` in ATen operations, so on any device. All tensors are one-dimensional; `out` may be a source.
void fold_tensors(const cpu::Reduction& reduction, const std::vector<at::Tensor>& sources, at::Tensor out);

}  // namespace myext::gpu
