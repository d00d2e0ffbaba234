#include "runtime/callbacks.h"

#include <algorithm>
#include <atomic>
#include <mutex>
#include <utility>

#include "common/signature.h"

namespace myext {
namespace {

// A chain of callbacks that each attach the next goes this deep, and then goes on in a loop.
constexpr int kDeepestNesting = 16;

std::atomic<Epoch> latest_epoch{0};
std::atomic<uint64_t> restarts{0};

// How often this thread has attached each line outside any callback. Threads race, so each has its own.
std::map<uint16_t, uint64_t>& attached_by_this_thread() {
  thread_local std::map<uint16_t, uint64_t> counts;
  thread_local uint64_t seen_restarts = 0;
  if (const uint64_t now = restarts; std::exchange(seen_restarts, now) != now) counts.clear();
  return counts;
}

// The callbacks that exist, by the earliest place that their calls can have.
struct LiveCallbacks {
  std::mutex mutex;
  std::multimap<Epoch, const Callback*> by_epoch;
  std::atomic<size_t> count{0};
};

// Never destroyed, since futures may outlive statics.
LiveCallbacks& live_callbacks() {
  static auto* const instance = new LiveCallbacks;
  return *instance;
}

}  // namespace

Callback::Callback(uint16_t line, std::function<void()> body)
    : origin_{line}, body_(std::move(body)), epoch_(++latest_epoch) {
  const CallbackScheduler* const scheduler = CallbackScheduler::current();
  if (Callback* const parent = scheduler != nullptr ? scheduler->running_.get() : nullptr) {
    founder_ = parent->founder_;
    origin_.path = mix(parent->origin_.path, parent->origin_.line);
    origin_.instance = mix(parent->origin_.instance, ++parent->attached_within_[line]);
  } else {
    founder_ = {std::this_thread::get_id(), line, epoch_};
    origin_.instance = ++attached_by_this_thread()[line];
  }
  if (scheduler != nullptr) {
    parent_group_ = scheduler->group_;
    parent_epoch_ = scheduler->place_.epoch;
    descend_from(scheduler->running_);
  }
  LiveCallbacks& live = live_callbacks();
  const std::scoped_lock lock(live.mutex);
  listing_ = live.by_epoch.emplace(parent_group_ != nullptr ? parent_epoch_ : epoch_, this);
  ++live.count;
}

Callback::~Callback() {
  LiveCallbacks& live = live_callbacks();
  const std::scoped_lock lock(live.mutex);
  live.by_epoch.erase(listing_);
  --live.count;
}

void Callback::restart_counts() { ++restarts; }

void Callback::descend_from(const CallbackPtr& parent) {
  if (!parent) return;
  ancestors_.emplace(parent->epoch_, parent);
  for (const auto& ancestor : parent->ancestors_) {
    if (!ancestor.second.expired()) ancestors_.insert(ancestor);
  }
}

Provenance Provenance::here() {
  const CallbackScheduler* scheduler = CallbackScheduler::current();
  return {latest_epoch, scheduler != nullptr ? scheduler->running_ : nullptr};
}

Origin Provenance::origin(Founder& latest) const {
  LiveCallbacks& live = live_callbacks();
  if (live.count == 0) return {};
  Origin origin;
  if (caller) {
    origin = caller->origin_;
    origin.overtaken = latest.is_like(caller->founder_) && latest.epoch > caller->founder_.epoch;
    latest = caller->founder_;
  }
  const std::scoped_lock lock(live.mutex);
  for (const auto& [place, other] : live.by_epoch) {
    if (place > epoch || origin.overtakes) break;
    // What is left was attached within a callback, so it differs in its path, or is later than this founder.
    if (origin.contested && caller->founder_.epoch == caller->epoch_ && place > caller->epoch_) break;
    if (caller && (caller.get() == other || caller->ancestors_.contains(other->epoch_))) continue;
    origin.contested = 1;
    if (!caller) break;
    origin.overtakes = other->founder_.is_like(caller->founder_) && other->founder_.epoch <= latest.epoch;
  }
  return origin;
}

CallbackScheduler::Frame::Frame(CallbackScheduler& scheduler, Place place, CallbackPtr callback)
    : scheduler_(scheduler),
      outer_place_(std::exchange(scheduler.place_, place)),
      outer_callback_(std::exchange(scheduler.running_, std::move(callback))) {
  ++scheduler.depth_;
}

CallbackScheduler::Frame::~Frame() {
  scheduler_.place_ = outer_place_;
  scheduler_.running_ = std::move(outer_callback_);
  --scheduler_.depth_;
}

CallbackScheduler::CallbackScheduler(PendingCalls* group)
    : outer_(std::exchange(current_, this)), group_(group) {}

CallbackScheduler::~CallbackScheduler() { current_ = outer_; }

void CallbackScheduler::submit(CallbackPtr callback) {
  if (current_ != nullptr) return current_->schedule(std::move(callback));
  CallbackScheduler scheduler(nullptr);
  scheduler.schedule(std::move(callback));
  scheduler.run_all();
}

// A callback cannot come before the code that has completed its future.
void CallbackScheduler::schedule(CallbackPtr callback) {
  const Epoch attached = callback->parent_group_ == group_ ? callback->parent_epoch_ : callback->epoch_;
  if (group_ != nullptr && attached > place_.epoch) {
    const Place place{attached, static_cast<int64_t>(callback->epoch_)};
    ready_.emplace(place, std::move(callback));
  } else if (depth_ < kDeepestNesting) {
    run(place_, callback);
  } else {
    ready_.emplace(Place{place_.epoch, place_.order - 1}, std::move(callback));
  }
}

void CallbackScheduler::run(Place place, const CallbackPtr& callback) {
  callback->descend_from(running_);
  const Frame frame(*this, place, callback);
  std::exchange(callback->body_, nullptr)();
}

void CallbackScheduler::run(Ready::iterator entry) {
  const auto node = ready_.extract(entry);
  run(node.key(), node.mapped());
}

void CallbackScheduler::run_all() {
  while (!ready_.empty()) run(ready_.begin());
}

void CallbackScheduler::run_postponed() {
  while (true) {
    const auto next = ready_.lower_bound({place_.epoch, INT64_MIN});
    if (next == ready_.end() || next->first >= place_) return;
    run(next);
  }
}

void CallbackScheduler::catch_up(const std::function<bool()>& done) {
  while (!(done && done()) && step(place_)) {
  }
}

bool CallbackScheduler::step(Place limit) {
  const Epoch call = (group_ != nullptr ? group_->next_epoch() : std::nullopt).value_or(UINT64_MAX);
  if (!ready_.empty() && ready_.begin()->first < limit && ready_.begin()->first.epoch <= call) {
    run(ready_.begin());
  } else if (group_ != nullptr && call < limit.epoch) {
    group_->run_next();
  } else {
    return false;
  }
  return true;
}

}  // namespace myext
