#pragma once

#include <deque>
#include <numeric>
#include <random>
#include <thread>
#include <vector>

#include "algorithms/collectives.h"
#include "algorithms/host_slots.h"
#include "control/control_block.h"
#include "harness.h"
#include "p2p/progress_engine.h"

// A host whose ranks are threads, so that ThreadSanitizer sees both sides of the shared memory.
namespace myext::testing {

using Values = std::vector<uint32_t>;

inline constexpr algorithms::Tuning kHostTuning = algorithms::Tuning::for_host(Layout::kSlotBytes);
inline constexpr WaitPolicy kLongWait{.timeout = 60s};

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

inline Topology topology_of(int rank, int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return {"default", rank, ranks, std::vector<int>(size), {"here"}};
}

struct Rank : ControlBlock {
  Rank(int rank, int size, const std::shared_ptr<os::Segment>& memory, const algorithms::Tuning& tuning)
      : ControlBlock(topology_of(rank, size), memory),
        rank(rank),
        size(size),
        rounds(topology, layout, failure, detector),
        slots(rounds, topology, layout.slots(), tuning, on_threads),
        messages(topology, layout, failure, liveness, detector) {}

  // As a transport runs a collective. Without a step it is only compared, like a barrier.
  void run(const Signature& signature, const algorithms::Step& step = {}) {
    const Call call{signature, progress.enter(signature), nullptr};
    rounds.begin(call, policy);
    if (step.kind != Kind::kNone) algorithms::run(slots, step);
    rounds.settle();
    progress.finish();
  }

  void barrier() { run({.kind = Kind::kBarrier}); }

  void all_reduce(Values& values) {
    const std::array pieces{memory_of(values)};
    run({.kind = Kind::kAllReduce,
         .reduce = ReduceKind::kSum,
         .dtype = DType::UInt32,
         .count = values.size()},
        {Kind::kAllReduce, algorithms::kEveryone, {ReduceKind::kSum, DType::UInt32}, pieces, pieces});
  }

  const int rank;
  const int size;
  Rounds rounds;
  algorithms::HostSlots slots;
  p2p::ProgressEngine messages;
  WaitPolicy policy = kLongWait;
};

class Host {
 public:
  explicit Host(int size, const algorithms::Tuning& tuning = kHostTuning)
      : segment_(std::make_shared<os::Segment>(os::Segment::create_file(Layout::bytes_for(size)),
                                               Layout::bytes_for(size))) {
    for (int rank = 0; rank < size; ++rank) ranks_.emplace_back(rank, size, segment_, tuning);
  }

  void run(const std::function<void(Rank&)>& body) {
    on_threads(static_cast<int>(ranks_.size()), [&](int rank) { body(ranks_[rank]); });
  }
  // What the kernel does when the rank's process ends.
  void kill(const Rank& rank) { segment_->unlock(rank.rank); }

 private:
  std::shared_ptr<os::Segment> segment_;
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
