#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "op/op.h"

namespace myext {

// Translates an Op with contiguous tensors into calls on ProcessGroupNCCL.
//
// NCCL lacks some dtypes and the bitwise ops, and its MIN and MAX drop NaN. For those it only moves the
// bytes, and ATen reduces them.
class NcclCalls {
 public:
  NcclCalls(c10d::Backend& nccl, const Op& op) : nccl_(nccl), op_(op), signature_(op.signature) {}

  // For a send or a recv: runs it on NCCL's own stream. Null within a batch.
  c10::intrusive_ptr<c10d::Work> post() { return move(op_.parts.front()); }
  // For any collective: runs it on the current stream.
  void run();

 private:
  template <class Options>
  Options options() const;
  // A single piece is the root's, and the other ranks get `nothing`.
  std::vector<at::Tensor> for_each_rank(const std::vector<at::Tensor>& pieces,
                                        const at::Tensor& nothing) const;
  c10::intrusive_ptr<c10d::Work> move(const Part& part);
  c10::intrusive_ptr<c10d::Work> reduce(const Part& part);
  void move_and_fold(const Part& part);

  c10d::Backend& nccl_;
  const Op& op_;
  Signature signature_;  // With the reduction of the part at hand.
};

}  // namespace myext
