#pragma once

#include "common/bytes.h"

// A core prefetches only so far ahead in one run of addresses, which bounds its speed from another core's
// cache or from memory. So large copies and sums advance through several parts of their range at once.
namespace myext {

inline constexpr size_t kStrands = 4;

// The distance between the strands of a range; 0 if it is too short. They cover its first kStrands times that
// many bytes. An odd number of KiB puts them in different cache sets.
constexpr size_t strand_length(size_t bytes) {
  const size_t kibs = bytes / kStrands / kKiB;
  return kibs < 3 ? 0 : ((kibs - 1) | 1) * kKiB;
}

}  // namespace myext
