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
  Router(GroupResources resources, std::string gpu_route);

  HostTransport& host() const { return *host_; }
  // Null unless the group spans hosts.
  const NetworkEngine* engine() const { return resources_.engine.get(); }
  DeviceApi& device_api() const { return *resources_.device_api; }
  // Null until it is chosen.
  Transport* gpu() const { return chosen_ ? gpu_.get() : nullptr; }
  std::string_view gpu_route() const { return chosen_ ? gpu_route_->name : ""; }
  c10::Device device() const { return device_; }
  // Collective, with the queue's turn.
  void choose_gpu_route(const Op& op, const WaitPolicy& policy);

  // Null if the route is yet to be chosen.
  Transport* for_collective(const Op& op) const {
    return op.signature.on_gpu && op.signature.kind != Kind::kSparseAllReduce ? gpu() : host_.get();
  }
  // Send and recv involve two ranks, which cannot choose for all. If any GPU message comes before the choice,
  // its other end may come after it, so all of that group's GPU messages keep to the last route.
  Transport& for_message(const Op& op);
  bool launches_messages() const {
    return gpu() != nullptr && !early_messages_ && gpu_->launcher() != nullptr;
  }

 private:
  Placement locate(c10::Device device, BootstrapChannel& channel) const;
  const Route* first_choice(const Placement& placement) const;

  GroupResources resources_;
  const std::string setting_;
  const std::unique_ptr<HostTransport> host_;
  const std::unique_ptr<Transport> last_resort_;

  std::mutex choosing_;
  std::atomic<bool> chosen_{false};
  std::atomic<bool> early_messages_{false};
  c10::Device device_ = c10::kCPU;
  const Route* gpu_route_ = nullptr;
  std::unique_ptr<Transport> gpu_;
};

}  // namespace myext
