#pragma once

#include "c10d/backend.h"

namespace myext {

// Returns at once from the calls that the benchmark makes, so that it can measure what torch itself costs.
class NullBackend : public c10d::Backend {
 public:
  NullBackend(int rank, int size) : c10d::Backend(rank, size) {}

  // NOLINTNEXTLINE(readability-const-return-type): c10d's signature.
  const std::string getBackendName() const override { return "myext_null"; }

  WorkPtr broadcast(Tensors&, const c10d::BroadcastOptions& options) override {
    return done(options.asyncOp);
  }
  WorkPtr allreduce(Tensors&, const c10d::AllreduceOptions& options) override {
    return done(options.asyncOp);
  }
  WorkPtr reduce(Tensors&, const c10d::ReduceOptions& options) override { return done(options.asyncOp); }
  WorkPtr allgather(TensorLists&, Tensors&, const c10d::AllgatherOptions& options) override {
    return done(options.asyncOp);
  }
  WorkPtr _allgather_base(at::Tensor&, at::Tensor&, const c10d::AllgatherOptions& options) override {
    return done(options.asyncOp);
  }
  WorkPtr _reduce_scatter_base(at::Tensor&, at::Tensor&, const c10d::ReduceScatterOptions& options) override {
    return done(options.asyncOp);
  }
  WorkPtr alltoall_base(at::Tensor&, at::Tensor&, std::vector<int64_t>&, std::vector<int64_t>&,
                        const c10d::AllToAllOptions& options) override {
    return done(options.asyncOp);
  }
  WorkPtr barrier(const c10d::BarrierOptions& options) override { return done(options.asyncOp); }
  WorkPtr send(Tensors&, int, int) override { return done(true); }
  WorkPtr recv(Tensors&, int, int) override { return done(true); }

 protected:
  static WorkPtr done(bool asynchronous) {
    return asynchronous ? c10::make_intrusive<JointWork>(std::vector<WorkPtr>{}) : nullptr;
  }
};

// Makes one local copy in place of each call of the benchmark's programs, to show what memory itself costs.
class CopyingBackend final : public NullBackend {
 public:
  using NullBackend::NullBackend;

  WorkPtr allreduce(Tensors& tensors, const c10d::AllreduceOptions& options) override {
    [[maybe_unused]] const at::Tensor copy = tensors.front().clone();
    return done(options.asyncOp);
  }
  WorkPtr _allgather_base(at::Tensor& output, at::Tensor& input,
                          const c10d::AllgatherOptions& options) override {
    for (const at::Tensor& piece : output.view({getSize(), -1}).unbind()) {
      if (piece.const_data_ptr() != input.const_data_ptr()) piece.copy_(input.view(-1));
    }
    return done(options.asyncOp);
  }
  WorkPtr _reduce_scatter_base(at::Tensor& output, at::Tensor& input,
                               const c10d::ReduceScatterOptions& options) override {
    output.view(-1).copy_(input.view({getSize(), -1})[getRank()]);
    return done(options.asyncOp);
  }
};

}  // namespace myext
