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

// The best first. The last one serves any GPU tensors.
std::span<const Route> routes();
// For GPU messages in a group that has no route, so the ranks need not make it together. `setting` is as for
// a `Router`.
std::unique_ptr<Transport> create_for_early_messages(const TransportContext& context,
                                                     std::string_view setting);

}  // namespace myext
