#pragma once

#include <atomic>
#include <memory>
#include <utility>

#include "control/fault_detector.h"

namespace myext {

// Returns the descriptor of a new segment, which the caller owns.
int create_segment(int local_size);

// This rank's hold on the memory that its host's ranks share. It only owns the parts: code that uses one
// takes that one.
struct ControlBlock {
  ControlBlock(Topology members, std::shared_ptr<const os::Segment> memory)
      : topology(std::move(members)), segment(std::move(memory)) {}

  const Topology topology;
  const std::shared_ptr<const os::Segment> segment;
  const Layout layout{segment->data(), topology.local_size()};
  std::atomic<Duration> timeout{Duration::max()};  // The group's.
  FirstFailure failure{layout};
  Progress progress{layout.rank(topology.local_rank()).status};
  Liveness liveness{topology, *segment, layout};
  FaultDetector detector{topology, progress, liveness, failure};
};

}  // namespace myext
