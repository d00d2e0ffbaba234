#pragma once

#include <memory>

#include "transport/bootstrap_channel.h"
#include "transport/device_ipc/device_slots.h"
#include "transport/device_messages.h"

namespace myext {

// For ranks that share one GPU: the host's collectives, on slots in device memory.
//
// Ranks wait for their own stream and then meet in host memory. No stream ever waits for a peer, so a dead
// peer cannot leave one stuck.
class DeviceIpcTransport final : public Transport {
 public:
  static bool suits(const Placement& placement) {
    return placement.on_gpu && placement.gpus == 1 && placement.hosts == 1;
  }
  static void require(const Placement& placement);
  explicit DeviceIpcTransport(const TransportContext& context);

  void run(Op& op, const WaitPolicy& policy) override;
  p2p::MessagePtr post(Op& op, OnEnd on_end) override {
    return messages_.post(op, std::move(on_end), device_, bounce_buffer_.get());
  }
  Backlog backlog() override;
  size_t device_bytes() const override {
    return bounce_memory_.nbytes() + (slot_memory_.defined() ? slot_memory_.nbytes() : 0);
  }
  void close() override;

 private:
  // Throws `Unavailable` on every rank unless all succeed.
  at::Tensor share(size_t bytes, BootstrapChannel& channel);
  // Makes room for a call whose signatures have been compared. False on every rank if there is none at all.
  bool reserve(const Signature& merged, BootstrapChannel& channel);
  // Waits for the work enqueued so far.
  void finish();
  void await_departure_of_peers();

  HostTransport& host_;
  const Topology& topology_;
  Liveness& liveness_;
  DeviceApi& api_;
  const c10::Device device_;
  DeviceSlots slots_;
  DeviceMessages messages_;
  // On rank 0, by rank: those of the bounce buffer, and then of the slots.
  std::vector<std::vector<std::string>> tickets_;
  at::Tensor bounce_memory_;
  std::unique_ptr<p2p::BounceBuffer> bounce_buffer_;
  at::Tensor slot_memory_;
  size_t slot_limit_;  // Lowered when the device runs out of memory.
  bool warned_ = false;
  StepBuilder steps_;

  std::mutex mutex_;  // For `backlog`, which any thread may call.
  Event last_use_;
};

}  // namespace myext
