#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "common/failure.h"
#include "common/topology.h"
#include "control/layout.h"
#include "os/segment.h"
#include "os/sockets.h"

namespace myext {

// Which ranks are still there. Thread-safe.
class Liveness {
 public:
  // From now on the other ranks see this one as alive.
  Liveness(const Topology& topology, const os::Segment& segment, const Layout& layout);

  // Says how to read this rank's disappearance from now on.
  void declare(Presence intent) { own_status().intent = intent; }
  // Takes over a listening socket, by which other hosts see what the lock shows on this one.
  void hold_lifeline(int descriptor, std::string address) {
    lifeline_.emplace(descriptor, std::move(address));
  }
  void leave();

  // For a rank on another host this is what was last heard of it.
  RankStatus status(int rank) const;
  void record_remote_departure(int rank, const RankStatus& status);
  RankStatuses remote_departures() const;

 private:
  class Lifeline {
   public:
    Lifeline(int descriptor, std::string address) : descriptor_(descriptor), guard_({std::move(address)}) {}
    ~Lifeline();
    Lifeline(const Lifeline&) = delete;
    Lifeline& operator=(const Lifeline&) = delete;

   private:
    const int descriptor_;
    const os::ClosedOnFork guard_;
  };

  Status& own_status() const { return layout_.rank(topology_.local_rank()).status; }

  const Topology& topology_;
  const os::Segment& segment_;
  const Layout layout_;
  mutable std::mutex mutex_;
  std::map<int, RankStatus> remote_departures_;
  std::optional<Lifeline> lifeline_;
};

}  // namespace myext
