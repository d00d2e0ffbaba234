#include "gpu/router.h"

namespace myext::gpu {

void Router::decide(c10::Device device, Council& council) {
  const std::scoped_lock lock(deciding_);
  if (route_ != Route::kUndecided) return;
  device_ = device;
  Route route = platform_->choose_route(council.exchange({platform_->locate(device)}));
  early_messages_ =
      !std::ranges::all_of(council.exchange({early_messages_ ? "early" : ""}), &std::string::empty);
  if (route == Route::kShared) {
    shared_ = SharedDevice::create(rounds_, health_.roster(), device, *platform_, council);
    if (!shared_) route = Route::kHost;
  } else if (route == Route::kNccl) {
    nccl_ = std::make_unique<NcclRoute>(health_, platform_->create_nccl(), device);
  }
  route_ = route;
}

Route Router::route_for_message() {
  if (route_ == Route::kUndecided) {
    const std::scoped_lock lock(deciding_);
    if (route_ == Route::kUndecided) early_messages_ = true;
  }
  return early_messages_ ? Route::kHost : route_.load();
}

}  // namespace myext::gpu
