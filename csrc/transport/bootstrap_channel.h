#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "transport/host_transport.h"

namespace myext {

// Lets the ranks agree on things within a call that is already running.
class BootstrapChannel {
 public:
  BootstrapChannel(HostTransport& host, const WaitPolicy& policy) : host_(host), policy_(policy) {}

  // Rank r gets `texts[r]` of every rank. A text has less than 4 KiB, and no null character.
  std::vector<std::string> all_to_all(const std::vector<std::string>& texts);
  std::vector<std::string> all_gather(const std::string& text) {
    return all_to_all(std::vector(host_.topology().size(), text));
  }
  // Whether it holds on every rank.
  bool all(bool holds) { return std::ranges::all_of(all_gather(holds ? "" : "no"), &std::string::empty); }
  void barrier() { all_gather(""); }
  const WaitPolicy& policy() const { return policy_; }

 private:
  HostTransport& host_;
  const WaitPolicy& policy_;
};

}  // namespace myext
