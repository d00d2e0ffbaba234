#pragma once

#include <array>
#include <cstdint>
#include <mutex>
#include <vector>

#include "common/signature.h"

namespace myext {

// A group's most recent operations, and totals over all of them.
class History {
 public:
  static constexpr size_t kCapacity = 128;

  enum class State : uint8_t { kPending, kDone, kFailed, kDelegated };

  struct Record {
    uint64_t ticket = 0;
    uint64_t sequence = 0;  // As in error messages; 0 for send, recv and calls handed to NCCL.
    Signature signature;
    uint64_t bytes = 0;
    State state = State::kPending;
  };

  struct Total {
    uint64_t calls = 0;
    uint64_t bytes = 0;
  };

  // Returns the ticket for `close`.
  uint64_t open(const Signature& signature, uint64_t sequence, uint64_t bytes) {
    const std::scoped_lock lock(mutex_);
    Total& total = totals_[static_cast<size_t>(signature.kind)];
    ++total.calls;
    total.bytes += bytes;
    records_[opened_ % kCapacity] = {opened_, sequence, signature, bytes, State::kPending};
    return opened_++;
  }

  void close(uint64_t ticket, State state) {
    const std::scoped_lock lock(mutex_);
    Record& record = records_[ticket % kCapacity];
    if (record.ticket == ticket) record.state = state;
  }

  // Oldest first.
  std::vector<Record> recent() const {
    const std::scoped_lock lock(mutex_);
    std::vector<Record> records;
    for (uint64_t ticket = opened_ - std::min<uint64_t>(opened_, kCapacity); ticket < opened_; ++ticket) {
      records.push_back(records_[ticket % kCapacity]);
    }
    return records;
  }

  std::array<Total, kKinds> totals() const {
    const std::scoped_lock lock(mutex_);
    return totals_;
  }

 private:
  mutable std::mutex mutex_;
  uint64_t opened_ = 0;
  std::array<Record, kCapacity> records_{};
  std::array<Total, kKinds> totals_{};
};

}  // namespace myext
