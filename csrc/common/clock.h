#pragma once

#include <chrono>
#include <cstdint>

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

inline double to_seconds(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

// Nanoseconds since 1970, which unlike `Clock` mean about the same on every host.
inline int64_t wall_time() { return std::chrono::system_clock::now().time_since_epoch() / 1ns; }

}  // namespace myext
