#pragma once

#include <atomic>
#include <vector>

#include "common/clock.h"
#include "common/topology.h"

namespace myext {

// How long this rank has waited for each of the others, because that one came last. Thread-safe.
class WaitTimes {
 public:
  explicit WaitTimes(const Topology& topology) : topology_(topology), ticks_(topology.size()) {}

  // Waits for this rank itself, or for no rank, do not count.
  void charge(int rank, Clock::duration time) {
    if (time <= Clock::duration::zero() || !topology_.contains(rank) || rank == topology_.rank()) return;
    ticks_[rank].fetch_add(time.count(), std::memory_order_relaxed);
  }
  double seconds(int rank) const { return to_seconds(Clock::duration(ticks_[rank])); }

 private:
  const Topology& topology_;
  std::vector<std::atomic<Clock::rep>> ticks_;
};

}  // namespace myext
