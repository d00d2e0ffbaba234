#include "shm/mailbox.h"

#include <optional>
#include <utility>

namespace myext::shm {
namespace {

class ScopedCount {
 public:
  explicit ScopedCount(std::atomic<int>& count) : count_(count) { ++count_; }
  ~ScopedCount() { --count_; }
  ScopedCount(const ScopedCount&) = delete;
  ScopedCount& operator=(const ScopedCount&) = delete;

 private:
  std::atomic<int>& count_;
};

}  // namespace

void Mailbox::connect(FarMail* far_mail) {
  far_mail_ = far_mail;
  postbox_.connect(far_mail);
}

void Mailbox::post(const MessagePtr& message) {
  wake_helper();
  health_.note(message->signature);
  postbox_.post(message);
  advance();
}

void Mailbox::wake_helper() {
  const std::scoped_lock lock(mutex_);
  if (closing_) throw abandonment(health_.roster(), "sent or received after destroy_process_group");
  ++posts_;
  if (!helper_.started()) helper_.start("myext-mail", owner_, [this] { serve(); });
  if (parked_) wake_.notify_one();
}

bool Mailbox::advance() {
  const ScopedCount count(ending_);
  std::vector<Postbox::Ending> endings;
  try {
    if (health_.failed()) postbox_.cancel(std::make_exception_ptr(health_.first_failure()), true);
    if (!postbox_.advance(endings)) return false;
  } catch (const std::exception& error) {
    health_.fail(abandonment(health_.roster(), "failed to move a message", error.what()));
  }
  ++progress_;
  for (const auto& [message, error] : endings) {
    std::exchange(message->on_end, nullptr)(*message, error);
    message->ended = true;
  }
  if (!endings.empty()) postbox_.bell().ring();  // Another thread may be waiting for one of these.
  return true;
}

void Mailbox::wait(const Message& message, const Patience& patience) {
  const ScopedCount count(waiters_);
  Clock::time_point last_move = Clock::now();
  Clock::time_point last_check = last_move;
  size_t moved = 0;
  const auto check = [&](Clock::time_point /*start*/) {
    last_check = Clock::now();
    if (std::exchange(moved, message.moved) != message.moved) last_move = last_check;
    inspect();
    if (patience.check_interrupt != nullptr) patience.check_interrupt(last_move);
    if (since(last_move) >= patience.timeout && !health_.failed()) {
      health_.time_out_message(patience.timeout, message.signature);
    }
  };
  const Roster& roster = health_.roster();
  const int peer = message.signature.root;
  const bool near = peer != kNoRank && roster.is_neighbour(peer);
  while (!message.ended) {
    await(
        postbox_.bell(), near ? health_.spin_for(roster.seat_of(peer), patience.spin) : patience.spin,
        [&] { return advance() || message.ended; }, check);
    // Other traffic may keep this thread from ever sleeping.
    if (!message.ended && since(last_check) >= kTick) check(last_check);
  }
}

void Mailbox::serve() {
  constexpr int kQuietTurnsBeforeParking = 100;
  std::unique_lock lock(mutex_);
  uint64_t seen_posts = 0;
  int quiet_turns = 0;
  while (!closing_) {
    wake_.wait_for(lock, 1ms);
    const bool posted = std::exchange(seen_posts, posts_) != posts_;
    lock.unlock();
    const auto needed = [this] { return !closing_ && waiters_ == 0 && !postbox_.idle(); };
    while (needed()) {
      await(
          postbox_.bell(), Spin::background(), [&] { return advance() || !needed(); },
          [this](Clock::time_point) { inspect(); });
      inspect();
    }
    const bool idle = postbox_.idle();
    lock.lock();
    quiet_turns = posted || seen_posts != posts_ ? 0 : quiet_turns + 1;
    if (quiet_turns < kQuietTurnsBeforeParking) continue;
    parked_ = true;
    const auto woken = [&] { return closing_ || seen_posts != posts_; };
    if (idle) {
      wake_.wait(lock, woken);
    } else {
      wake_.wait_for(lock, kTick, woken);  // A long wait is in progress on another thread.
    }
    parked_ = false;
  }
}

void Mailbox::inspect() {
  if (since(inspected_) < kTick) return;
  inspected_ = Clock::now();
  for (const MessagePtr& message : postbox_.open_messages()) {
    if (!health_.failed()) inspect(*message);
  }
}

// A message is lost if its peer is gone. An any-source recv is lost if all peers are, or if one has died:
// a rank that ended in good order has sent all that it meant to.
void Mailbox::inspect(const Message& message) {
  const Roster& roster = health_.roster();
  const int peer = message.signature.root;
  std::optional<std::pair<int, Standing>> gone;
  bool hope = false;
  for (int rank = std::max(peer, 0); rank < (peer == kNoRank ? roster.size() : peer + 1); ++rank) {
    if (rank == roster.rank()) continue;
    const Standing standing = health_.standing(rank);
    if (!standing.gone()) {
      hope = true;
      if (!roster.is_neighbour(rank)) far_mail_->probe(rank);
    } else if (!gone || standing.presence == Presence::kDied) {
      gone.emplace(rank, standing);
    }
  }
  if (gone && (!hope || gone->second.presence == Presence::kDied)) {
    while (advance()) {  // What it sent before it went still counts.
    }
    if (postbox_.is_stalled(message)) {
      health_.fail(departure(roster, {message.signature, 0}, gone->first, gone->second));
    }
  } else {
    check_patience(message);
  }
}

void Mailbox::check_patience(const Message& message) {
  const Clock::time_point start = message.wanted_since;
  if (start == Clock::time_point::max()) return;
  const Patience& patience = message.patience;
  try {
    if (patience.check_interrupt != nullptr) patience.check_interrupt(start);
    if (since(start) >= patience.timeout) health_.time_out_message(patience.timeout, message.signature);
  } catch (const Interrupted&) {
    health_.fail(interruption(health_.roster(), message.signature.kind));
  }
}

void Mailbox::cancel_receives(const Failure& reason) {
  advance();
  postbox_.cancel(std::make_exception_ptr(reason), false);
  advance();
}

void Mailbox::close() {
  {
    const std::scoped_lock lock(mutex_);
    closing_ = true;
  }
  wake_.notify_one();
  postbox_.bell().ring();
  helper_.join();
  postbox_.cancel(
      std::make_exception_ptr(abandonment(health_.roster(), "called destroy with a message pending")), true);
  advance();
}

}  // namespace myext::shm
