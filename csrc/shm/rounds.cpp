#include "shm/rounds.h"

namespace myext::shm {

Rounds::Rounds(Health& health)
    : health_(health),
      layout_(health.layout()),
      seat_(health.roster().seat()),
      seats_(health.roster().seats()),
      factors_(seats_) {}

void Rounds::begin(const Call& call, const Patience& patience, Judge judge) {
  call_ = &call;
  patience_ = patience;
  judge_ = judge;
  announcing_ = true;
}

void Rounds::meet() {
  ++round_;
  arrived_ = 0;
  if (announcing_) flag(seat_).signature = call_->signature;
  flag(seat_).round.store(round_);
  Doorbell& bell = layout_.host().round_bell;
  if (all_arrived()) {
    bell.ring();  // The last rank to arrive always gets here, so sleepers are woken once per round.
  } else {
    await(
        bell, health_.spin_for(arrived_, patience_.spin), [this] { return all_arrived(); },
        [this](Clock::time_point start) { check(start); });
  }
  if (announcing_) compare();
}

bool Rounds::all_arrived() {
  while (arrived_ < seats_ && flag(arrived_).round.load() >= round_) ++arrived_;
  return arrived_ == seats_;
}

void Rounds::check(Clock::time_point start) {
  // A peer that has completed this round may already have failed in a later call.
  if (health_.failed() && all_arrived()) return;
  health_.throw_if_failed();
  health_.check_members();
  if (patience_.check_interrupt != nullptr) patience_.check_interrupt(start);
  if (since(start) < patience_.timeout) return;
  std::vector<int> late;
  for (int seat = 0; seat < seats_; ++seat) {
    if (flag(seat).round.load() < round_) late.push_back(health_.roster().neighbours()[seat]);
  }
  if (!late.empty()) throw health_.time_out_collective(patience_.timeout, late);
}

void Rounds::compare() {
  announcing_ = false;
  tally_ = call_->signature;
  for (int seat = 0; seat < seats_; ++seat) {
    const Signature& theirs = flag(seat).signature;
    if (seat != seat_) tally_.merge(theirs);
    factors_[seat] = theirs.factor;
  }
  if (judge_ == Judge::kHere && !tally_.agreed()) fail_with_disagreement();
}

void Rounds::publish_description() {
  layout_.seat(seat_).description = Description(*call_, health_.roster());
}

void Rounds::fail_with_disagreement() {
  publish_description();
  meet();
  std::vector<std::pair<int, Description>> calls;
  calls.reserve(seats_);
  for (int seat = 0; seat < seats_; ++seat) {
    calls.emplace_back(health_.roster().neighbours()[seat], description(seat));
  }
  throw health_.fail(disagreement(health_.roster(), health_.sequence(), calls));
}

}  // namespace myext::shm
