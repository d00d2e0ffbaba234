#pragma once

#include <cstdint>
#include <vector>

#include "common/signature.h"
#include "control/fault_detector.h"
#include "control/first_failure.h"
#include "control/layout.h"
#include "control/spin_policy.h"
#include "control/wait.h"

namespace myext {

// A barrier of a host's ranks, whose first round in each call also compares the calls.
//
// Rounds alternate between two flags. A rank can only reuse one after everybody has raised the other, which
// they do after reading the first: so a round needs no closing barrier. One thread at a time uses this.
class Rounds {
 public:
  Rounds(const Topology& topology, const Layout& layout, FirstFailure& failure, FaultDetector& detector);

  enum class Judge : uint8_t { kHere, kCaller };

  // The next `meet` carries the signature. With `Judge::kHere` it throws if the ranks disagree.
  void begin(const Call& call, const WaitPolicy& policy, Judge judge = Judge::kHere);
  void meet();
  // Makes sure that the call has been compared, even if it moved no data.
  void settle() {
    if (announcing_) meet();
  }

  // How many rounds this rank has entered. Any thread may ask.
  uint64_t count() const { return layout_.rank(local_rank_).rounds(); }
  const WaitPolicy& policy() const { return policy_; }
  // Known after the call's first round: all signatures merged, and the PREMUL_SUM factors by local rank.
  const Signature& merged_signature() const { return merged_; }
  const double* factors() const { return factors_.data(); }

  // The rank that came last to a call, and when by the wall clock. The later of two is the greater.
  struct Arrival {
    int64_t time;
    int64_t rank;
    auto operator<=>(const Arrival&) const = default;
  };
  // For a leader, right after the call's first round: this host's, and then the last of all hosts'.
  Arrival last_arrival() const { return {wall_time(), lateness_.rank}; }
  void note_last_arrival(const Arrival& own, const Arrival& last);
  // With `Judge::kCaller`, each rank calls it once its leader has heard from the other hosts.
  void charge_lateness();

  // A description can be read once its writer has passed a later round.
  void publish_description();
  // The same, with what is too costly to find out for a call that may yet agree.
  void publish_disputed_description();
  const Description& description(int local_rank) const { return layout_.rank(local_rank).description; }
  // Every rank of the host calls this together.
  [[noreturn]] void fail_with_disagreement();

 private:
  // This rank's wait in a call's first round, until it is charged.
  struct Lateness {
    uint64_t round;
    int rank;
    Clock::duration waited;
  };

  RoundFlag& flag(int local_rank) const { return layout_.rank(local_rank).flags[round_ % 2]; }
  bool all_arrived();
  void check(Clock::time_point start);
  int last_to_arrive(Clock::duration waited) const;
  void compare();

  const Topology& topology_;
  const Layout layout_;
  FirstFailure& failure_;
  FaultDetector& detector_;
  const SpinPolicy spin_;
  const int local_rank_;
  const int local_size_;
  uint64_t round_ = 0;
  int arrived_ = 0;  // Local ranks below this one are known to have reached the round.
  int missed_ = 0;   // The local rank that was last seen missing.
  Lateness lateness_{};

  const Call* call_ = nullptr;
  WaitPolicy policy_;
  Judge judge_ = Judge::kHere;
  bool announcing_ = false;
  Signature merged_;
  std::vector<double> factors_;
};

}  // namespace myext
