#include "control/rounds.h"

namespace myext {

Rounds::Rounds(const Topology& topology, const Layout& layout, FirstFailure& failure, FaultDetector& detector)
    : topology_(topology),
      layout_(layout),
      failure_(failure),
      detector_(detector),
      spin_(layout, topology.local_rank()),
      local_rank_(topology.local_rank()),
      local_size_(topology.local_size()),
      factors_(local_size_) {}

void Rounds::begin(const Call& call, const WaitPolicy& policy, Judge judge) {
  spin_.note_core();
  call_ = &call;
  policy_ = policy;
  judge_ = judge;
  announcing_ = true;
}

void Rounds::meet() {
  ++round_;
  arrived_ = 0;
  if (announcing_) flag(local_rank_).signature = call_->signature;
  flag(local_rank_).round.store(round_);
  Doorbell& bell = layout_.host().round_bell;
  missed_ = local_rank_;
  Clock::duration waited{};
  if (all_arrived()) {
    if (bell.armed()) layout_.host().waker = round_ * kMaxRanksPerHost + local_rank_;
    bell.ring();  // The last rank to arrive always gets here, so sleepers are woken once per round.
  } else {
    waited = await(
        bell, spin_.for_peer(arrived_, policy_.spin), [this] { return all_arrived(); },
        [this](Clock::time_point start) { check(start); });
  }
  if (!announcing_) return;
  lateness_ = {round_, topology_.local_members()[last_to_arrive(waited)], waited};
  if (judge_ == Judge::kHere) charge_lateness();
  compare();
}

// A rank that spins sees the others arrive. One that may have slept asks who woke it.
int Rounds::last_to_arrive(Clock::duration waited) const {
  if (waited <= policy_.spin.busy) return missed_;
  const uint64_t waker = layout_.host().waker;
  return waker / kMaxRanksPerHost == round_ ? static_cast<int>(waker % kMaxRanksPerHost) % local_size_
                                            : missed_;
}

void Rounds::note_last_arrival(const Arrival& own, const Arrival& last) {
  if (last == own) return;
  Latecomer& latecomer = layout_.host().latecomer;
  latecomer.rank = static_cast<int>(last.rank);
  latecomer.delay = std::chrono::nanoseconds(wall_time() - own.time);
  latecomer.round = lateness_.round;
}

void Rounds::charge_lateness() {
  const Latecomer& latecomer = layout_.host().latecomer;
  if (judge_ == Judge::kCaller && latecomer.round == lateness_.round) {
    detector_.waited_for().charge(latecomer.rank, lateness_.waited + latecomer.delay.load());
  } else {
    detector_.waited_for().charge(lateness_.rank, lateness_.waited);
  }
}

bool Rounds::all_arrived() {
  while (arrived_ < local_size_ && flag(arrived_).round.load() >= round_) ++arrived_;
  if (arrived_ < local_size_) missed_ = arrived_;
  return arrived_ == local_size_;
}

void Rounds::check(Clock::time_point start) {
  // A peer that has completed this round may already have failed in a later call.
  if (failure_.happened() && all_arrived()) return;
  failure_.check();
  detector_.check_members();
  if (!policy_.expired(start)) return;
  std::vector<int> late;
  for (int local_rank = 0; local_rank < local_size_; ++local_rank) {
    if (flag(local_rank).round.load() < round_) late.push_back(topology_.local_members()[local_rank]);
  }
  if (!late.empty()) throw failure_.record(detector_.time_out_collective(policy_.timeout, late));
}

void Rounds::compare() {
  announcing_ = false;
  merged_ = call_->signature;
  for (int local_rank = 0; local_rank < local_size_; ++local_rank) {
    const Signature& theirs = flag(local_rank).signature;
    if (local_rank != local_rank_) merged_.merge(theirs);
    factors_[local_rank] = theirs.factor;
  }
  if (judge_ == Judge::kHere && !merged_.agreed()) fail_with_disagreement();
}

void Rounds::publish_description() { layout_.rank(local_rank_).description = Description(*call_, topology_); }

void Rounds::publish_disputed_description() {
  publish_description();
  if (Description::find_model_site == nullptr) return;
  layout_.rank(local_rank_).description.model_site = Description::find_model_site();
}

void Rounds::fail_with_disagreement() {
  publish_disputed_description();
  meet();
  std::vector<std::pair<int, Description>> calls;
  calls.reserve(local_size_);
  for (int local_rank = 0; local_rank < local_size_; ++local_rank) {
    calls.emplace_back(topology_.local_members()[local_rank], description(local_rank));
  }
  throw failure_.record(disagreement(topology_, call_->sequence, calls));
}

}  // namespace myext
