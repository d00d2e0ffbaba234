#pragma once

#include <cstdint>
#include <mutex>
#include <utility>

#include "common/clock.h"

namespace myext {

// Tells how long a counter has been seen to stand still. Thread-safe.
class StallClock {
 public:
  Duration observe(uint64_t progress) {
    constexpr Duration kLongestGap = 1s;
    const std::scoped_lock lock(mutex_);
    const Clock::time_point now = Clock::now();
    const bool watched = now - std::exchange(observed_, now) < kLongestGap;
    if (std::exchange(progress_, progress) != progress || !watched) start_ = now;
    return since(start_);
  }

  void restart() {
    const std::scoped_lock lock(mutex_);
    start_ = Clock::now();
  }

 private:
  std::mutex mutex_;
  uint64_t progress_ = 0;
  Clock::time_point start_;
  Clock::time_point observed_;
};

}  // namespace myext
