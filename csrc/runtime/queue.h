#pragma once

#include <condition_variable>
#include <deque>
#include <memory>
#include <mutex>
#include <thread>

#include "os/service.h"
#include "runtime/callbacks.h"
#include "runtime/completion.h"

namespace myext {

struct Outcome {
  std::exception_ptr error;
  std::exception_ptr interrupt;  // To be thrown at the caller, rather than `error`.
};

// A collective that waits for its turn.
class Job : public Completion {
 public:
  // Does not throw. `on_caller` is set on the thread of a caller that waits.
  virtual Outcome run(const Provenance& provenance, bool on_caller) = 0;
  // Before and after it is completed, whether or not it has run.
  virtual void before_completion() {}
  virtual void after_completion() {}
};

// Runs a group's collectives one at a time, in the order of their calls, on whichever thread is at hand:
// a caller that would only wait, or else a worker that starts on first need.
//
// A job keeps the turn while its future's callbacks run. Their own collectives run on that thread, as soon as
// it has caught up with their place, so a callback may wait for them.
class Queue final : private PendingCalls {
 public:
  void set_owner(std::weak_ptr<void> owner) { owner_ = std::move(owner); }

  // Runs `body(provenance)` now if nothing is ahead of it. Returns whether it did.
  template <class Body>
  bool try_run(const Body& body);
  // When the worker should start a job.
  enum class Start : uint8_t {
    kNever,  // The caller is about to `help`.
    kSoon,   // Within half a millisecond, unless the caller has come to `help` by then.
    kNow,
  };
  void push(std::shared_ptr<Job> job, Start start);
  // Turns kSoon into kNow.
  void hurry();
  // Runs jobs on this thread until `job` is done, or another thread has the turn.
  void help(const Job& job);

  bool idle() const;
  bool has_turn() const;
  bool is_mid_collective() const;
  // How long the running callbacks have held the queue up.
  Duration time_in_callbacks() const;
  // Completes the jobs that have not started.
  void abandon(const std::exception_ptr& error);
  void close();

 private:
  struct Entry {
    std::shared_ptr<Job> job;
    Provenance provenance;
  };

  // The exclusive right to run collectives; within a callback, a loan of it.
  class Turn {
   public:
    explicit Turn(Queue& queue);  // With the queue's mutex held.
    ~Turn();
    Turn(const Turn&) = delete;
    Turn& operator=(const Turn&) = delete;

   private:
    Queue& queue_;
    const bool borrowed_;
  };

  std::optional<Epoch> next_epoch() override;
  void run_next() override;

  // Null unless this thread has the turn, and runs callbacks with it.
  CallbackScheduler* own_scheduler() const;
  // Within this group's callback, first runs all that comes before that callback's call.
  Provenance take_place(std::unique_lock<std::mutex>& lock);
  // Takes the turn, which must be free or on loan, and releases `lock`.
  void run_job(std::unique_lock<std::mutex>& lock, Entry entry, bool on_caller);
  Entry pop();
  bool needs_waking() const;
  void serve();

  std::weak_ptr<void> owner_;
  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<Entry> entries_;
  std::thread::id holder_;
  CallbackScheduler* scheduler_ = nullptr;  // The holder's.
  std::optional<Clock::time_point> callbacks_since_;
  // While all jobs are kSoon: until when the worker leaves them to their caller.
  std::optional<Clock::time_point> head_start_until_;
  bool closing_ = false;
  bool expects_more_ = false;
  bool dozing_ = false;  // The worker will look at the queue soon, without being woken.
  os::Service worker_;
};

template <class Body>
bool Queue::try_run(const Body& body) {
  std::unique_lock lock(mutex_);
  if (own_scheduler() == nullptr && (holder_ != std::thread::id() || !entries_.empty())) return false;
  const Provenance provenance = take_place(lock);
  const Turn turn(*this);
  lock.unlock();
  body(provenance);
  return true;
}

}  // namespace myext
