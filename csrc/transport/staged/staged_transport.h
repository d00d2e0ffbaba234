#pragma once

#include "transport/device_messages.h"

namespace myext {

// GPU tensors anywhere: copied to pinned host memory, and then moved as CPU tensors are.
class StagedTransport final : public Transport {
 public:
  static bool suits(const Placement& placement) { return placement.on_gpu; }
  explicit StagedTransport(const TransportContext& context) : host_(*context.host), messages_(host_) {}

  // The host transport's staging makes the copies, and each waits for the current stream.
  void run(Op& op, const WaitPolicy& policy) override { host_.run(op, policy); }
  p2p::MessagePtr post(Op& op, OnEnd on_end) override { return messages_.post(op, std::move(on_end)); }

 private:
  HostTransport& host_;
  DeviceMessages messages_;
};

}  // namespace myext
