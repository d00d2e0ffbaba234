#pragma once

#include <algorithm>

#include "common/bytes.h"

namespace myext::algorithms {

// The one place that maps sizes to algorithms and chunks. Every rank of a host must use the same values.
struct Tuning {
  size_t capacity;        // Of one slot.
  size_t chunk;           // The most that a rank writes per round.
  size_t pipeline_chunk;  // The least worth a round of its own, when only the other side has work to do.
  size_t trade_chunk;     // The same when two ranks swap data, which from the second round on takes one pass.
  size_t direct_limit;    // Each rank reduces everything itself while it would read no more than this.

  // Chunks that stay in the core's own cache.
  static constexpr Tuning for_host(size_t capacity) {
    return {capacity, 256 * kKiB, 256 * kKiB, 64 * kKiB, 128 * kKiB};
  }
  // A round costs context switches, or a fork and join of threads, so there are fewer and larger ones.
  static constexpr Tuning for_costly_rounds(size_t capacity) {
    return {capacity, capacity, 256 * kKiB, capacity, 256 * kKiB};
  }
  // A round costs each rank a turn on the device, in which it could read hundreds of megabytes.
  static constexpr Tuning for_device(size_t capacity) {
    return {capacity, capacity, capacity, capacity, 256 * kMiB};
  }

  bool reduces_directly(size_t bytes, int local_size, bool to_one_rank) const {
    // With two ranks and one receiver, copying in on one side overlaps reducing on the other.
    return local_size == 1 || (local_size == 2 && to_one_rank) || bytes * local_size <= direct_limit;
  }

  // For data that flows one way: several chunks, so that the writer and the readers work at the same time.
  size_t one_way_chunk(size_t bytes) const { return quarter(bytes, pipeline_chunk); }
  size_t two_way_chunk(size_t bytes) const { return quarter(bytes, trade_chunk); }

  // The room for each rank, where a slot holds something for every one.
  size_t slice(int local_size) const {
    const size_t share = chunk / std::clamp(local_size - 1, 1, 4);
    return round_down_to_line(std::min(share, capacity / local_size));
  }

 private:
  size_t quarter(size_t bytes, size_t least) const {
    return std::clamp(round_up_to_line(bytes / 4), std::min(least, chunk), chunk);
  }
};

}  // namespace myext::algorithms
