#include "control/fault_detector.h"

#include <algorithm>

namespace myext {

void FaultDetector::check_members() {
  // Each query walks the kernel's list of locks, so a large host is covered over several calls.
  constexpr size_t kRanksPerCheck = 32;
  const Activity current = progress_.activity();
  const std::vector<int>& members = topology_.local_members();
  RankStatuses peers = liveness_.remote_departures();
  const size_t first = checked_.fetch_add(kRanksPerCheck);
  for (size_t step = 0; step < std::min(kRanksPerCheck, members.size()); ++step) {
    const int rank = members[(first + step) % members.size()];
    peers.emplace_back(rank, liveness_.status(rank));
  }
  std::erase_if(peers, [&](const auto& peer) {
    return !peer.second.gone() || peer.second.finished >= current.sequence;
  });
  if (peers.empty()) return;
  // If some have only followed another out, a death is the likelier cause.
  const auto& [rank, peer] = *std::ranges::min_element(peers, {}, [](const auto& entry) {
    return std::pair(entry.second.presence != Presence::kDied, entry.first);
  });
  throw failure_.record(departure(topology_, current, rank, peer));
}

RankStatuses FaultDetector::survey() {
  RankStatuses statuses = survey_other_hosts();
  for (int rank : topology_.local_members()) {
    if (rank != topology_.rank()) statuses.emplace_back(rank, liveness_.status(rank));
  }
  std::ranges::sort(statuses, {}, &RankStatuses::value_type::first);
  return statuses;
}

Failure FaultDetector::time_out_collective(Duration limit, const std::vector<int>& suspects) {
  const Activity current = progress_.activity();
  RankStatuses missing;
  RankStatuses suspected;
  RankStatuses unfinished;
  for (const auto& entry : survey()) {
    if (entry.second.entered < current.sequence) missing.push_back(entry);
    if (std::ranges::count(suspects, entry.first) != 0) suspected.push_back(entry);
    if (entry.second.finished < current.sequence) unfinished.push_back(entry);
  }
  if (missing.empty()) missing = suspected.empty() ? unfinished : suspected;
  return timeout(topology_, current, limit, missing);
}

Failure FaultDetector::time_out(Duration limit, const Signature& signature) {
  RankStatuses missing = survey();
  const int peer = signature.root;
  if (!is_message(signature.kind)) {
    std::erase_if(missing,
                  [&](const auto& entry) { return entry.second.delegated >= progress_.delegated(); });
  } else if (peer == topology_.rank()) {
    missing = {{peer, liveness_.status(peer)}};
  } else if (peer != kNoRank) {
    std::erase_if(missing, [&](const auto& entry) { return entry.first != peer; });
    if (missing.empty()) missing.emplace_back(peer, RankStatus{Presence::kUnreachable});
  }
  return timeout(topology_, {signature, 0}, limit, missing);
}

}  // namespace myext
