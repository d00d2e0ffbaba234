#pragma once

#include <pthread.h>

#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>
#include <utility>

#include "common/clock.h"

namespace myext::os {

// A background thread that may be told to end by code running on it: a future's callback can drop the last
// reference to a group. It keeps `owner` alive until it has returned.
class Service {
 public:
  Service() = default;
  ~Service() { join(); }
  Service(const Service&) = delete;
  Service& operator=(const Service&) = delete;

  static bool runs_this_thread() { return on_service_; }
  bool started() const { return thread_.joinable(); }

  void start(const char* name, const std::weak_ptr<void>& owner, std::function<void()> body) {
    thread_ = std::thread([name, keep_alive = owner.lock(), body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      on_service_ = true;
      body();
    });
  }

  void join() {
    if (!thread_.joinable()) return;
    if (thread_.get_id() == std::this_thread::get_id()) {
      thread_.detach();
    } else {
      thread_.join();
    }
  }

 private:
  static inline thread_local bool on_service_ = false;
  std::thread thread_;
};

// Calls a function every `period` until it is stopped.
class Ticker {
 public:
  Ticker() = default;
  ~Ticker() { stop(); }
  Ticker(const Ticker&) = delete;
  Ticker& operator=(const Ticker&) = delete;

  void start(const char* name, Duration period, std::function<void()> tick) {
    service_.start(name, {}, [this, period, tick = std::move(tick)] {
      std::unique_lock lock(mutex_);
      while (!stopped_.wait_for(lock, period, [this] { return stopping_; })) {
        lock.unlock();
        tick();
        lock.lock();
      }
    });
  }

  void stop() {
    {
      const std::scoped_lock lock(mutex_);
      stopping_ = true;
    }
    stopped_.notify_all();
    service_.join();
  }

 private:
  std::mutex mutex_;
  std::condition_variable stopped_;
  bool stopping_ = false;
  Service service_;
};

}  // namespace myext::os
