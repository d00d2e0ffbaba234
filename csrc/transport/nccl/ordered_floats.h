#pragma once

#include <ATen/core/Tensor.h>

#include "common/dtype.h"

// Floats as signed integers of the same order, in which NaN wins MIN or MAX. Tensors are one-dimensional.
namespace myext {

// int64 for doubles and int32 for the rest. With `in_place`, the floats' memory is used if it is wide enough.
at::Tensor to_ordered_integers(const at::Tensor& floats, ReduceKind kind, bool in_place);
// Overwrites `integers`, which may be the memory of `floats`.
void from_ordered_integers(const at::Tensor& integers, const at::Tensor& floats);

}  // namespace myext
