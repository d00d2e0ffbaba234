#include "runtime/routes.h"

#include <array>

#include "transport/device_ipc/device_ipc_transport.h"
#include "transport/nccl/nccl_transport.h"
#include "transport/network/network_transport.h"
#include "transport/shm/shm_transport.h"
#include "transport/staged/staged_transport.h"

namespace myext {
namespace {

template <class T>
constexpr Route route(std::string_view name) {
  return {name, T::suits, T::require, [](const TransportContext& context) -> std::unique_ptr<Transport> {
            return std::make_unique<T>(context);
          }};
}

// clang-format off
constexpr std::array kRoutes{
    route<ShmTransport>("shm"),
    route<NetworkTransport>("network"),
    route<NcclTransport>("nccl"),
    route<DeviceIpcTransport>("shared"),
    route<StagedTransport>("host"),
};
// clang-format on

}  // namespace

std::span<const Route> routes() { return kRoutes; }

std::unique_ptr<Transport> create_for_early_messages(const TransportContext& context,
                                                     std::string_view setting) {
  if (setting != "auto" && setting != "nccl") return std::make_unique<StagedTransport>(context);
  return std::make_unique<NcclTransport>(context, /*forced=*/setting == "nccl");
}

}  // namespace myext
