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
  if (all_arrived()) {
    bell.ring();  // The last rank to arrive always gets here, so sleepers are woken once per round.
  } else {
    await(
        bell, spin_.for_peer(arrived_, policy_.spin), [this] { return all_arrived(); },
        [this](Clock::time_point start) { check(start); });
  }
  if (announcing_) compare();
}

bool Rounds::all_arrived() {
  while (arrived_ < local_size_ && flag(arrived_).round.load() >= round_) ++arrived_;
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

void Rounds::fail_with_disagreement() {
  publish_description();
  meet();
  std::vector<std::pair<int, Description>> calls;
  calls.reserve(local_size_);
  for (int local_rank = 0; local_rank < local_size_; ++local_rank) {
    calls.emplace_back(topology_.local_members()[local_rank], description(local_rank));
  }
  throw failure_.record(disagreement(topology_, call_->sequence, calls));
}

}  // namespace myext
