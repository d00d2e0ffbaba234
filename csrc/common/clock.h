#pragma once

#include <chrono>

namespace myext {

using Clock = std::chrono::steady_clock;
using Duration = std::chrono::milliseconds;
using namespace std::chrono_literals;

// How often anything that is blocked looks for dead peers, timeouts and Ctrl-C.
inline constexpr Duration kTick = 50ms;

// In milliseconds, so that comparing it with a timeout of centuries cannot overflow.
inline Duration since(Clock::time_point start) {
  return std::chrono::duration_cast<Duration>(Clock::now() - start);
}

}  // namespace myext
