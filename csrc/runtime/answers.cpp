#include "runtime/answers.h"

#include <cstring>
#include <future>
#include <set>

namespace myext::answers {
namespace {

Json thread_value(BlockedThread thread) {
  return thread == BlockedThread::kNone ? Json() : thread == BlockedThread::kMain ? "main" : "other";
}

Json wait_value(const Stall& stall, const std::string& call, const std::string& group,
                const std::vector<int>& awaited) {
  return Json::dict({{"call", call},
                     {"group", group},
                     {"group_id", stall.group},
                     {"sequence", stall.sequence != 0 ? Json(stall.sequence) : Json()},
                     {"thread", thread_value(stall.blocked)},
                     {"any_source", stall.any_source != 0},
                     {"in_transit", stall.in_transit != 0},
                     {"awaited", awaited}});
}

template <size_t kSize>
std::string text_in(const std::array<char, kSize>& letters) {
  return {letters.data(), strnlen(letters.data(), kSize)};
}

Json remote_state(const RankStatus& status) {
  const Stall& stall = status.stall;
  const bool unreachable = status.presence == Presence::kUnreachable;
  const char* state = status.gone() ? "gone" : unreachable || status.silent ? "unresponsive" : "alive";
  const bool waits = status.presence == Presence::kHere && !status.silent && stall.call[0] != 0;
  const auto awaited = stall.awaited != kNoRank ? std::vector{stall.awaited} : std::vector<int>{};
  return Json::dict(
      {{"state", state},
       {"wait",
        waits ? wait_value(stall, text_in(stall.call), text_in(stall.group_name), awaited) : Json()}});
}

// The ranks of other hosts. Those in one state share a row, so that a large job fits the mailbox.
class RemoteRanks {
 public:
  void add(const Topology& topology, const RankStatuses& statuses) {
    for (const auto& [rank, status] : statuses) {
      const int global_rank = topology.global_ranks()[rank];
      if (!known_.insert(global_rank).second) continue;
      const Json state = remote_state(status);
      Row& row = rows_.try_emplace(state.str(), Row{state}).first->second;
      row.ranks.push_back(global_rank);
      row.seconds = std::max<double>(row.seconds, status.stall.seconds);
    }
  }

  Json rows() const {
    Json rows = Json::list();
    for (auto [key, row] : rows_) {
      row.state.set("ranks", row.ranks);
      row.state.set("seconds", row.seconds);
      rows.append(row.state);
    }
    return rows;
  }

 private:
  struct Row {
    Json state;
    std::vector<int> ranks{};
    double seconds = 0;
  };
  std::set<int> known_;
  std::map<std::string, Row> rows_;
};

// Of the largest group, and of those with a call that is open. They run side by side, since each one waits
// for a silent host.
std::vector<RankStatuses> survey(const Groups& groups) {
  const auto size = [](const WatchedGroup* group) { return group->topology().size(); };
  const WatchedGroup* const largest = std::ranges::max(groups, {}, size);
  std::vector<std::future<RankStatuses>> surveys(groups.size());
  for (size_t index = 0; index < groups.size(); ++index) {
    WatchedGroup* const group = groups[index];
    if (group->topology().hosts() == 1 || group->control.failure.happened()) continue;
    if (group != largest && group->waits().empty()) continue;
    surveys[index] =
        std::async(std::launch::async, [group] { return group->control.detector.survey_other_hosts(); });
  }
  std::vector<RankStatuses> statuses;
  statuses.reserve(surveys.size());
  for (auto& survey : surveys) statuses.push_back(survey.valid() ? survey.get() : RankStatuses{});
  return statuses;
}

Json hosts_of(const Groups& groups) {
  std::map<int, const std::string*> host_of;
  for (const WatchedGroup* group : groups) {
    const Topology& topology = group->topology();
    for (int rank = 0; rank < topology.size(); ++rank) {
      host_of.try_emplace(topology.global_ranks()[rank], &topology.host_name(topology.host_of(rank)));
    }
  }
  std::map<std::string, std::vector<int>> ranks_on;
  for (const auto& [rank, host] : host_of) ranks_on[*host].push_back(rank);
  Json hosts = Json::dict();
  for (const auto& [host, ranks] : ranks_on) hosts.set(host, ranks);
  return hosts;
}

}  // namespace

Json counters(const Groups& groups) {
  History::Total sum;
  std::map<int, double> seconds_by_rank;
  for (const WatchedGroup* group : groups) {
    for (const History::Total& total : group->history.totals()) {
      sum.calls += total.calls;
      sum.bytes += total.bytes;
    }
    for (int rank = 0; rank < group->topology().size(); ++rank) {
      const double seconds = group->control.detector.waited_for().seconds(rank);
      if (seconds > 0) seconds_by_rank[group->topology().global_ranks()[rank]] += seconds;
    }
  }
  Json waited_for = Json::dict();
  for (const auto& [rank, seconds] : seconds_by_rank) waited_for.set(std::to_string(rank), seconds);
  return Json::dict({{"time", to_seconds(Clock::now().time_since_epoch())},
                     {"calls", sum.calls},
                     {"bytes", sum.bytes},
                     {"waited_for", waited_for}});
}

Json waits(const Groups& groups) {
  const std::vector<RankStatuses> surveys = survey(groups);
  RemoteRanks remote;
  Json waits = Json::list();
  Json entered = Json::dict();
  Json errors = Json::list();
  for (size_t index = 0; index < groups.size(); ++index) {
    WatchedGroup& group = *groups[index];
    const Topology& topology = group.topology();
    group.look();  // The surveys may have taken a while.
    remote.add(topology, surveys[index]);
    if (topology.hosts() > 1)
      entered.set(std::to_string(group.settings.id), group.control.progress.sequence());
    if (group.control.failure.happened()) {
      const std::string error = group.control.failure.get().what();
      errors.append(error.substr(0, error.find("\n  ")));
    }
    for (const Wait& wait : group.waits()) {
      std::vector<int> awaited = group.awaited(wait, surveys[index]);
      if (wait.type == Wait::Type::kDelegated && awaited.empty()) continue;
      for (int& rank : awaited) rank = topology.global_ranks()[rank];
      Json value = wait_value(group.summarise(wait), wait.describe(topology), topology.name(), awaited);
      value.set("seconds", wait.seconds());
      value.set("wanted", wait.wanted);
      waits.append(value);
    }
  }
  return Json::dict({{"waits", waits},
                     {"remote", remote.rows()},
                     {"hosts", hosts_of(groups)},
                     {"entered", entered},
                     {"errors", errors}});
}

}  // namespace myext::answers
