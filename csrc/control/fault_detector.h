#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "control/first_failure.h"
#include "control/liveness.h"
#include "control/progress.h"
#include "control/wait_times.h"

namespace myext {

// Finds the ranks that hold a wait up, and names them in a failure. Thread-safe.
class FaultDetector {
 public:
  FaultDetector(const Topology& topology, const Progress& progress, const Liveness& liveness,
                FirstFailure& failure)
      : topology_(topology), progress_(progress), liveness_(liveness), failure_(failure) {}
  // `survey` asks the other hosts how far their ranks have come; a host whose leader does not answer appears
  // as that unreachable rank, which is `silent` if no other rank there answers either. Set it before the
  // first call.
  void set_remote_survey(std::function<RankStatuses()> survey) { remote_survey_ = std::move(survey); }

  // Throws if a rank left before finishing the current collective. One that left afterwards harms nobody.
  void check_members();
  // These two only describe: the timeout of a single wait does not fail the group.
  // Blames the ranks that have not entered the current collective, or else `suspects`.
  [[nodiscard]] Failure time_out_collective(Duration limit, const std::vector<int>& suspects = {});
  // For a call without a sequence number. Blames a message's peer, or the ranks that have handed fewer
  // collectives to NCCL than this one.
  [[nodiscard]] Failure time_out(Duration limit, const Signature& signature);

  // Empty in a group on one host.
  RankStatuses survey_other_hosts() { return remote_survey_ ? remote_survey_() : RankStatuses{}; }
  WaitTimes& waited_for() { return waited_for_; }

 private:
  // Of all ranks but this one.
  RankStatuses survey();

  const Topology& topology_;
  const Progress& progress_;
  const Liveness& liveness_;
  FirstFailure& failure_;
  std::function<RankStatuses()> remote_survey_;
  std::atomic<size_t> checked_{0};
  WaitTimes waited_for_{topology_};
};

}  // namespace myext
