#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "common/clock.h"

namespace myext {

// One ProcessGroupNCCL, from its connecting to its end. Thread-safe.
class NcclComm {
 public:
  // Makes a first call on a tensor of one element, and puts the current stream after it.
  using Greeting = std::function<void(c10d::Backend&, std::vector<at::Tensor>&)>;

  explicit NcclComm(c10::intrusive_ptr<c10d::Backend> backend);
  ~NcclComm() { end(true); }
  NcclComm(const NcclComm&) = delete;
  NcclComm& operator=(const NcclComm&) = delete;

  const c10::intrusive_ptr<c10d::Backend>& backend() const { return shared_->backend; }
  // Nothing can end NCCL's wait for a dead rank to connect, in its non-blocking mode either: torch holds the
  // lock that its abort needs. So a thread connects, and is left behind if `check` throws.
  void connect(c10::Stream stream, Greeting greeting, const std::function<void(Clock::time_point)>& check);
  // The first call counts.
  void end(bool abort) noexcept;
  bool ended() const { return shared_->ended; }

 private:
  struct Shared {
    c10::intrusive_ptr<c10d::Backend> backend;
    std::mutex ending;
    std::atomic<bool> ended{false};
  };

  const std::shared_ptr<Shared> shared_ = std::make_shared<Shared>();
};

}  // namespace myext
