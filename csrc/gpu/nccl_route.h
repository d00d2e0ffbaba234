#pragma once

#include <map>
#include <mutex>
#include <span>

#include "gpu/platform.h"
#include "gpu/streams.h"
#include "op/op.h"
#include "os/service.h"
#include "shm/health.h"

namespace myext::gpu {

// Hands calls to torch's ProcessGroupNCCL on the caller's thread, so the host never waits and CUDA graphs can
// capture them. A watchdog aborts NCCL when the group fails or a rank that it waits for is gone, which
// releases the streams.
class NcclRoute {
 public:
  NcclRoute(shm::Health& health, c10::intrusive_ptr<c10d::Backend> nccl, c10::Device device);

  // Null for a blocking call, which is enqueued on the current stream.
  c10::intrusive_ptr<c10d::Work> run_collective(Op& op, bool capturing);
  // One send or recv, or a batch of them.
  c10::intrusive_ptr<c10d::Work> run_messages(std::span<Op> ops, bool batched, bool capturing);

  c10d::Backend& nccl() { return *nccl_; }
  bool collectives_pending();
  // `kind` is kSend or kRecv.
  bool messages_pending(Kind kind);
  void stop_watching() { watchdog_.stop(); }
  void close();

 private:
  void watch();
  void check_peer(int rank, uint64_t issued);
  bool awaits(int rank, const Standing& peer);

  shm::Health& health_;
  c10::intrusive_ptr<c10d::Backend> nccl_;
  c10::Device device_;
  SideStream stream_;

  std::mutex mutex_;
  Signature last_call_;
  // Each collective starts after this and moves it: NCCL orders its own kernels, but not our copies.
  StreamMark last_collective_;
  // By peer and direction, in which NCCL keeps order. Null while NCCL is being called, which may block.
  std::map<std::pair<int, Kind>, c10::intrusive_ptr<c10d::Work>> last_message_;
  bool captured_ = false;

  std::map<int, Clock::time_point> awaited_since_;  // The watchdog's alone.
  std::once_flag ended_;
  os::Ticker watchdog_;
};

}  // namespace myext::gpu
