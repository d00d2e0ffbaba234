#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <optional>

#include "common/failure.h"
#include "control/layout.h"

namespace myext {

// The first thing that went wrong in a group, which every rank then repeats. Thread-safe.
class FirstFailure {
 public:
  explicit FirstFailure(const Layout& layout) : layout_(layout) {}
  // `announce` tells the other hosts. Set it before the first call.
  void set_announcer(std::function<void(const Failure&)> announce) { announce_ = std::move(announce); }
  // `observer` runs once, before any thread of this rank has the failure. It must not ask for it, nor throw.
  // It returns the failure's postscript.
  void set_observer(std::function<std::string()> observer);

  bool happened() const {
    return known_.load(std::memory_order_acquire) ||
           layout_.host().failure.state.load(std::memory_order_acquire) == FailureRecord::kWritten;
  }
  // Throws it, if it has happened.
  void check() {
    if (happened()) throw get();
  }
  // Lets the observer know, if it has happened.
  void notice() {
    if (happened()) get();
  }
  // Only once it has happened.
  Failure get();
  // Fails the group on every rank. Returns the first failure, which may be an earlier one.
  Failure record(const Failure& failure);
  // The same for a failure that another host has already announced.
  void adopt(const Failure& failure) { publish(failure); }

 private:
  bool publish(const Failure& failure);

  const Layout layout_;
  std::function<void(const Failure&)> announce_;
  std::atomic<bool> known_{false};
  std::mutex mutex_;
  std::function<std::string()> observer_;
  std::optional<Failure> failure_;
};

}  // namespace myext
