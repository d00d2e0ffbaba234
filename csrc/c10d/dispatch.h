#pragma once

namespace myext {

// The c10d schemas do not mark their outputs, so the dispatcher replaces a lazily negated or conjugated one
// with a resolved copy, and the result is silently lost. This lets such tensors reach our groups as they are.
void pass_lazy_views_through();

// For a sparse layout without a kernel, the dispatcher's error lists its backends and gives no way out.
void explain_sparse_layouts();

}  // namespace myext
