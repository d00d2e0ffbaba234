#include "runtime/router.h"

#include <algorithm>
#include <set>

#include "transport/bootstrap_channel.h"

namespace myext {
namespace {

// The table has one for every placement.
const Route* first_suited(const Route* from, const Placement& placement) {
  while (!from->suits(placement)) ++from;
  return from;
}

std::unique_ptr<HostTransport> create_host_transport(GroupResources& resources) {
  const Topology& topology = resources.control->topology;
  const Route* route = first_suited(routes().data(), {.ranks = topology.size(), .hosts = topology.hosts()});
  return std::unique_ptr<HostTransport>(static_cast<HostTransport*>(route->create({resources}).release()));
}

int count_distinct(const std::vector<std::string>& names) {
  return static_cast<int>(std::set(names.begin(), names.end()).size());
}

}  // namespace

Router::Router(GroupResources resources, std::string gpu_route, const std::atomic<Duration>& timeout)
    : resources_(std::move(resources)),
      setting_(std::move(gpu_route)),
      host_(create_host_transport(resources_)) {
  resources_.timeout = &timeout;
}

c10::SmallVector<Transport*, 2> Router::gpu_transports() const {
  c10::SmallVector<Transport*, 2> made;
  if (chosen_) made.push_back(gpu_.get());
  if (has_early_) made.push_back(early_.get());
  return made;
}

Placement Router::locate(c10::Device device, BootstrapChannel& channel) const {
  const DeviceLocation own = device_api().locate(device);
  return {.ranks = host_->topology().size(),
          .hosts = host_->topology().hosts(),
          .on_gpu = true,
          .gpus = count_distinct(channel.all_gather(own.gpu)),
          .cards = count_distinct(channel.all_gather(own.card)),
          .has_nccl = channel.all(own.has_nccl)};
}

const Route* Router::first_choice(const Placement& placement) const {
  const auto forced = std::ranges::find(routes(), setting_, &Route::name);
  if (forced == routes().end()) return first_suited(routes().data(), placement);
  try {
    forced->require(placement);
  } catch (const std::invalid_argument& error) {
    throw std::invalid_argument("MYEXT_GPU_ROUTE=" + setting_ + " " + error.what());
  }
  return &*forced;
}

void Router::choose_gpu_route(const Op& op, const WaitPolicy& policy) {
  host_->compare(op, policy);
  const std::scoped_lock lock(choosing_);
  if (chosen_) return;
  device_ = op.device;
  BootstrapChannel channel(*host_, policy);
  const Placement placement = locate(device_, channel);
  early_messages_ = !channel.all(!early_messages_);
  const bool eager = channel.all(eager_);
  for (gpu_route_ = first_choice(placement); !gpu_;) {
    try {
      gpu_ = gpu_route_->create({resources_, host_.get(), &channel, device_, eager});
    } catch (const Unavailable& cause) {
      gpu_route_ = first_suited(gpu_route_ + 1, placement);
      if (host_->topology().rank() != 0) continue;
      device_api().warn(c10::str("myext: ", host_->topology().title(), " takes the slower \"",
                                 gpu_route_->name, "\" route, because ", cause.what()));
    }
  }
  chosen_ = true;
}

Transport& Router::for_message(const Op& op) {
  if (!op.signature.on_gpu) return *host_;
  if (!has_early_ && (!chosen_ || early_messages_)) {
    const std::scoped_lock lock(choosing_);
    if (!chosen_) early_messages_ = true;
    if (early_messages_ && !early_) early_ = create_for_early_messages({resources_, host_.get()}, setting_);
    has_early_ = early_ != nullptr;
  }
  return has_early_ ? *early_ : *gpu_;
}

}  // namespace myext
