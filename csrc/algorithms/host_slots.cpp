#include "algorithms/host_slots.h"

namespace myext::algorithms {
namespace {

constexpr size_t kLeastBytesPerThread = 64 * kKiB;
// Once the outputs of all ranks come to this, they leave the shared cache anyway, so reading each line only
// to overwrite it would be wasted.
constexpr size_t kCachedOutputBytes = 16 * kMiB;

}  // namespace

HostSlots::HostSlots(Rounds& rounds, const Topology& topology, Bytes memory, const Tuning& tuning,
                     ParallelFor parallel_for)
    : Slots(rounds, topology.local_rank(), topology.local_size()), parallel_for_(parallel_for) {
  assign(memory.data(), tuning);
}

template <class Body>
void HostSlots::share_out(size_t bytes, const Body& body) {
  const size_t tasks = std::min<size_t>(threads_, bytes / kLeastBytesPerThread);
  if (tasks <= 1) return body(0, bytes);
  const size_t share = round_up_to_line(ceil_div(bytes, tasks));
  parallel_for_(static_cast<int>(tasks),
                [&](int task) { body(task * share, std::min(bytes, (task + 1) * share)); });
}

void HostSlots::expect_output(size_t bytes) { bypass_cache_ = bytes * local_size() >= kCachedOutputBytes; }

void HostSlots::copy(std::byte* to, const std::byte* from, size_t bytes, bool uncached) {
  share_out(bytes, [&](size_t begin, size_t end) {
    kernels::copy(to + begin, from + begin, end - begin, uncached);
  });
}

void HostSlots::copy_in(std::byte* to, const std::byte* from, size_t bytes) {
  stores_.store(bytes, [&](bool uncached) { copy(to, from, bytes, uncached); });
}

void HostSlots::copy_out(std::byte* to, const std::byte* from, size_t bytes) {
  copy(to, from, bytes, bypass_cache_);
}

// The outbox of one of two ranks is its inbox, so each line is fetched once and rewritten while it is at
// hand.
void HostSlots::trade(Bytes got, Bytes next, Bytes kept) {
  if (bypass_cache_ || got.size() != next.size() || kept.data() == next.data())
    return Slots::trade(got, next, kept);
  share_out(got.size(), [&](size_t begin, size_t end) {
    kernels::trade(outbox() + begin, got.data() + begin, next.data() + begin, kept.data() + begin,
                   end - begin);
  });
}

void HostSlots::fold(const kernels::Fold& job) {
  share_out(job.end - job.begin, [&](size_t begin, size_t end) {
    kernels::Fold share = job;
    share.begin = job.begin + begin;
    share.end = job.begin + end;
    kernels::fold(share);
  });
}

}  // namespace myext::algorithms
