#include "binding/queue.h"

namespace myext {

Queue::Turn::Turn(Queue& queue) : queue_(queue), borrowed_(queue.holder_ == std::this_thread::get_id()) {
  queue.holder_ = std::this_thread::get_id();
  queue.callbacks_since_.reset();
}

Queue::Turn::~Turn() {
  const std::scoped_lock lock(queue_.mutex_);
  if (borrowed_) {
    queue_.callbacks_since_ = Clock::now();
    return;
  }
  queue_.holder_ = {};
  queue_.callbacks_since_.reset();
  if (!queue_.jobs_.empty()) queue_.wake_.notify_one();
}

bool Queue::in_own_callback() const {
  if (holder_ != std::this_thread::get_id()) return false;
  TORCH_CHECK_WITH(DistBackendError, callbacks_since_,
                   "myext: a signal handler called a collective on a group that is blocked in another");
  return true;
}

void Queue::push(const c10::intrusive_ptr<Job>& job, Start start) {
  std::unique_lock lock(mutex_);
  TORCH_CHECK_WITH(DistBackendError, !closing_, "myext: the process group has been destroyed");
  if (in_own_callback()) return run_job(lock, job, false);
  // The worker starts first: if it cannot, the call fails without having been queued.
  if (!worker_.started()) worker_.start("myext-worker", owner_, [this] { serve(); });
  jobs_.push_back(job);
  if (start == Start::kSoon) expects_more_ = true;
  const bool wake =
      holder_ == std::thread::id() && (start == Start::kNow || (start == Start::kSoon && !dozing_));
  lock.unlock();
  if (wake) wake_.notify_one();
}

c10::intrusive_ptr<Job> Queue::pop() {
  c10::intrusive_ptr<Job> job = std::move(jobs_.front());
  jobs_.pop_front();
  return job;
}

void Queue::run_job(std::unique_lock<std::mutex>& lock, c10::intrusive_ptr<Job> job, bool helping) {
  Outcome outcome;
  {
    const Turn turn(*this);
    lock.unlock();
    const gpu::OnDevice on_device(job->op.device);
    outcome = run_(*job, helping);
    lock.lock();
    callbacks_since_ = Clock::now();
    lock.unlock();
    job->complete(outcome.error);
    // Dropping a tensor may take the GIL. It happens within the turn, so that an idle queue is done with
    // Python.
    job->op.parts.clear();
    job.reset();
  }
  if (outcome.interrupt) std::rethrow_exception(outcome.interrupt);
}

void Queue::help(Job& job) {
  while (!job.isCompleted()) {
    std::unique_lock lock(mutex_);
    if (jobs_.empty() || (holder_ != std::thread::id() && !in_own_callback())) return;
    run_job(lock, pop(), true);
  }
}

void Queue::serve() {
  while (true) {
    std::unique_lock lock(mutex_);
    while (!closing_ && (jobs_.empty() || holder_ != std::thread::id())) {
      dozing_ = std::exchange(expects_more_, false);
      if (dozing_) {
        wake_.wait_for(lock, 400us);
      } else {
        wake_.wait(lock);
      }
    }
    if (closing_) return;
    run_job(lock, pop(), false);
  }
}

bool Queue::idle() const {
  const std::scoped_lock lock(mutex_);
  return jobs_.empty() && holder_ == std::thread::id();
}

bool Queue::has_turn() const {
  const std::scoped_lock lock(mutex_);
  return holder_ == std::this_thread::get_id();
}

bool Queue::is_mid_collective() const {
  const std::scoped_lock lock(mutex_);
  return holder_ != std::thread::id() && !callbacks_since_;
}

Duration Queue::time_in_callbacks() const {
  const std::scoped_lock lock(mutex_);
  return callbacks_since_ ? since(*callbacks_since_) : Duration::zero();
}

void Queue::abandon(const std::exception_ptr& error) {
  std::unique_lock lock(mutex_);
  const auto jobs = std::exchange(jobs_, {});
  lock.unlock();
  for (const auto& job : jobs) job->complete(error);
}

void Queue::close() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  wake_.notify_one();
  worker_.join();
}

}  // namespace myext
