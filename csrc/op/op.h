#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/SmallVector.h>

#include <optional>
#include <string>
#include <vector>

#include "algorithms/collectives.h"
#include "common/bytes.h"
#include "common/clock.h"
#include "common/signature.h"

namespace myext {

// The inputs or the outputs of a collective on this rank: no piece, one, or one for each rank.
struct Side {
  // A tensor for each piece, or a single one that is cut into them.
  c10::SmallVector<at::Tensor, 4> tensors;
  c10::SmallVector<int64_t, 8> counts;

  bool empty() const { return tensors.empty(); }
  bool is_cut() const { return tensors.size() < counts.size(); }
  bool is_even() const;
  int64_t total() const;
  size_t bytes() const { return empty() ? 0 : total() * tensors.front().element_size(); }
};

struct Part {
  Side in;
  Side out;

  // What is left to do once it is staged.
  ReduceKind reduce_kind(const Signature& signature) const {
    return is_integer_mean(any_tensor().scalar_type(), signature.reduce) ? ReduceKind::kSum
                                                                         : signature.reduce;
  }
  bool is_in_place() const {
    return in.counts.size() == 1 && out.counts.size() == 1 && in.tensors[0].is_same(out.tensors[0]);
  }
  const at::Tensor& any_tensor() const { return (in.empty() ? out : in).tensors.front(); }
};

// A c10d call as one plain value. A coalesced call has several parts, and a barrier has none.
struct Op {
  Signature signature;
  c10::SmallVector<Part, 1> parts;
  c10::Device device = c10::kCPU;
  std::optional<Duration> timeout;
  bool blocking = false;
  int ranks = 0;  // In the group.
  int tag = 0;    // Of a message.

  at::Tensor factor;  // PREMUL_SUM's, while only the device knows it.
  // Set in an outline, which has no tensors: what its parts said about their sizes.
  std::optional<std::string> details;

  // All that it takes to compare the call.
  Op outline() const;
  // Refers to this object.
  Call call(uint64_t sequence) const;
  // The larger of this rank's input and output.
  uint64_t bytes() const;
  std::vector<at::Tensor> inputs() const;
  // What the call's Work returns: the outputs, or the inputs on a rank that has none.
  std::vector<at::Tensor> results() const;
};

// A part's contiguous tensors as plain memory.
class StepBuilder {
 public:
  // The step is valid until the next call. `factors` are those of PREMUL_SUM.
  algorithms::Step build(const Signature& signature, const Part& part, int ranks, const double* factors);

 private:
  std::vector<Bytes> inputs_;
  std::vector<Bytes> outputs_;
};

}  // namespace myext
