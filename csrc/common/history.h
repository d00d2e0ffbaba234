#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cstdint>
#include <mutex>
#include <vector>

#include "common/signature.h"

namespace myext {

// A group's most recent operations, and totals over all of them.
class History {
 public:
  static constexpr size_t kLeastKept = 128;
  static constexpr uint64_t kNoTicket = UINT64_MAX;

  enum class State : uint8_t { kPending, kDone, kFailed, kDelegated };

  struct Sizes {
    uint64_t bytes = 0;   // The larger of this rank's input and output.
    uint64_t inputs = 0;  // These two count elements.
    uint64_t outputs = 0;
  };

  // What pairs a send with its recv.
  struct Match {
    int peer = kNoRank;
    uint64_t number = 0;  // Among the sender's messages, from 1; 0 until it is known.
  };

  struct Record {
    uint64_t ticket = 0;
    uint64_t order = 0;     // Counts the operations of all this process's groups.
    uint64_t sequence = 0;  // As in error messages; 0 for send, recv and calls handed to NCCL.
    Signature signature;
    Sizes sizes;
    Match match;
    int64_t opened_at = 0;
    int64_t closed_at = 0;
    State state = State::kPending;
  };

  struct Total {
    uint64_t calls = 0;
    uint64_t bytes = 0;
  };

  // Records get the time that was set last, which spares each call a look at the clock.
  static void set_time(int64_t nanoseconds) { time_.store(nanoseconds, std::memory_order_relaxed); }
  // The `order` of the next record.
  static uint64_t next_order() { return next_order_; }

  // Call it before the first operation. The memory is taken as it is needed.
  void keep_at_least(size_t records) {
    const std::scoped_lock lock(mutex_);
    mask_ = std::bit_ceil(std::max(records, kLeastKept)) - 1;
  }

  // Returns the ticket for `close`.
  uint64_t open(const Signature& signature, uint64_t sequence, const Sizes& sizes) {
    const std::scoped_lock lock(mutex_);
    if (opened_ <= mask_) records_.emplace_back();
    Total& total = totals_[static_cast<size_t>(signature.kind)];
    ++total.calls;
    total.bytes += sizes.bytes;
    records_[opened_ & mask_] = {.ticket = opened_,
                                 .order = next_order_.fetch_add(1, std::memory_order_relaxed),
                                 .sequence = sequence,
                                 .signature = signature,
                                 .sizes = sizes,
                                 .match = {signature.root},
                                 .opened_at = time_.load(std::memory_order_relaxed)};
    return opened_++;
  }

  void close(uint64_t ticket, State state, const Match* match = nullptr) {
    if (ticket == kNoTicket) return;
    const std::scoped_lock lock(mutex_);
    Record& record = records_[ticket & mask_];
    if (record.ticket != ticket) return;
    record.state = state;
    record.closed_at = time_.load(std::memory_order_relaxed);
    if (match != nullptr) record.match = *match;
  }

  // Oldest first.
  std::vector<Record> recent(size_t limit = kLeastKept) const {
    const std::scoped_lock lock(mutex_);
    std::vector<Record> records;
    for (uint64_t ticket = opened_ - std::min(records_.size(), limit); ticket < opened_; ++ticket) {
      records.push_back(records_[ticket & mask_]);
    }
    return records;
  }

  std::array<Total, kKinds> totals() const {
    const std::scoped_lock lock(mutex_);
    return totals_;
  }

 private:
  static inline std::atomic<int64_t> time_{0};
  static inline std::atomic<uint64_t> next_order_{0};

  mutable std::mutex mutex_;
  uint64_t opened_ = 0;
  uint64_t mask_ = kLeastKept - 1;
  std::vector<Record> records_;
  std::array<Total, kKinds> totals_{};
};

}  // namespace myext
