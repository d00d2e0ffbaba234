#include "runtime/queue.h"

#include "common/failure.h"

namespace myext {
namespace {

// A caller that waits at once gets there in a few microseconds. Were the worker to take its job meanwhile,
// both would have to be put to sleep and woken.
constexpr std::chrono::microseconds kHeadStart = 30us;
constexpr std::chrono::microseconds kWorkerDoze = 400us;

void finish(Job& job, const std::exception_ptr& error) {
  job.before_completion();
  job.complete(error);
  job.after_completion();
}

}  // namespace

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
  queue_.scheduler_ = nullptr;
  queue_.callbacks_since_.reset();
  if (queue_.needs_waking()) queue_.wake_.notify_one();
}

CallbackScheduler* Queue::own_scheduler() const {
  if (holder_ != std::this_thread::get_id()) return nullptr;
  if (callbacks_since_) return scheduler_;
  throw Failure(Cause::kAborted,
                "myext: a signal handler called a collective on a group that is blocked in another");
}

Provenance Queue::take_place(std::unique_lock<std::mutex>& lock) {
  CallbackScheduler* const scheduler = own_scheduler();
  if (scheduler == nullptr) return Provenance::here();
  lock.unlock();
  scheduler->catch_up();
  lock.lock();
  return scheduler->provenance();
}

void Queue::push(std::shared_ptr<Job> job, Start start) {
  std::unique_lock lock(mutex_);
  Entry entry{std::move(job), take_place(lock)};
  if (closing_) throw destroyed();
  if (own_scheduler() != nullptr) return run_job(lock, std::move(entry), false);
  // The worker starts first: if it cannot, the call fails without having been queued.
  if (!worker_.started()) worker_.start("myext-worker", owner_, [this] { serve(); });
  if (start != Start::kSoon) {
    head_start_until_.reset();
  } else {
    if (entries_.empty()) head_start_until_ = Clock::now() + kHeadStart;
    expects_more_ = true;
  }
  entries_.push_back(std::move(entry));
  const bool wake = start != Start::kNever && needs_waking();
  lock.unlock();
  if (wake) wake_.notify_one();
}

void Queue::hurry() {
  {
    const std::scoped_lock lock(mutex_);
    head_start_until_.reset();
  }
  wake_.notify_one();
}

bool Queue::needs_waking() const {
  return !entries_.empty() && holder_ == std::thread::id() && !(head_start_until_ && dozing_);
}

Queue::Entry Queue::pop() {
  Entry entry = std::move(entries_.front());
  entries_.pop_front();
  return entry;
}

std::optional<Epoch> Queue::next_epoch() {
  const std::scoped_lock lock(mutex_);
  if (entries_.empty() || !callbacks_since_) return std::nullopt;
  return entries_.front().provenance.epoch;
}

void Queue::run_next() {
  std::unique_lock lock(mutex_);
  if (!entries_.empty()) run_job(lock, pop(), !os::Service::runs_this_thread());
}

void Queue::run_job(std::unique_lock<std::mutex>& lock, Entry entry, bool on_caller) {
  Outcome outcome;
  {
    const Turn turn(*this);
    lock.unlock();
    outcome = entry.job->run(entry.provenance, on_caller);
    entry.provenance.caller.reset();
    std::optional<CallbackScheduler> outermost;
    lock.lock();
    if (scheduler_ == nullptr) scheduler_ = &outermost.emplace(static_cast<PendingCalls*>(this));
    CallbackScheduler& scheduler = *scheduler_;
    callbacks_since_ = Clock::now();
    lock.unlock();
    scheduler.complete_call(entry.provenance.epoch, [&] { finish(*entry.job, outcome.error); });
    // Dropping a tensor may take the GIL. It happens within the turn, so that an idle queue is done with
    // Python.
    entry.job.reset();
    if (outermost) scheduler.run_all();
  }
  if (outcome.interrupt) std::rethrow_exception(outcome.interrupt);
}

void Queue::help(const Job& job) {
  while (!job.done()) {
    std::unique_lock lock(mutex_);
    if (CallbackScheduler* const scheduler = own_scheduler()) {
      lock.unlock();
      if (!scheduler->step()) return;
    } else if (holder_ == std::thread::id() && !entries_.empty()) {
      run_job(lock, pop(), true);
    } else {
      head_start_until_.reset();  // This caller is about to sleep.
      return;
    }
  }
}

void Queue::serve() {
  std::unique_lock lock(mutex_);
  while (!closing_) {
    const bool startable = !entries_.empty() && holder_ == std::thread::id();
    if (startable && (!head_start_until_ || Clock::now() >= *head_start_until_)) {
      run_job(lock, pop(), false);
      lock.lock();
      continue;
    }
    dozing_ = startable || std::exchange(expects_more_, false);
    if (dozing_) {
      wake_.wait_for(lock, startable ? kHeadStart : kWorkerDoze);
    } else {
      wake_.wait(lock);
    }
  }
}

bool Queue::idle() const {
  const std::scoped_lock lock(mutex_);
  return entries_.empty() && holder_ == std::thread::id();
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
  const auto entries = std::exchange(entries_, {});
  lock.unlock();
  for (const Entry& entry : entries) finish(*entry.job, error);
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
