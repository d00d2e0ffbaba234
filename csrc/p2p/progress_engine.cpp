#include "p2p/progress_engine.h"

#include <optional>
#include <utility>

namespace myext::p2p {
namespace {

// How long a wait within a report sleeps before it reports others, on which it may depend.
constexpr Duration kNestedTick = 1ms;

// The engine whose helper this thread is.
thread_local const ProgressEngine* served_here = nullptr;

}  // namespace

// A thread's stay in a wait or a report. Through callbacks these nest.
class ProgressEngine::Visit {
 public:
  enum Purpose : uint8_t { kWait, kReport };

  Visit(ProgressEngine& engine, Purpose purpose)
      : engine_(engine), purpose_(purpose), outer_(std::exchange(innermost_, this)) {
    if (purpose_ == kReport) ++engine_.reports_;
  }
  ~Visit() {
    innermost_ = outer_;
    if (purpose_ == kReport) --engine_.reports_;
  }
  Visit(const Visit&) = delete;
  Visit& operator=(const Visit&) = delete;

  static ProgressEngine* current_engine() { return innermost_ != nullptr ? &innermost_->engine_ : nullptr; }
  static int depth_in(const ProgressEngine& engine, std::optional<Purpose> purpose = {}) {
    int depth = 0;
    for (const Visit* visit = innermost_; visit != nullptr; visit = visit->outer_) {
      if (&visit->engine_ == &engine && (!purpose || visit->purpose_ == purpose)) ++depth;
    }
    return depth;
  }

 private:
  static inline thread_local const Visit* innermost_ = nullptr;
  ProgressEngine& engine_;
  const Purpose purpose_;
  const Visit* outer_;
};

// While there is one, the helper only reports.
class ProgressEngine::Waiter {
 public:
  explicit Waiter(ProgressEngine& engine) : engine_(engine), visit_(engine, Visit::kWait) {
    ++engine_.waiters_;
  }
  ~Waiter() {
    if (--engine_.waiters_ == 0 && engine_.parked_) engine_.wake_helper();
  }
  Waiter(const Waiter&) = delete;
  Waiter& operator=(const Waiter&) = delete;

 private:
  ProgressEngine& engine_;
  const Visit visit_;
};

// The protocol's bell. The network cannot ring it unless somebody polls.
class ProgressEngine::Bell {
 public:
  explicit Bell(const ProgressEngine& engine) : bell_(engine.protocol_.bell()), remote_(engine.remote_) {}

  uint32_t arm() { return bell_.arm(); }
  void sleep(uint32_t ticket, Duration limit) {
    if (remote_ != nullptr) remote_->stand_by();
    bell_.sleep(ticket, limit);
  }

