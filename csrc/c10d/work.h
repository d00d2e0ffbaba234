#pragma once

#include <mutex>
#include <span>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <vector>

#include "op/op.h"
#include "os/process.h"
#include "runtime/completion.h"

namespace myext {

using WorkPtr = c10::intrusive_ptr<c10d::Work>;

class StreamCompletion;

// A Completion as c10d knows it.
class Work final : public c10d::Work {
 public:
  // For one call or a batch of messages, before it starts. A profiler's event begins here.
  Work(int rank, std::span<const Op> ops, const std::string& backend_name);
  // Null for a call that is done.
  void attach(CompletionPtr completion);

  // Whether a wait would have nothing to do, and nothing to report.
  bool needs_no_wait() const;
  // Whether that is known for good.
  bool is_settled() const;

  // A weak reference keeps the object, which must not keep the tensors.
  void release_resources() override;

  bool isCompleted() override;
  bool isSuccess() const override { return !exception(); }
  std::exception_ptr exception() const override;
  int sourceRank() const override;
  bool wait(std::chrono::milliseconds timeout) override;
  void synchronize() override;
  void abort() override { completion_->abort(); }
  std::vector<at::Tensor> result() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  Work(int rank, std::span<const Op> ops, const char* profiler_title);
  void end_profiler_event();
  c10::intrusive_ptr<c10::ivalue::Future> future_if_any() const;

  const os::ForkDetector process_;
  const c10::Device device_;
  std::vector<at::Tensor> results_;
  CompletionPtr completion_;
  const StreamCompletion* on_stream_ = nullptr;  // The same, unless the call ends on the host.
  const bool profiled_;
  std::once_flag profiler_event_ended_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

// Stands for several works: the end of a coalescing block.
class JointWork final : public c10d::Work {
 public:
  explicit JointWork(std::vector<WorkPtr> works)
      : c10d::Work(-1, c10d::OpType::COALESCED), works_(std::move(works)) {}

  bool isCompleted() override;
  bool wait(std::chrono::milliseconds timeout) override;
  std::vector<at::Tensor> result() override;
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override;

 private:
  std::vector<WorkPtr> works_;
};

}  // namespace myext
