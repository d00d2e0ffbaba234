#include "runtime/watched_group.h"

#include <unistd.h>

#include <cmath>
#include <cstdio>
#include <map>
#include <sstream>
#include <tuple>

#include "common/encoded.h"

namespace myext {
namespace {

// Each warning about a call comes this many times later than the one before.
constexpr double kBackOff = 3;

// What stays the same for as long as a call stands still.
auto standstill(const Wait& wait) { return std::tuple(wait.type, wait.number, wait.progress, wait.wanted); }

// How far a rank has come in the calls of the wait's type.
uint64_t position(const RankStatus& status, const Wait& wait) {
  return wait.type == Wait::Type::kDelegated ? status.delegated : status.entered;
}

std::string spell_with_hosts(const Topology& topology, const std::vector<int>& ranks) {
  if (topology.hosts() == 1) return topology.spell(ranks);
  std::map<int, std::vector<int>> by_host;
  for (int rank : ranks) by_host[topology.host_of(rank)].push_back(rank);
  std::string text;
  for (const auto& [host, members] : by_host) {
    text += (text.empty() ? "" : " and ") + topology.spell(members) + " on host " + topology.host_name(host);
  }
  return text;
}

template <size_t kSize>
void copy_abridged(const std::string& text, std::array<char, kSize>& target) {
  (text.size() <= kSize ? text : text.substr(0, kSize - 3) + "...").copy(target.data(), kSize);
}

}  // namespace

std::string Wait::describe(const Topology& topology) const {
  return signature.describe(topology) + (tag != 0 ? " with tag " + std::to_string(tag) : "");
}

std::vector<Wait> WatchedGroup::open_calls() const {
  std::vector<Wait> calls;
  const BlockedThread on_futures = blocked_on_futures.foremost();
  const Activity activity = control.progress.activity();
  if (activity.sequence > control.progress.finished()) {
    BlockedThread blocked = demand_.callers.foremost();
    // A callback may make the call on behalf of a future.
    if (demand_.futures != 0 || blocked != BlockedThread::kNone) blocked = std::max(blocked, on_futures);
    if (demand_.futures_of_backward != 0) blocked = BlockedThread::kMain;
    calls.push_back({.type = Wait::Type::kCollective,
                     .signature = activity.signature,
                     .number = activity.sequence,
                     .progress = control.layout.rank(topology().local_rank()).rounds(),
                     .blocked = blocked});
  }
  // Asking NCCL whether it has finished would break a graph capture. It has not while a rank lags behind.
  if (const Activity last = control.progress.last_delegated(); last.sequence != 0 && calls.empty()) {
    calls.push_back({Wait::Type::kDelegated, last.signature, last.sequence, 0});
  }
  for (const p2p::Protocol::OpenMessage& message : messages_.sample()) {
    calls.push_back({.type = Wait::Type::kMessage,
                     .signature = message.signature,
                     .number = message.serial,
                     .progress = message.moved,
                     .tag = message.tag,
                     .wanted = message.waited_for || message.has_timer,
                     .in_transit = message.on_wire,
                     .blocked = std::max(message.blocked, message.has_timer ? on_futures : BlockedThread{})});
  }
  return calls;
}

void WatchedGroup::look() {
  std::vector<Wait> calls = control.failure.happened() ? std::vector<Wait>{} : open_calls();
  const auto by_standstill = [](const Wait& wait) { return standstill(wait); };
  std::ranges::sort(calls, {}, by_standstill);
  for (Wait& call : calls) {
    const auto before = std::ranges::lower_bound(waits_, standstill(call), {}, by_standstill);
    const bool seen = before != waits_.end() && standstill(*before) == standstill(call);
    call.first_seen = seen ? before->first_seen : Clock::now();
    call.warnings = seen ? before->warnings : 0;
  }
  waits_ = std::move(calls);
}

RankStatuses WatchedGroup::with_local_statuses(RankStatuses remote) const {
  for (int rank : topology().local_members()) {
    const Status& status = control.layout.rank(topology().local_rank_of(rank)).status;
    remote.emplace_back(rank, Progress::read(status, Presence::kHere));
  }
  return remote;
}

std::vector<int> WatchedGroup::awaited(const Wait& wait, const RankStatuses& remote) const {
  std::vector<int> late;
  if (wait.type == Wait::Type::kMessage) {
    if (wait.signature.root != kNoRank) return {wait.signature.root};
    for (int rank = 0; rank < topology().size(); ++rank) {
      if (rank != topology().rank()) late.push_back(rank);
    }
    return late;
  }
  std::vector<int> held_within;  // They have entered the call, and do not keep up.
  for (const auto& [rank, status] : with_local_statuses(remote)) {
    if (position(status, wait) < wait.number) late.push_back(rank);
    if (wait.type == Wait::Type::kDelegated || status.finished >= wait.number) continue;
    const bool lags = topology().is_local(rank)
                          ? control.layout.rank(topology().local_rank_of(rank)).rounds() < wait.progress
                          : status.silent;
    if (lags) held_within.push_back(rank);
  }
  return late.empty() ? held_within : late;
}

Stall WatchedGroup::summarise(const Wait& wait) const {
  Stall stall{.sequence = wait.sequence(),
              .group = settings.id,
              .seconds = static_cast<float>(wait.seconds()),
              .blocked = wait.blocked,
              .any_source = wait.any_source(),
              .in_transit = wait.in_transit};
  const std::vector<int> late = wait.any_source() ? std::vector<int>{} : awaited(wait, {});
  if (!late.empty()) stall.awaited = topology().global_ranks()[late.back()];
  copy_abridged(wait.describe(topology()), stall.call);
  copy_abridged(topology().name(), stall.group_name);
  return stall;
}

void WatchedGroup::warn_of_stalls() {
  if (settings.stall_warning == 0) return;
  bool warned_of_message = false;  // One stands for all.
  for (Wait& wait : waits_) {
    const double multiple = wait.seconds() / settings.stall_warning;
    if (!wait.wanted || multiple < std::pow(kBackOff, wait.warnings)) continue;
    while (multiple >= std::pow(kBackOff, wait.warnings) && wait.warnings < UINT8_MAX) ++wait.warnings;
    if (wait.type == Wait::Type::kMessage) {
      if (!std::exchange(warned_of_message, true)) warn(wait, {});
    } else if (const std::optional<RankStatuses> remote = win_turn_to_warn(wait)) {
      warn(wait, *remote);
    }
  }
}

// On each host the first rank to get here speaks for it. Of the hosts, the first that waits does.
std::optional<RankStatuses> WatchedGroup::win_turn_to_warn(const Wait& wait) const {
  std::atomic<uint64_t>& last = control.layout.host().warnings[wait.type == Wait::Type::kDelegated ? 1 : 0];
  const uint64_t own = wait.number << 8 | wait.warnings;
  uint64_t seen = last;
  if (seen >= own || !last.compare_exchange_strong(seen, own)) return std::nullopt;
  RankStatuses remote = control.detector.survey_other_hosts();
  const bool outranked = std::ranges::any_of(remote, [&](const auto& entry) {
    const auto& [rank, status] = entry;
    const bool waits = position(status, wait) >= wait.number &&
                       (wait.type == Wait::Type::kDelegated || status.finished < wait.number);
    return waits && !status.silent && topology().host_of(rank) < topology().host();
  });
  return outranked ? std::nullopt : std::optional(std::move(remote));
}

void WatchedGroup::warn(const Wait& wait, const RankStatuses& remote) const {
  const std::vector<int> late = awaited(wait, remote);
  if (late.empty()) return;
  const double seconds = wait.seconds();
  std::ostringstream text;
  text << "myext: " << wait.describe(topology()) << " (";
  if (wait.sequence() != 0) text << "collective " << wait.sequence() << " of ";
  text << "group \"" << topology().name() << "\") has waited "
       << (seconds < 10 ? std::round(10 * seconds) / 10 : std::floor(seconds)) << " s for "
       << (wait.any_source() ? "any rank" : spell_with_hosts(topology(), late))
       << ". To see why: python -m torch_ext status " << getpid();
  std::fputs((printable(text.str()) + "\n").c_str(), stderr);
}

}  // namespace myext
