#pragma once

#include <functional>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "core/failure.h"
#include "op/op.h"
#include "os/process.h"

namespace myext {

// A `Failure` as torch's DistBackendError.
std::exception_ptr as_backend_error(const Failure& failure);

// Whether a profiler wants an event for each Work.
bool is_profiled();

// The handle of an operation that ends on some thread of ours. When it is complete its data is too, on a GPU
// as well, so any stream may use it.
class Work : public c10d::Work {
 public:
  Work(int rank, const Op& op);

  // Runs the future's callbacks on this thread.
  void complete(const std::exception_ptr& error);
  // Returns whether it is complete.
  bool sleep_until_complete(Duration limit);

  bool wait(std::chrono::milliseconds timeout) final;
  std::vector<at::Tensor> result() final;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 protected:
  // Blocks until the operation is complete, or throws.
  virtual void drive(std::optional<Duration> timeout) = 0;

 private:
  void mark(c10::ivalue::Future& future, const std::exception_ptr& error);

  const os::ForkDetector process_;
  const c10::Device device_;
  const std::vector<at::Tensor> results_;
  bool ending_ = false;
  std::exception_ptr error_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

// Stands for several works: the end of a coalescing block.
class JointWork final : public c10d::Work {
 public:
  explicit JointWork(std::vector<c10::intrusive_ptr<c10d::Work>> works)
      : c10d::Work(-1, c10d::OpType::COALESCED), works_(std::move(works)) {}

  bool isCompleted() override;
  bool wait(std::chrono::milliseconds timeout) override;
  std::vector<at::Tensor> result() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  std::vector<c10::intrusive_ptr<c10d::Work>> works_;
};

void refuse_if_forked(const os::ForkDetector& process);

}  // namespace myext
