#pragma once

#include <ATen/core/Tensor.h>

#include <string>

namespace myext {

// The c10d schemas do not mark their outputs, so the dispatcher replaces a lazily negated or conjugated one
// with a resolved copy, and the result is silently lost. This lets such tensors reach our groups as they are.
void pass_lazy_views_through();

// For a sparse layout without a kernel, the dispatcher's error lists its backends and gives no way out.
void explain_sparse_layouts();
// Raises what `op`, such as "c10d::allreduce_", would for this tensor on a group of ours.
void check_layout(const std::string& op, const at::Tensor& tensor);

}  // namespace myext
