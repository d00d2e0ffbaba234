#pragma once

#include <map>
#include <mutex>
#include <optional>
#include <span>

#include "gpu/platform.h"
#include "gpu/streams.h"
#include "op/op.h"
#include "os/service.h"
#include "shm/health.h"

namespace myext::gpu {

// Hands calls to torch's ProcessGroupNCCL on the caller's thread, so NCCL's stream rules hold as they are and
// CUDA graphs can capture them. A watchdog aborts NCCL when the group fails or a rank that it waits for is
// gone, which releases the streams.
class NcclRoute {
 public:
  NcclRoute(shm::Health& health, c10::intrusive_ptr<c10d::Backend> nccl, c10::Device device);

  // Null for a blocking call, which is enqueued on the current stream.
  c10::intrusive_ptr<c10d::Work> run_collective(Op& op, bool capturing);
  // One send or recv, or a batch of them.
  c10::intrusive_ptr<c10d::Work> run_messages(std::span<Op> ops, bool batched, bool capturing);

  c10d::Backend& nccl() { return *nccl_; }
  bool idle();
  void close();

 private:
  void watch();
  bool awaits(int rank);

  shm::Health& health_;
  c10::intrusive_ptr<c10d::Backend> nccl_;
  c10::Device device_;

  std::mutex mutex_;
  Signature last_collective_;
  StreamMark last_blocking_;
  // By peer; kNoRank for collectives. NCCL runs each kind in order, so the last stands for all.
  std::map<int, c10::intrusive_ptr<c10d::Work>> last_work_;

  std::map<int, Clock::time_point> awaited_since_;  // The watchdog's alone.
  std::once_flag ended_;
  os::Ticker watchdog_;
};

}  // namespace myext::gpu
