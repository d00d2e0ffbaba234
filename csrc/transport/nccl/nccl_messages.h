#pragma once

#include "transport/device_messages.h"
#include "transport/nccl/nccl_comm.h"
#include "transport/nccl/stream_launch.h"

namespace myext {

// What a group's NCCL of all ranks and its links have in common.
struct MessageContext {
  explicit MessageContext(const TransportContext& context);

  // As `DeviceApi::create_nccl`.
  std::shared_ptr<NcclComm> create_comm(c10::Device device, const std::vector<int>& ranks,
                                        const std::string& part) const;
  // Has the hosts compare the two ends of a message while NCCL moves it. A mismatch fails the group.
  void announce(const Op& op, bool on_link, StreamLaunch& launch) const;
  // Enqueues the messages on `nccl`: as one batch, or a single one, whose peer has the rank `peer` there.
  void enqueue(c10d::Backend& nccl, c10::Device device, std::span<Op> ops, std::optional<int> peer) const;
  p2p::MessagePtr post_on_host(Op& op, Transport::OnEnd on_end);

  HostTransport& host;
  const Topology& topology;
  ControlBlock& control;
  DeviceApi& api;
  const std::atomic<Duration>& timeout;
  const bool compares;
  DeviceMessages on_host;
};

}  // namespace myext
