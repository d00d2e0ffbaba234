#pragma once

namespace myext {

// The c10d schemas do not mark their outputs, so the dispatcher replaces a lazily negated or conjugated one
// with a resolved copy, and the result is silently lost. This lets such tensors reach our groups as they are.
void pass_lazy_views_through();

}  // namespace myext
