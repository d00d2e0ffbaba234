#pragma once

#include <atomic>
#include <map>
#include <mutex>
#include <optional>
#include <vector>

#include "core/failure.h"
#include "core/roster.h"
#include "os/segment.h"
#include "shm/layout.h"

namespace myext::shm {

// What `Health` needs of the ranks on other hosts.
class FarRanks {
 public:
  virtual ~FarRanks() = default;
  virtual void announce(const Failure& failure) = 0;
  // Asks the other hosts how far their ranks have come. A silent host appears as its unreachable leader.
  virtual Standings survey() = 0;
};

// Knows how far each rank has come, who is gone, and the first thing that went wrong. Thread-safe.
class Health {
 public:
  Health(const Roster& roster, const os::Segment& segment);

  const Roster& roster() const { return roster_; }
  const Layout& layout() const { return layout_; }
  void connect(FarRanks* far_ranks) { far_ranks_ = far_ranks; }

  bool failed() const {
    return failed_.load(std::memory_order_acquire) ||
           layout_.host().failure.state.load(std::memory_order_acquire) == FailureRecord::kWritten;
  }
  void throw_if_failed() {
    if (failed()) throw first_failure();
  }
  // Only once `failed()`.
  Failure first_failure();
  // Fails the group on every rank. Returns the first failure, which may be an earlier one.
  Failure fail(const Failure& failure);
  // The same for a failure that another host has already announced.
  Failure adopt(const Failure& failure);

  // This rank's progress. `enter` returns the collective's sequence number.
  uint64_t enter(const Signature& signature);
  void finish() { status_.finished.store(sequence(), std::memory_order_release); }
  uint64_t sequence() const { return status_.entered.load(std::memory_order_relaxed); }
  void note(const Signature& signature);
  void note_delegated(const Signature& signature);
  // Says how to read this rank's disappearance from now on.
  void declare(Presence intent) { status_.intent = intent; }
  void leave();

  // How to wait for the rank in `seat`. If that last ran on this very core, spinning only keeps it off.
  Spin spin_for(int seat, Spin usual) const;

  // For a rank on another host this is what was last heard of it.
  Standing standing(int rank) const;
  void record_departure(int rank, const Standing& standing);
  // The collective that this rank is in, or ran last.
  Activity activity() const;

  // Throws if a rank left before finishing the current collective. One that left afterwards harms nobody.
  void check_members();
  // Fails the group, blaming the ranks that have not entered the current collective, or else `suspects`.
  Failure time_out_collective(Duration limit, const std::vector<int>& suspects = {});
  Failure time_out_message(Duration limit, const Signature& signature);

 private:
  Standings survey();
  bool record(const Failure& failure);

  const Roster& roster_;
  const os::Segment& segment_;
  const Layout layout_;
  Status& status_;
  FarRanks* far_ranks_ = nullptr;

  std::atomic<bool> failed_{false};
  mutable std::mutex mutex_;
  std::optional<Failure> failure_;
  Signature collective_;
  int next_seat_ = 0;
  std::map<int, Standing> far_departures_;
};

}  // namespace myext::shm
