#include "cpu/host_slots.h"

#include <cstring>

#include "cpu/lanes.h"

namespace myext::cpu {
namespace {

constexpr size_t kLeastBytesPerThread = 64 * kKiB;
// An output beyond this leaves the cache anyway.
constexpr size_t kCachedOutputBytes = 16 * kMiB;

// Writes past the cache, which saves reading each line from memory only to overwrite it.
void copy_uncached(std::byte* to, const std::byte* from, size_t bytes) {
  size_t done = 0;
#ifdef __x86_64__
  done = std::min(bytes, -reinterpret_cast<uintptr_t>(to) % kCacheLine);
  std::memcpy(to, from, done);
  for (const size_t end = done + round_down_to_line(bytes - done); done < end; done += sizeof(__m128i)) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to + done),
                     _mm_loadu_si128(reinterpret_cast<const __m128i*>(from + done)));
  }
  _mm_sfence();
#endif
  std::memcpy(to + done, from + done, bytes - done);
}

}  // namespace

HostSlots::HostSlots(shm::Rounds& rounds, const shm::Health& health, const Tuning& tuning,
                     ParallelFor parallel_for)
    : Slots(rounds, health.roster().seat(), health.roster().seats()), parallel_for_(parallel_for) {
  assign(health.layout().slots().data(), tuning);
}

template <class Body>
void HostSlots::share_out(size_t bytes, const Body& body) {
  const size_t tasks = std::min<size_t>(threads_, bytes / kLeastBytesPerThread);
  if (tasks <= 1) return body(0, bytes);
  const size_t share = round_up_to_line(ceil_div(bytes, tasks));
  parallel_for_(static_cast<int>(tasks),
                [&](int task) { body(task * share, std::min(bytes, (task + 1) * share)); });
}

void HostSlots::expect_output(size_t bytes) { bypass_cache_ = bytes >= kCachedOutputBytes; }

void HostSlots::copy(std::byte* to, const std::byte* from, size_t bytes) {
  share_out(bytes, [&](size_t begin, size_t end) { std::memcpy(to + begin, from + begin, end - begin); });
}

void HostSlots::copy_out(std::byte* to, const std::byte* from, size_t bytes) {
  if (!bypass_cache_) return copy(to, from, bytes);
  share_out(bytes, [&](size_t begin, size_t end) { copy_uncached(to + begin, from + begin, end - begin); });
}

void HostSlots::fold(const Fold& job) {
  share_out(job.end - job.begin, [&](size_t begin, size_t end) {
    Fold share = job;
    share.begin = job.begin + begin;
    share.end = job.begin + end;
    cpu::fold(share);
  });
}

}  // namespace myext::cpu
