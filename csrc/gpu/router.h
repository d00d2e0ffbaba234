#pragma once

#include <atomic>
#include <memory>

#include "gpu/nccl_route.h"
#include "gpu/platform.h"
#include "gpu/shared_device.h"

namespace myext::gpu {

// Which way a group's GPU tensors go. All ranks decide it together, in the group's first GPU collective;
// until then nothing here touches a GPU.
class Router {
 public:
  Router(shm::Health& health, shm::Rounds& rounds, std::unique_ptr<Platform> platform)
      : health_(health), rounds_(rounds), platform_(std::move(platform)) {}

  Platform& platform() { return *platform_; }
  Route route() const { return route_; }
  void decide(c10::Device device, Council& council);

  // Send and recv involve two ranks, which cannot hold a vote of all. If any GPU message comes before the
  // decision, its other end may come after it, so all of that group's messages keep going through the host.
  Route route_for_message();
  bool batches_messages() const { return route_ == Route::kNccl && !early_messages_; }

  // Only once the route is decided.
  c10::Device device() const { return device_; }
  SharedDevice* shared() { return route_ == Route::kShared ? shared_.get() : nullptr; }
  NcclRoute* nccl() { return route_ == Route::kNccl ? nccl_.get() : nullptr; }

 private:
  shm::Health& health_;
  shm::Rounds& rounds_;
  std::unique_ptr<Platform> platform_;

  std::mutex deciding_;
  std::atomic<Route> route_{Route::kUndecided};
  std::atomic<bool> early_messages_{false};
  c10::Device device_ = c10::kCPU;
  std::unique_ptr<SharedDevice> shared_;
  std::unique_ptr<NcclRoute> nccl_;
};

}  // namespace myext::gpu
