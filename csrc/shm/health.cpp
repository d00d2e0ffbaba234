#include "shm/health.h"

#include <algorithm>
#include <cstring>

namespace myext::shm {
namespace {

using SignatureWords = std::array<uint64_t, sizeof(Signature) / sizeof(uint64_t)>;

}  // namespace

Health::Health(const Roster& roster, const os::Segment& segment)
    : roster_(roster),
      segment_(segment),
      layout_(segment.data(), roster.seats()),
      status_(layout_.seat(roster.seat()).status) {
  segment.occupy(roster.seat());
}

Failure Health::first_failure() {
  const std::scoped_lock lock(mutex_);
  if (!failure_) {
    const FailureRecord& shared = layout_.host().failure;
    failure_.emplace(shared.cause,
                     std::string(shared.text.data(), std::min<size_t>(shared.length, shared.text.size())));
    failed_ = true;
  }
  return *failure_;
}

// Returns whether this is the host's first failure.
bool Health::record(const Failure& failure) {
  if (failed()) return false;
  FailureRecord& shared = layout_.host().failure;
  auto empty = FailureRecord::kEmpty;
  const bool first = shared.state.compare_exchange_strong(empty, FailureRecord::kClaimed);
  if (first) {
    shared.cause = failure.cause();
    shared.length = std::string_view(failure.what()).copy(shared.text.data(), shared.text.size());
    shared.state = FailureRecord::kWritten;
  } else {
    // The first writer may never finish, so this rank keeps its own account.
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = failure;
    failed_ = true;
  }
  layout_.host().round_bell.ring();
  for (int seat = 0; seat < roster_.seats(); ++seat) layout_.seat(seat).mail_bell.ring();
  return first;
}

Failure Health::fail(const Failure& failure) {
  if (record(failure) && far_ranks_ != nullptr) far_ranks_->announce(failure);
  return first_failure();
}

Failure Health::adopt(const Failure& failure) {
  record(failure);
  return first_failure();
}

uint64_t Health::enter(const Signature& signature) {
  note(signature);
  const std::scoped_lock lock(mutex_);
  collective_ = signature;
  status_.entered.store(sequence() + 1, std::memory_order_release);
  return sequence();
}

void Health::note(const Signature& signature) {
  // Peers read this line whenever they wait, so it is only written when it changes.
  std::atomic<int>& core = layout_.seat(roster_.seat()).core;
  if (const int now = os::current_core(); core.load(std::memory_order_relaxed) != now) core = now;
  SignatureWords words;
  std::memcpy(words.data(), &signature, sizeof(words));
  for (size_t index = 0; index < words.size(); ++index) {
    status_.last[index].store(words[index], std::memory_order_relaxed);
  }
}

void Health::note_delegated(const Signature& signature) {
  note(signature);
  ++status_.delegated;
}

void Health::leave() {
  auto here = Presence::kHere;
  status_.intent.compare_exchange_strong(here, Presence::kDestroyed);
  segment_.vacate(roster_.seat());
}

Spin Health::spin_for(int seat, Spin usual) const {
  const int core = layout_.seat(seat).core.load(std::memory_order_relaxed);
  return core != 0 && core == os::current_core() ? usual.without_busy() : usual;
}

Standing Health::standing(int rank) const {
  if (!roster_.is_neighbour(rank)) {
    const std::scoped_lock lock(mutex_);
    const auto found = far_departures_.find(rank);
    return found == far_departures_.end() ? Standing{} : found->second;
  }
  // The lock comes first: the counters of a rank that is gone are final.
  const bool occupied = segment_.is_occupied(roster_.seat_of(rank));
  const Status& status = layout_.seat(roster_.seat_of(rank)).status;
  Standing standing;
  if (!occupied)
    standing.presence = status.intent == Presence::kHere ? Presence::kDied : status.intent.load();
  standing.entered = status.entered;
  standing.finished = status.finished;
  standing.delegated = status.delegated;
  SignatureWords words;
  std::ranges::copy(status.last, words.begin());
  std::memcpy(static_cast<void*>(&standing.last), words.data(), sizeof(words));
  return standing;
}

void Health::record_departure(int rank, const Standing& standing) {
  const std::scoped_lock lock(mutex_);
  far_departures_.insert_or_assign(rank, standing);
}

Activity Health::activity() const {
  const std::scoped_lock lock(mutex_);
  return {collective_, sequence()};
}

void Health::check_members() {
  // Each query walks the kernel's list of locks, so a large host is covered over several calls.
  constexpr int kSeatsPerCheck = 32;
  std::unique_lock lock(mutex_);
  const Activity current{collective_, sequence()};
  Standings peers(far_departures_.begin(), far_departures_.end());
  const int first = std::exchange(next_seat_, (next_seat_ + kSeatsPerCheck) % roster_.seats());
  lock.unlock();
  for (int step = 0; step < std::min(kSeatsPerCheck, roster_.seats()); ++step) {
    const int rank = roster_.neighbours()[(first + step) % roster_.seats()];
    peers.emplace_back(rank, standing(rank));
  }
  std::erase_if(peers, [&](const auto& peer) {
    return !peer.second.gone() || peer.second.finished >= current.sequence;
  });
  if (peers.empty()) return;
  // If some have only followed another out, a death is the likelier cause.
  const auto& [rank, peer] = *std::ranges::min_element(peers, {}, [](const auto& entry) {
    return std::pair(entry.second.presence != Presence::kDied, entry.first);
  });
  throw fail(departure(roster_, current, rank, peer));
}

Standings Health::survey() {
  Standings standings = far_ranks_ != nullptr ? far_ranks_->survey() : Standings{};
  for (int rank : roster_.neighbours()) standings.emplace_back(rank, standing(rank));
  std::ranges::sort(standings, {}, &Standings::value_type::first);
  return standings;
}

Failure Health::time_out_collective(Duration limit, const std::vector<int>& suspects) {
  const Activity current = activity();
  Standings missing;
  Standings suspected;
  Standings unfinished;
  for (const auto& entry : survey()) {
    if (entry.first == roster_.rank()) continue;
    if (entry.second.entered < current.sequence) missing.push_back(entry);
    if (std::ranges::count(suspects, entry.first) != 0) suspected.push_back(entry);
    if (entry.second.finished < current.sequence) unfinished.push_back(entry);
  }
  if (missing.empty()) missing = suspected.empty() ? unfinished : suspected;
  return fail(timeout(roster_, current, limit, missing));
}

Failure Health::time_out_message(Duration limit, const Signature& signature) {
  Standings missing = survey();
  const int peer = signature.root;
  std::erase_if(missing, [&](const auto& entry) {
    return peer == kNoRank ? entry.first == roster_.rank() : entry.first != peer;
  });
  if (missing.empty() && peer != kNoRank) {
    missing.emplace_back(peer, Standing{}).second.presence = Presence::kUnreachable;
  }
  return fail(timeout(roster_, {signature, 0}, limit, missing));
}

}  // namespace myext::shm
