#include "control/liveness.h"

#include <unistd.h>

#include "control/progress.h"

namespace myext {

Liveness::Liveness(const Topology& topology, const os::Segment& segment, const Layout& layout)
    : topology_(topology), segment_(segment), layout_(layout) {
  segment.lock(topology.local_rank());
}

void Liveness::leave() {
  auto here = Presence::kHere;
  own_status().intent.compare_exchange_strong(here, Presence::kDestroyed);
  segment_.unlock(topology_.local_rank());
  const std::scoped_lock lock(mutex_);
  lifeline_.reset();
}

Liveness::Lifeline::~Lifeline() { close(descriptor_); }

RankStatus Liveness::status(int rank) const {
  if (!topology_.is_local(rank)) {
    const std::scoped_lock lock(mutex_);
    const auto found = remote_departures_.find(rank);
    return found == remote_departures_.end() ? RankStatus{} : found->second;
  }
  // The lock comes first: the counters of a rank that is gone are final.
  const bool alive = segment_.is_locked(topology_.local_rank_of(rank));
  const Status& status = layout_.rank(topology_.local_rank_of(rank)).status;
  if (alive) return Progress::read(status, Presence::kHere);
  const Presence intent = status.intent;
  return Progress::read(status, intent == Presence::kHere ? Presence::kDied : intent);
}

void Liveness::record_remote_departure(int rank, const RankStatus& status) {
  const std::scoped_lock lock(mutex_);
  remote_departures_.insert_or_assign(rank, status);
}

RankStatuses Liveness::remote_departures() const {
  const std::scoped_lock lock(mutex_);
  return {remote_departures_.begin(), remote_departures_.end()};
}

}  // namespace myext
