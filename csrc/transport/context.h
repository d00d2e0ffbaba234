#pragma once

#include <atomic>
#include <memory>

#include "control/control_block.h"
#include "transport/device.h"
#include "transport/network_engine.h"

namespace myext {

class BootstrapChannel;
class HostTransport;

// How far the ranks' calls are compared. Those for NCCL are not, in the background, or before it gets them.
enum class Checks : uint8_t { kHost, kNetwork, kAll };

// How busy a host is. Its ranks agree on this.
struct HostLoad {
  int cores;      // That the host's ranks may use between them.
  int job_ranks;  // On this host, in or out of this group.

  bool crowded() const { return job_ranks > cores; }
  int cores_per_rank() const { return cores / job_ranks; }
};

// What a group's set-up provides for its transports.
struct GroupResources {
  std::shared_ptr<ControlBlock> control;
  HostLoad load;
  Checks checks;
  std::shared_ptr<NetworkEngine> engine;  // If the group spans hosts.
  std::unique_ptr<DeviceApi> device_api;
  const std::atomic<Duration>* timeout = nullptr;  // The group's, which may change.
};

// What a transport is made from. All but the first are for those of GPU tensors.
struct TransportContext {
  GroupResources& resources;
  HostTransport* host = nullptr;
  BootstrapChannel* channel = nullptr;
  c10::Device device = c10::kCPU;
  bool eager = false;  // The user has bound the group to the device.

  ControlBlock& control() const { return *resources.control; }
};

}  // namespace myext
