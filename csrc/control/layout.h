#pragma once

#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>

#include "common/bytes.h"
#include "common/envelope.h"
#include "common/failure.h"
#include "common/signature.h"
#include "control/mailbox.h"
#include "control/wait.h"

namespace myext {

// Words with different writers stay this far apart, because CPUs fetch cache lines in pairs.
inline constexpr size_t kApart = 128;

// The first failure on this host, for all its ranks to repeat.
struct FailureRecord {
  enum State : uint8_t { kEmpty, kClaimed, kWritten };
  std::atomic<State> state;
  Cause cause;
  uint16_t lost_count;
  uint32_t length;
  std::array<LostRank, kMaxLostRanks> lost;
  std::array<char, 16 * kKiB> text;
};

// Who came last to a call, among the ranks of all hosts. The host's leader finds that out for the others.
struct Latecomer {
  std::atomic<uint64_t> round;  // The call's first.
  std::atomic<int> rank;
  std::atomic<Clock::duration> delay;  // After this host was complete.
};

struct HostBlock {
  SegmentHeader header;
  alignas(kApart) Doorbell round_bell;
  // Of the last round in which a rank slept: round * kMaxRanksPerHost + the local rank that came last.
  std::atomic<uint64_t> waker;
  alignas(kApart) Latecomer latecomer;
  // The last stall warning about a collective, and about one handed to NCCL.
  alignas(kApart) std::array<std::atomic<uint64_t>, 2> warnings;
  alignas(kApart) FailureRecord failure;
};

struct alignas(kApart) RoundFlag {
  std::atomic<uint64_t> round;
  Signature signature;
};
static_assert(sizeof(Signature) + sizeof(uint64_t) <= kCacheLine);

// A value that is read while it may be written, and may then come out mixed.
template <class T>
class SharedWords {
 public:
  void store(const T& value) {
    Words words;
    std::memcpy(words.data(), &value, sizeof(words));
    for (size_t index = 0; index < words.size(); ++index) {
      words_[index].store(words[index], std::memory_order_relaxed);
    }
  }
  T load() const {
    Words words;
    std::ranges::copy(words_, words.begin());
    T value;
    std::memcpy(static_cast<void*>(&value), words.data(), sizeof(words));
    return value;
  }

 private:
  using Words = std::array<uint64_t, sizeof(T) / sizeof(uint64_t)>;
  std::array<std::atomic<uint64_t>, sizeof(T) / sizeof(uint64_t)> words_;
};

// Read by others only when something is wrong, so keeping it up to date costs no cache misses.
struct alignas(kApart) Status {
  std::atomic<Presence> intent;  // What a released lock means: kHere stands for a death.
  std::atomic<uint64_t> entered;
  std::atomic<uint64_t> finished;
  std::atomic<uint64_t> delegated;
  SharedWords<Signature> last;
  alignas(kApart) std::atomic<Clock::time_point> heartbeat;  // These two are the monitor's.
  SharedWords<Stall> stall;
  std::atomic<Clock::time_point> resumed_at;
};

// All but the bell is written by its rank alone.
struct RankBlock {
  std::array<RoundFlag, 2> flags;
  Status status;
  alignas(kApart) std::atomic<int> core;  // Where the rank last ran.
  alignas(kApart) Doorbell message_bell;
  alignas(kApart) Description description;

  // How many rounds the rank has entered.
  uint64_t rounds() const { return std::max(flags[0].round.load(), flags[1].round.load()); }
};

struct alignas(kCacheLine) Cell {
  std::atomic<uint64_t> stamp;  // How many cells the sender had filled, this one included.
  Envelope envelope;
};

inline constexpr size_t kCellsPerRing = 8;

// A queue from one rank to another.
struct Ring {
  std::array<Cell, kCellsPerRing> cells;
  alignas(kApart) std::atomic<uint64_t> taken;
};

// Where everything lies in a host's segment. It follows from the number of ranks alone, so no offset is ever
// read from memory that peers can write. After the header, all zeros is the initial state.
class Layout {
 public:
  static constexpr size_t kSlotBytes = kMiB;

  static constexpr size_t bytes_for(int local_size) { return Layout(nullptr, local_size).end_; }

  constexpr Layout(std::byte* base, int local_size)
      : base_(base),
        local_size_(local_size),
        cell_bytes_(std::min(64 * kKiB, round_down_to_line(kBounceBytes / local_size_ / kCellsPerRing))),
        rings_(sizeof(HostBlock) + local_size_ * sizeof(RankBlock)),
        slots_(ceil_div(rings_ + local_size_ * local_size_ * sizeof(Ring), kPage) * kPage),
        bounce_(slots_ + local_size_ * 2 * kSlotBytes),
        mailboxes_(bounce_ + local_size_ * local_size_ * kCellsPerRing * cell_bytes_),
        end_(mailboxes_ + local_size_ * sizeof(Mailbox)) {}

  SegmentHeader header() const {
    return {.local_size = static_cast<uint32_t>(local_size_),
            .first_mailbox = mailboxes_,
            .mailbox_bytes = sizeof(Mailbox)};
  }

  HostBlock& host() const { return *reinterpret_cast<HostBlock*>(base_); }
  RankBlock& rank(int local_rank) const {
    return reinterpret_cast<RankBlock*>(base_ + sizeof(HostBlock))[local_rank];
  }
  int local_size() const { return static_cast<int>(local_size_); }
  Bytes slots() const { return {base_ + slots_, bounce_ - slots_}; }
  Ring& ring(int from, int to) const {
    return reinterpret_cast<Ring*>(base_ + rings_)[to * local_size_ + from];
  }
  Bytes bounce_buffers() const { return {base_ + bounce_, mailboxes_ - bounce_}; }
  Mailbox& mailbox(int local_rank) const {
    return reinterpret_cast<Mailbox*>(base_ + mailboxes_)[local_rank];
  }

 private:
  static constexpr size_t kPage = 4 * kKiB;
  static constexpr size_t kBounceBytes = 1536 * kKiB;

  std::byte* base_;
  size_t local_size_;
  size_t cell_bytes_;
  size_t rings_;
  size_t slots_;
  size_t bounce_;
  size_t mailboxes_;
  size_t end_;
};

static_assert(Layout::bytes_for(1) <= 4 * kMiB && Layout::bytes_for(6) <= 6 * (4 * kMiB) &&
              Layout::bytes_for(kMaxRanksPerHost) <= kMaxRanksPerHost * (4 * kMiB));

}  // namespace myext
