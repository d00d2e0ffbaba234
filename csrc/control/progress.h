#pragma once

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
  void note(const Signature& signature) { status_.last.store(signature); }
  void note_delegated(const Signature& signature) {
    note(signature);
    const std::scoped_lock lock(mutex_);
    delegated_ = signature;
    ++status_.delegated;
  }
  // A rank that has done this once counts as silent when it stops.
  void publish(const Stall& stall) {
    status_.stall.store(stall);
    status_.heartbeat = Clock::now();
  }

  void note_resumed() { status_.resumed_at = Clock::now(); }

  uint64_t finished() const { return status_.finished; }
  uint64_t sequence() const { return status_.entered.load(std::memory_order_relaxed); }
  uint64_t delegated() const { return status_.delegated; }
  // The collective that this rank is in, or ran last.
  Activity activity() const {
    const std::scoped_lock lock(mutex_);
    return {collective_, sequence()};
  }
  // The same for those handed to NCCL.
  Activity last_delegated() const {
    const std::scoped_lock lock(mutex_);
    return {delegated_, delegated()};
  }

  // What any local rank has published.
  static RankStatus read(const Status& status, Presence presence) {
    constexpr Duration kLongestSilence = 1s;
    constexpr Duration kJustNow = 3s;
    const Clock::time_point heartbeat = status.heartbeat;
    const Clock::time_point resumed_at = status.resumed_at;
    return {.presence = presence,
            .silent = heartbeat != Clock::time_point() && since(heartbeat) > kLongestSilence,
            .resumed = resumed_at != Clock::time_point() && since(resumed_at) < kJustNow,
            .entered = status.entered,
            .finished = status.finished,
            .delegated = status.delegated,
            .last = status.last.load(),
            .stall = status.stall.load()};
  }

 private:
  Status& status_;
  mutable std::mutex mutex_;
  Signature collective_;
  Signature delegated_;
};

}  // namespace myext
