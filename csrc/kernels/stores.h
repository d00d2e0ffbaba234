#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "common/bytes.h"
#include "common/clock.h"

namespace myext::kernels {

// memcpy for data that comes from another core or goes to one. `uncached` writes past the cache, where the
// CPU can.
void copy(std::byte* to, const std::byte* from, size_t bytes, bool uncached);

// Moves what `slot` holds to `got`, and copies `next` into both `slot` and `kept`, in one pass.
void trade(std::byte* slot, std::byte* got, const std::byte* next, std::byte* kept, size_t bytes);

// Chooses how to write memory that another rank will read.
//
// Through the cache is quickest if the two cores share one. If they do not (other sockets or chiplets), each
// line must first be fetched back from its last reader, and going through main memory is three times as fast.
// Threads migrate and hypervisors hide the topology, so this times both ways now and then.
class StoreChooser {
 public:
  // Calls write(uncached).
  template <class Write>
  void store(size_t bytes, const Write& write) {
    if (bytes < kLeastBytes) return write(false);
    const unsigned step = step_++ % kCycle;
    if (step >= 2 * kTrials) return write(uncached_);
    const bool uncached = step >= kTrials;
    const Clock::time_point start = Clock::now();
    write(uncached);
    // Only the last few count, since the first lap over the buffers finds them as the other way left them.
    costs_[uncached][step % kCounted] =
        static_cast<double>((Clock::now() - start).count()) / static_cast<double>(bytes);
    if (step + 1 == 2 * kTrials) uncached_ = typical(costs_[0]) > kAdvantage * typical(costs_[1]);
  }

 private:
  static constexpr size_t kLeastBytes = 16 * kKiB;
  static constexpr unsigned kCounted = 4;
  static constexpr unsigned kTrials = 12;
  static constexpr unsigned kCycle = 512;
  static constexpr double kAdvantage = 1.75;  // The reader pays for uncached stores too.

  using Costs = std::array<double, kCounted>;

  // Neither the worst, which an interrupt may have hit, nor the best, which may follow a read of those lines.
  static double typical(Costs costs) {
    std::ranges::sort(costs);
    return costs[kCounted / 2];
  }

  unsigned step_ = 0;
  std::array<Costs, 2> costs_{};
  bool uncached_ = false;
};

}  // namespace myext::kernels
