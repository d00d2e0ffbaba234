#pragma once

#include <set>
#include <string>

namespace myext::os {

// Such as "192.0.2.1:40000".
using SocketAddresses = std::set<std::string>;

// Where this process accepts TCP connections.
SocketAddresses listening_addresses();
// The interface that has the address of this host's name, or else the loopback. That is Gloo's rule.
std::string interface_of_host_name();

// While it lives, a forked child closes its copy of each socket that has an end at one of these addresses.
// Other hosts learn of a death when its connections close, which a DataLoader worker must not prevent.
class ClosedOnFork {
 public:
  explicit ClosedOnFork(SocketAddresses addresses);
  ~ClosedOnFork();
  ClosedOnFork(const ClosedOnFork&) = delete;
  ClosedOnFork& operator=(const ClosedOnFork&) = delete;

 private:
  static void close_all();

  const SocketAddresses addresses_;
};

}  // namespace myext::os
