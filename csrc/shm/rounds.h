#pragma once

#include <cstdint>
#include <vector>

#include "core/signature.h"
#include "shm/health.h"
#include "shm/wait.h"

namespace myext::shm {

// The meeting point of a host's ranks: a barrier whose first round in each call also compares the calls.
//
// Rounds alternate between two flags. A rank can only reuse one after everybody has raised the other, which
// they do after reading the first: so a round needs no closing barrier. One thread at a time uses this.
class Rounds {
 public:
  explicit Rounds(Health& health);

  enum class Judge : uint8_t { kHere, kCaller };

  // The next `meet` carries the signature. With `Judge::kHere` it throws if the ranks disagree.
  void begin(const Call& call, const Patience& patience, Judge judge = Judge::kHere);
  void meet();
  // Makes sure that the call has been compared, even if it moved no data.
  void settle() {
    if (announcing_) meet();
  }

  // How many rounds this rank has entered. Any thread may ask.
  uint64_t count() const {
    const auto& flags = layout_.seat(seat_).flags;
    return std::max(flags[0].round.load(), flags[1].round.load());
  }
  const Patience& patience() const { return patience_; }
  // Known after the call's first round: all signatures merged, and the PREMUL_SUM factors by seat.
  const Signature& tally() const { return tally_; }
  const double* factors() const { return factors_.data(); }

  // A description can be read once its writer has passed a later round.
  void publish_description();
  const Description& description(int seat) const { return layout_.seat(seat).description; }
  // Every rank of the host calls this together.
  [[noreturn]] void fail_with_disagreement();

 private:
  RoundFlag& flag(int seat) const { return layout_.seat(seat).flags[round_ % 2]; }
  bool all_arrived();
  void check(Clock::time_point start);
  void compare();

  Health& health_;
  const Layout layout_;
  const int seat_;
  const int seats_;
  uint64_t round_ = 0;
  int arrived_ = 0;  // Seats below this one are known to have reached the round.

  const Call* call_ = nullptr;
  Patience patience_;
  Judge judge_ = Judge::kHere;
  bool announcing_ = false;
  Signature tally_;
  std::vector<double> factors_;
};

}  // namespace myext::shm