 private:
  Doorbell& bell_;
  RemoteChannel* remote_;
};

ProgressEngine::ProgressEngine(const Topology& topology, const Layout& layout, FirstFailure& failure,
                               const Liveness& liveness, FaultDetector& detector)
    : topology_(topology),
      failure_(failure),
      liveness_(liveness),
      detector_(detector),
      spin_(layout, topology.local_rank()),
      protocol_(topology, layout, failure) {}

void ProgressEngine::connect(RemoteChannel* remote) {
  remote_ = remote;
  protocol_.connect(remote);
}

void ProgressEngine::post(const MessagePtr& message) {
  spin_.note_core();
  {
    // The helper parks under this lock, so it either sees the message or is woken for it.
    const std::scoped_lock lock(mutex_);
    if (closing_) throw abandonment(topology_, "sent or received after destroy_process_group");
    if (!helper_.started()) helper_.start("myext-progress", owner_, [this] { serve(); });
    ++posts_;
    ++progress_;
    if (parked_) wake_.notify_one();
    try {
      protocol_.post(message);
    } catch (const std::exception& error) {  // The message is open by now, and ends with the group.
      failure_.record(abandonment(topology_, "failed to post a message", error.what()));
    }
  }
  advance_for_caller(message.get());
}

void ProgressEngine::wake_helper() {
  const std::scoped_lock lock(mutex_);
  wake_.notify_one();
}

bool ProgressEngine::move() {
  const bool polled = remote_ != nullptr && remote_->poll();
  try {
    if (failure_.happened()) protocol_.cancel(std::make_exception_ptr(failure_.get()), true);
    if (!protocol_.advance()) return polled;
  } catch (const std::exception& error) {
    failure_.record(abandonment(topology_, "failed to move a message", error.what()));
  }
  ++progress_;
  return true;
}

bool ProgressEngine::advance_for_caller(Message* own) {
  const bool moved = move();
  const bool reported = own != nullptr && report(*own);
  if (reported) protocol_.discard_reported();
  if (protocol_.has_ended()) {
    if (moved) protocol_.bell().ring();
    if (parked_) wake_helper();
  }
  return moved || reported;
}

bool ProgressEngine::advance_for_helper() {
  const bool moved = move();
  if (!protocol_.has_ended()) return moved;
  protocol_.bell().ring();  // A caller need not wait for the callbacks ahead of its own message.
  report_all();
  return true;
}

bool ProgressEngine::report(Message& message) {
  auto ended = Message::State::kEnded;
  if (message.state != ended || !message.state.compare_exchange_strong(ended, Message::State::kReporting)) {
    return false;
  }
  const Visit visit(*this, Visit::kReport);
  std::exchange(message.on_end, nullptr)(message, message.error);
  message.state = Message::State::kReported;
  protocol_.bell().ring();  // Another thread may be waiting for it.
  return true;
}

void ProgressEngine::report_all() {
  const Visit visit(*this, Visit::kReport);
  while (const MessagePtr message = protocol_.take_ended(/*newest=*/false)) report(*message);
}

bool ProgressEngine::look_around(Clock::time_point& last_tick, const std::function<bool()>& done) {
  constexpr int kDeepestEagerNesting = 64;
  const bool ticked = since(last_tick) >= kTick;
  // The helper is in a callback, which may be waiting for one of these. What a callback waits
  // for has most likely been posted by it, so the newest go first, and the stack stays shallow.
  if (served_here == this && (ticked || Visit::depth_in(*this) < kDeepestEagerNesting)) {
    while (!done()) {
      const MessagePtr message = protocol_.take_ended(/*newest=*/true);
      if (!message) break;
      report(*message);
    }
  }
  if (!ticked) return false;
  last_tick = Clock::now();
  inspect();
  return true;
}

bool ProgressEngine::wait(Message& message, const WaitPolicy& policy) {
  const Duration tick = Visit::depth_in(*this) == 0 ? kTick : kNestedTick;
  const Waiter waiter(*this);
  const auto done = [&] { return message.reported(); };
  Clock::time_point last_move = Clock::now();
  Clock::time_point last_tick = last_move;
  size_t moved = 0;
  bool expired = false;
  std::optional<BlockedThreads::Stay> sleeping;
  const auto check = [&](Clock::time_point /*start*/) {
    if (!sleeping) {
      sleeping.emplace(message.sleepers);
      protocol_.note_waited_for(message);
    }
    if (!look_around(last_tick, done) || done()) return;
    if (std::exchange(moved, message.moved) != message.moved) last_move = last_tick;
    expired = policy.expired(last_move) && !failure_.happened();
  };
  const int peer = message.signature.root;
  const bool local = peer != kNoRank && topology_.is_local(peer);
  Clock::duration for_peer{};
  while (!done() && !expired) {
    const bool peer_is_late = !message.met.load(std::memory_order_relaxed);
    const Clock::duration waited = await(
        Bell(*this), local ? spin_.for_peer(topology_.local_rank_of(peer), policy.spin) : policy.spin,
        [&] { return advance_for_caller(&message) || done() || expired; }, check, tick);
    if (peer_is_late) for_peer += waited;
    // Other traffic may keep this thread from ever sleeping.
    if (!done() && !expired && since(last_tick) >= kTick) check(last_tick);
  }
  const bool reported = done();
  if (!failure_.happened()) detector_.waited_for().charge(reported ? message.peer : peer, for_peer);
  return reported;
}

void ProgressEngine::help_until(const std::function<bool()>& done) {
  ProgressEngine* const engine = Visit::current_engine();
  if (engine == nullptr) return;
  const Waiter waiter(*engine);
  Clock::time_point last_tick = Clock::now();
  const auto check = [&](Clock::time_point /*start*/) { engine->look_around(last_tick, done); };
  while (!done()) {
    await(
        Bell(*engine), Spin::background(), [&] { return engine->advance_for_caller(nullptr) || done(); },
        check, kNestedTick);
    if (since(last_tick) >= kTick) check(last_tick);
  }
}

// While messages keep being posted it looks in every millisecond, which spares each post a wake-up.
void ProgressEngine::serve() {
  constexpr int kQuietTurnsBeforeParking = 100;
  served_here = this;
  const auto needed = [this] {
    return !closing_ && (protocol_.has_ended() || (waiters_ == 0 && !protocol_.idle()));
  };
  const auto check = [this](Clock::time_point /*start*/) { inspect(); };
  std::unique_lock lock(mutex_);
  uint64_t seen_posts = 0;
  for (int quiet_turns = 0; !closing_; ++quiet_turns) {
    if (std::exchange(seen_posts, posts_) != posts_) quiet_turns = 0;
    if (quiet_turns < kQuietTurnsBeforeParking) {
      wake_.wait_for(lock, 1ms);
    } else {
      parked_ = true;
      wake_.wait(lock, [&] { return closing_ || seen_posts != posts_ || needed(); });
      parked_ = false;
    }
    lock.unlock();
    while (needed()) {
      await(Bell(*this), Spin::background(), [&] { return advance_for_helper() || !needed(); }, check);
      inspect();
    }
    lock.lock();
  }
}

// Its cost depends on the number of peers, however many messages are open.
void ProgressEngine::inspect() {
  if (since(inspected_) < kTick) return;
  inspected_ = Clock::now();
  for (int peer : protocol_.awaited_peers()) {
    if (!failure_.happened()) inspect(peer);
  }
  const auto timer = protocol_.first_timer();
  if (!timer || failure_.happened()) return;
  try {
    if (timer->policy.expired(timer->start))
      failure_.record(detector_.time_out(timer->policy.timeout, timer->signature));
  } catch (const Interrupted&) {
    failure_.record(interruption(topology_, timer->signature.kind));
  }
}

// A message is lost if its peer is gone. An any-source recv is lost if all peers are, or if one has died:
// a rank that ended in good order has sent all that it meant to.
void ProgressEngine::inspect(int peer) {
  std::optional<std::pair<int, RankStatus>> gone;
  bool hope = false;
  for (int rank = std::max(peer, 0); rank < (peer == kNoRank ? topology_.size() : peer + 1); ++rank) {
    if (rank == topology_.rank()) continue;
    const RankStatus status = liveness_.status(rank);
    if (!status.gone()) {
      hope = true;
      if (!topology_.is_local(rank)) remote_->probe(rank);
    } else if (!gone || status.presence == Presence::kDied) {
      gone.emplace(rank, status);
    }
  }
  if (!gone || (hope && gone->second.presence != Presence::kDied)) return;
  while (move()) {  // What it sent before it went still counts.
  }
  if (const auto lost = protocol_.stalled_on(peer)) {
    failure_.record(departure(topology_, {*lost, 0}, gone->first, gone->second));
  }
}

// Waiters do not count: one may be waiting for the very report that asks.
bool ProgressEngine::idle() const {
  return protocol_.idle() && reports_ == Visit::depth_in(*this, Visit::kReport);
}

void ProgressEngine::cancel_receives(const Failure& reason) {
  move();
  protocol_.cancel(std::make_exception_ptr(reason), false);
  report_all();
}

void ProgressEngine::close() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  wake_.notify_one();
  protocol_.bell().ring();
  helper_.join();
  protocol_.cancel(std::make_exception_ptr(abandonment(topology_, "called destroy with a message pending")),
                   true);
  report_all();
}

}  // namespace myext::p2p
