#pragma once

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "op/op.h"

namespace myext {

// Puts the current stream after a call of NCCL's, which returns no Work for most blocking ones.
inline void join(const c10::intrusive_ptr<c10d::Work>& work) {
  if (work) work->wait();
}

// Translates an Op with contiguous tensors into calls on ProcessGroupNCCL.
//
// NCCL's MIN and MAX drop NaN, so it gets floats as integers of the same order. It lacks some dtypes and the
// bitwise ops: for those it only moves the bytes, and ATen reduces them.
class NcclCalls {
 public:
  NcclCalls(c10d::Backend& nccl, const Op& op) : nccl_(nccl), op_(op), signature_(op.signature) {}

  // For a send or a recv: runs it on NCCL's own stream. The Work means nothing within a batch.
  c10::intrusive_ptr<c10d::Work> post(int peer);
  // For any collective: puts it on the current stream.
  void run();

 private:
  using Tensors = std::vector<at::Tensor>;

  template <class Options>
  Options options() const;
  void move(const Part& part);
  // Gathers or scatters: `own` is this rank's piece, and `pieces` are the root's.
  void move_with_root(bool gathers, const at::Tensor& own, const Tensors& pieces);
  Side premultiplied(const Side& side) const;
  void reduce(const Side& in, const Side& out);
  void reduce_as_integers(const Part& part);
  void move_and_fold(const Part& part);

  c10d::Backend& nccl_;
  const Op& op_;
  Signature signature_;  // With the reduction of the part at hand.
};

}  // namespace myext
