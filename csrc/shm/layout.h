#pragma once

#include <array>
#include <atomic>
#include <cstdint>

#include "core/bytes.h"
#include "core/failure.h"
#include "core/signature.h"
#include "shm/wait.h"

namespace myext::shm {

// Words with different writers stay this far apart, because CPUs fetch cache lines in pairs.
inline constexpr size_t kApart = 128;

// The first failure on this host, for all its ranks to repeat.
struct FailureRecord {
  enum State : uint8_t { kEmpty, kClaimed, kWritten };
  std::atomic<State> state;
  Cause cause;
  uint32_t length;
  std::array<char, 16 * kKiB> text;
};

struct HostBlock {
  alignas(kApart) Doorbell round_bell;
  alignas(kApart) FailureRecord failure;
};

struct alignas(kApart) RoundFlag {
  std::atomic<uint64_t> round;
  Signature signature;
};
static_assert(sizeof(Signature) + sizeof(uint64_t) <= kCacheLine);

// Read by others only when something is wrong, so keeping it up to date costs no cache misses.
struct alignas(kApart) Status {
  std::atomic<Presence> intent;  // What a released seat lock means: kHere stands for a death.
  std::atomic<uint64_t> entered;
  std::atomic<uint64_t> finished;
  std::atomic<uint64_t> delegated;
  std::array<std::atomic<uint64_t>, sizeof(Signature) / sizeof(uint64_t)> last;
};

// All but the bell is written by the rank in that seat alone.
struct SeatBlock {
  std::array<RoundFlag, 2> flags;
  Status status;
  alignas(kApart) std::atomic<int> core;  // Where the rank last ran.
  alignas(kApart) Doorbell mail_bell;
  alignas(kApart) Description description;
};

// The header of a message between two ranks, on either path.
struct Envelope {
  enum Type : uint8_t { kWhole, kOffer, kAccept, kData };
  Type type = kWhole;
  DType dtype = DType::Byte;
  uint8_t on_device = 0;
  int32_t tag = 0;
  uint64_t id = 0;
  uint64_t count = 0;
  uint64_t length = 0;  // Bytes that come with this envelope.
};

struct alignas(kCacheLine) Cell {
  std::atomic<uint64_t> stamp;  // How many cells the sender had filled, this one included.
  Envelope envelope;
};

inline constexpr size_t kCellsPerRing = 8;

// A queue from one seat to another.
struct Ring {
  std::array<Cell, kCellsPerRing> cells;
  alignas(kApart) std::atomic<uint64_t> taken;
};

// Where everything lies in a host's segment. It follows from the number of seats alone, so no offset is ever
// read from memory that peers can write. All zeros is the initial state.
class Layout {
 public:
  static constexpr size_t kSlotBytes = kMiB;

  static constexpr size_t bytes_for(int seats) { return Layout(nullptr, seats).end_; }

  constexpr Layout(std::byte* base, int seats)
      : base_(base),
        seats_(seats),
        cell_bytes_(std::min(64 * kKiB, round_down_to_line(kMailBytes / seats_ / kCellsPerRing))),
        rings_(sizeof(HostBlock) + seats_ * sizeof(SeatBlock)),
        slots_(ceil_div(rings_ + seats_ * seats_ * sizeof(Ring), kPage) * kPage),
        mail_(slots_ + seats_ * 2 * kSlotBytes),
        end_(mail_ + seats_ * seats_ * kCellsPerRing * cell_bytes_) {}

  HostBlock& host() const { return *reinterpret_cast<HostBlock*>(base_); }
  SeatBlock& seat(int seat) const { return reinterpret_cast<SeatBlock*>(base_ + sizeof(HostBlock))[seat]; }
  Bytes slots() const { return {base_ + slots_, mail_ - slots_}; }
  Ring& ring(int from, int to) const { return reinterpret_cast<Ring*>(base_ + rings_)[to * seats_ + from]; }
  Bytes mail() const { return {base_ + mail_, end_ - mail_}; }

 private:
  static constexpr size_t kPage = 4 * kKiB;
  static constexpr size_t kMailBytes = 1536 * kKiB;

  std::byte* base_;
  size_t seats_;
  size_t cell_bytes_;
  size_t rings_;
  size_t slots_;
  size_t mail_;
  size_t end_;
};

static_assert(Layout::bytes_for(1) <= 4 * kMiB && Layout::bytes_for(6) <= 6 * (4 * kMiB) &&
              Layout::bytes_for(kMaxRanksPerHost) <= kMaxRanksPerHost * (4 * kMiB));

}  // namespace myext::shm
