#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>

#include "runtime/routes.h"
#include "transport/host_transport.h"

namespace myext {

// Owns a group's transports, and knows which one serves a call. The ranks choose the one for GPU tensors
// together, in the group's first GPU collective; until then nothing here touches a GPU.
class Router {
 public:
  // `gpu_route` is a route's name, or "auto".
  Router(GroupResources resources, std::string gpu_route, const std::atomic<Duration>& timeout);

  HostTransport& host() const { return *host_; }
  // Null unless the group spans hosts.
  const NetworkEngine* engine() const { return resources_.engine.get(); }
  DeviceApi& device_api() const { return *resources_.device_api; }
  // Null until it is chosen.
  Transport* gpu() const { return chosen_ ? gpu_.get() : nullptr; }
  std::string_view gpu_route() const { return chosen_ ? gpu_route_->name : ""; }
  c10::Device device() const { return device_; }
  // Those that have been made.
  c10::SmallVector<Transport*, 2> gpu_transports() const;
  // Says that the route is about to be chosen because the user has named the device.
  void bind_device() { eager_ = true; }
  // Collective, with the queue's turn.
  void choose_gpu_route(const Op& op, const WaitPolicy& policy);

  // Null if the route is yet to be chosen.
  Transport* for_collective(const Op& op) const {
    return op.signature.on_gpu && op.signature.kind != Kind::kSparseAllReduce ? gpu() : host_.get();
  }
  // Send and recv involve two ranks, which cannot choose for all. If any GPU message comes before the choice,
  // its other end may come after it, so all of that group's GPU messages keep to a transport that
  // decides for each two ranks.
  Transport& for_message(const Op& op);
  bool takes_batches() const { return gpu() != nullptr && !early_messages_ && gpu_->launcher() != nullptr; }

 private:
  Placement locate(c10::Device device, BootstrapChannel& channel) const;
  const Route* first_choice(const Placement& placement) const;

  GroupResources resources_;
  const std::string setting_;
  const std::unique_ptr<HostTransport> host_;

  std::mutex choosing_;
  std::atomic<bool> chosen_{false};
  std::atomic<bool> eager_{false};
  std::atomic<bool> early_messages_{false};
  std::atomic<bool> has_early_{false};
  std::unique_ptr<Transport> early_;
  c10::Device device_ = c10::kCPU;
  const Route* gpu_route_ = nullptr;
  std::unique_ptr<Transport> gpu_;
};

}  // namespace myext
