#pragma once

#include <deque>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "cpu/collectives.h"
#include "cpu/host_slots.h"
#include "harness.h"
#include "shm/mailbox.h"

// A host whose ranks are threads, so that ThreadSanitizer sees both sides of the shared memory.
namespace myext::testing {

using Values = std::vector<uint32_t>;

inline constexpr cpu::Tuning kHostTuning = cpu::Tuning::for_host(shm::Layout::kSlotBytes);
inline constexpr shm::Patience kPatient{.timeout = 60s};

inline Values values_of(size_t count, uint32_t key) {
  Values values(count);
  std::iota(values.begin(), values.end(), key * 2654435761U);
  return values;
}

inline Bytes memory_of(Values& values) { return std::as_writable_bytes(std::span(values)); }

inline void on_threads(int tasks, const std::function<void(int)>& body) {
  std::vector<std::jthread> threads;
  for (int task = 0; task < tasks; ++task) threads.emplace_back(body, task);
}

inline Roster roster_of(int rank, int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return {"default", rank, ranks, std::vector<int>(size), {"here"}};
}

struct Rank {
  Rank(int rank, int size, const os::Segment& segment, const cpu::Tuning& tuning)
      : rank(rank),
        size(size),
        roster(roster_of(rank, size)),
        health(roster, segment),
        rounds(health),
        slots(rounds, health, tuning, on_threads),
        mailbox(health) {}

  // As the binding runs a collective. Without a step it is only compared, like a barrier.
  void run(const Signature& signature, const cpu::Step& step = {}) {
    const Call call{signature, nullptr};
    health.enter(signature);
    rounds.begin(call, patience);
    if (step.kind != Kind::kNone) cpu::run(slots, step);
    rounds.settle();
    health.finish();
  }

  void barrier() { run({.kind = Kind::kBarrier}); }

  void all_reduce(Values& values) {
    const std::array pieces{memory_of(values)};
    run({.kind = Kind::kAllReduce,
         .reduce = ReduceKind::kSum,
         .dtype = DType::UInt32,
         .count = values.size()},
        {Kind::kAllReduce, cpu::kEveryone, {ReduceKind::kSum, DType::UInt32}, pieces, pieces});
  }

  const int rank;
  const int size;
  const Roster roster;
  shm::Health health;
  shm::Rounds rounds;
  cpu::HostSlots slots;
  shm::Mailbox mailbox;
  shm::Patience patience = kPatient;
};

class Host {
 public:
  explicit Host(int size, const cpu::Tuning& tuning = kHostTuning)
      : segment_(os::Segment::create_file(shm::Layout::bytes_for(size)), shm::Layout::bytes_for(size)) {
    for (int rank = 0; rank < size; ++rank) ranks_.emplace_back(rank, size, segment_, tuning);
  }

  void run(const std::function<void(Rank&)>& body) {
    on_threads(static_cast<int>(ranks_.size()), [&](int rank) { body(ranks_[rank]); });
  }
  // What the kernel does when the rank's process ends.
  void kill(const Rank& rank) { segment_.vacate(rank.rank); }

 private:
  os::Segment segment_;
  std::deque<Rank> ranks_;
};

inline void check_fails(Cause cause, const std::string& words, const std::function<void()>& body) {
  try {
    body();
  } catch (const Failure& failure) {
    context = failure.what();
    CHECK(failure.cause() == cause && context.find(words) != std::string::npos);
    return;
  }
  context = "expected: " + words;
  CHECK(!"a failure");
}

}  // namespace myext::testing
