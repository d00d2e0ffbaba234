#pragma once

#include <algorithm>
#include <array>
#include <cstring>
#include <mutex>

#include "common/failure.h"
#include "control/layout.h"

namespace myext {

// How far this rank has come, published for the host's other ranks. Thread-safe.
class Progress {
 public:
  explicit Progress(Status& status) : status_(status) {}

  // Returns the collective's sequence number.
  uint64_t enter(const Signature& signature) {
    note(signature);
    const std::scoped_lock lock(mutex_);
    collective_ = signature;
    status_.entered.store(sequence() + 1, std::memory_order_release);
    return sequence();
  }
  void finish() { status_.finished.store(sequence(), std::memory_order_release); }

  // For calls that have no sequence number.
  void note(const Signature& signature) {
    Words words;
    std::memcpy(words.data(), &signature, sizeof(words));
    for (size_t index = 0; index < words.size(); ++index) {
      status_.last[index].store(words[index], std::memory_order_relaxed);
    }
  }
  void note_delegated(const Signature& signature) {
    note(signature);
    ++status_.delegated;
  }

  uint64_t sequence() const { return status_.entered.load(std::memory_order_relaxed); }
  uint64_t delegated() const { return status_.delegated; }
  // The collective that this rank is in, or ran last.
  Activity activity() const {
    const std::scoped_lock lock(mutex_);
    return {collective_, sequence()};
  }

  // What any local rank has published.
  static RankStatus read(const Status& status, Presence presence) {
    RankStatus copy{presence, status.entered, status.finished, status.delegated};
    Words words;
    std::ranges::copy(status.last, words.begin());
    std::memcpy(static_cast<void*>(&copy.last), words.data(), sizeof(words));
    return copy;
  }

 private:
  using Words = std::array<uint64_t, sizeof(Signature) / sizeof(uint64_t)>;

  Status& status_;
  mutable std::mutex mutex_;
  Signature collective_;
};

}  // namespace myext
