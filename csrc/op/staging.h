#pragma once

#include <c10/core/impl/LocalDispatchKeySet.h>

#include <utility>
#include <vector>

#include "op/op.h"

namespace myext {

// Our own tensor operations are not the user's: this hides them from autograd, autocast, the tracer and
// dispatch modes, and lets them write to parameters and inference tensors as any collective may.
class PlainTensorOps {
 public:
  PlainTensorOps();

 private:
  c10::impl::ForceDispatchKeyGuard guard_;
};

// Which overlaps between an input and an output an algorithm copes with.
enum class Aliasing : uint8_t {
  kSameStart,  // Any piece of output may begin where a piece of input does.
  kOwnPiece,   // Only this rank's own pieces may.
};

// Replaces an Op's tensors with contiguous ones on `device`, in logical order. It copies only those that are
// strided, lazily negated or conjugated, elsewhere, or in the way of an output. Integers to be averaged are
// widened.
class Staging {
 public:
  Staging(Op& op, c10::Device device, Aliasing aliasing, int rank);

  bool has_outputs() const { return !outputs_.empty() || !means_.empty(); }
  void write_back() const;

 private:
  at::Tensor scratch_like(const at::Tensor& tensor) const;
  void stage(Part& part);
  void widen(Part& part);
  void separate(Op& op, Aliasing aliasing, int rank);

  c10::Device device_;
  int ranks_;
  std::vector<std::pair<at::Tensor, at::Tensor>> means_;    // A contiguous output, and its widened sums.
  std::vector<std::pair<at::Tensor, at::Tensor>> outputs_;  // The user's tensor, and its stand-in.
};

}  // namespace myext
