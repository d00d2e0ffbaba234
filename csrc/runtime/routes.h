#pragma once

#include <memory>
#include <span>
#include <string_view>

#include "transport/context.h"
#include "transport/transport.h"

namespace myext {

// A transport under the name that users know it by.
struct Route {
  std::string_view name;
  bool (*suits)(const Placement&);
  void (*require)(const Placement&);
  std::unique_ptr<Transport> (*create)(const TransportContext&);
};

// The best first. The last one serves any GPU tensors, and the ranks need not make it together.
std::span<const Route> routes();

}  // namespace myext
