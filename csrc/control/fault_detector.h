#pragma once

#include <atomic>
#include <functional>
#include <vector>

#include "control/first_failure.h"
#include "control/liveness.h"
#include "control/progress.h"

namespace myext {

// Finds the ranks that hold a wait up, and fails the group in their name. Thread-safe.
class FaultDetector {
 public:
  FaultDetector(const Topology& topology, const Progress& progress, const Liveness& liveness,
                FirstFailure& failure)
      : topology_(topology), progress_(progress), liveness_(liveness), failure_(failure) {}
  // `survey` asks the other hosts how far their ranks have come; a silent host appears as its unreachable
  // leader. Set it before the first call.
  void set_remote_survey(std::function<RankStatuses()> survey) { remote_survey_ = std::move(survey); }

  // Throws if a rank left before finishing the current collective. One that left afterwards harms nobody.
  void check_members();
  // Blames the ranks that have not entered the current collective, or else `suspects`.
  Failure time_out_collective(Duration limit, const std::vector<int>& suspects = {});
  // For a call without a sequence number. Blames a message's peer, or the ranks that have handed fewer
  // collectives to NCCL than this one.
  Failure time_out(Duration limit, const Signature& signature);

 private:
  // Of all ranks but this one.
  RankStatuses survey();

  const Topology& topology_;
  const Progress& progress_;
  const Liveness& liveness_;
  FirstFailure& failure_;
  std::function<RankStatuses()> remote_survey_;
  std::atomic<size_t> checked_{0};
};

}  // namespace myext
