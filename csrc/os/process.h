#pragma once

#include <cstdint>

#include "core/clock.h"

namespace myext::os {

// Tells whether an object has been carried into a forked child, where its threads and mappings do not exist.
class ForkDetector {
 public:
  ForkDetector();
  bool forked() const;

 private:
  uint64_t generation_;
};

// Notes the time of each SIGINT, and passes the signal on to the handler that is installed now.
void watch_sigint();
Clock::time_point last_sigint();

}  // namespace myext::os
