#pragma once

#include <atomic>
#include <condition_variable>
#include <exception>
#include <functional>
#include <memory>
#include <mutex>
#include <optional>
#include <utility>
#include <vector>

#include "common/clock.h"
#include "common/signature.h"

namespace myext {

// The handle of an operation that has been started. Thread-safe.
class Completion {
 public:
  virtual ~Completion() = default;

  virtual bool done() const { return done_; }
  // Null until it is done.
  std::exception_ptr error() const { return done_ ? error_ : nullptr; }
  // Runs `observer` once it is done, on the thread that completes it, or at once on this one.
  void observe(std::function<void()> observer) {
    std::unique_lock lock(mutex_);
    if (!done_) return observers_.push_back(std::move(observer));
    lock.unlock();
    observer();
  }

  // Returns when the outputs may be used, or `error` says why not. When `timeout` passes it throws, and the
  // operation stays pending.
  virtual void wait(std::optional<Duration> timeout) = 0;
  // Somebody counts on it, who will not call `wait`.
  virtual void hurry() {}
  // Fails the group.
  virtual void abort() {}
  // Of a recv.
  virtual int source() const { return kNoRank; }

  void complete(std::exception_ptr error) {
    std::unique_lock lock(mutex_);
    error_ = std::move(error);
    done_ = true;
    const auto observers = std::exchange(observers_, {});
    lock.unlock();
    completed_.notify_all();
    for (const auto& observer : observers) observer();
  }
  // Returns whether it has been completed.
  bool sleep(Duration limit) {
    if (done_) return true;
    std::unique_lock lock(mutex_);
    return completed_.wait_for(lock, limit, [this] { return done_.load(); });
  }

 private:
  std::mutex mutex_;
  std::condition_variable completed_;
  std::atomic<bool> done_{false};
  std::exception_ptr error_;
  std::vector<std::function<void()>> observers_;
};

using CompletionPtr = std::shared_ptr<Completion>;

}  // namespace myext
