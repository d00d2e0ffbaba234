#pragma once

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <thread>

#include "binding/work.h"
#include "gpu/streams.h"
#include "op/staging.h"
#include "os/service.h"

namespace myext {

// A collective that waits for its turn.
class Job : public Work {
 public:
  Job(int rank, Op&& call) : Work(rank, call), op(std::move(call)) {
    hold_memory(op);
    inputs_ready.set(op.device);
  }

  Op op;
  gpu::StreamMark inputs_ready;
};

// Runs a group's collectives one at a time, in the order of their calls, on whichever thread is at hand:
// a caller that would only wait, or else a worker that starts on first need.
//
// A job keeps the turn while its future's callbacks run, and their own collectives run at once. Those thus
// come right after it on every rank, however far the main thread has got, and a callback may wait for them.
class Queue {
 public:
  struct Outcome {
    std::exception_ptr error;
    std::exception_ptr interrupt;  // To be thrown at the caller, rather than `error`.
  };
  // Runs a job up to its completion, and does not throw. `helping` is set on a waiting caller's thread.
  using Run = std::function<Outcome(Job& job, bool helping)>;

  explicit Queue(Run run) : run_(std::move(run)) {}
  void set_owner(std::weak_ptr<void> owner) { owner_ = std::move(owner); }

  // Runs `body` now if nothing is ahead of it. Returns whether it did.
  template <class Body>
  bool try_run(const Body& body);
  // When the worker should start a job.
  enum class Start : uint8_t {
    kNever,  // The caller is about to `help`.
    kSoon,   // Within half a millisecond, unless the caller has come to `help` by then.
    kNow,
  };
  void push(const c10::intrusive_ptr<Job>& job, Start start);
  // Turns kSoon into kNow.
  void hurry() { wake_.notify_one(); }
  // Runs jobs on this thread until `job` is done, or another thread has the turn.
  void help(Job& job);

  bool idle() const;
  bool has_turn() const;
  bool is_mid_collective() const;
  // How long the running callbacks have held the queue up.
  Duration time_in_callbacks() const;
  // Completes the jobs that have not started.
  void abandon(const std::exception_ptr& error);
  void close();

 private:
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

  bool in_own_callback() const;
  // Takes the turn, which must be free or on loan, and releases `lock`.
  void run_job(std::unique_lock<std::mutex>& lock, c10::intrusive_ptr<Job> job, bool helping);
  c10::intrusive_ptr<Job> pop();
  void serve();

  Run run_;
  std::weak_ptr<void> owner_;
  mutable std::mutex mutex_;
  std::condition_variable wake_;
  std::deque<c10::intrusive_ptr<Job>> jobs_;
  std::thread::id holder_;
  std::optional<Clock::time_point> callbacks_since_;
  bool closing_ = false;
  bool expects_more_ = false;
  bool dozing_ = false;  // The worker will look at the queue soon, without being woken.
  os::Service worker_;
};

template <class Body>
bool Queue::try_run(const Body& body) {
  std::unique_lock lock(mutex_);
  if (!in_own_callback() && (holder_ != std::thread::id() || !jobs_.empty())) return false;
  const Turn turn(*this);
  lock.unlock();
  body();
  return true;
}

}  // namespace myext
