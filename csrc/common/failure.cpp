#include "common/failure.h"

#include <algorithm>
#include <cstring>
#include <iterator>
#include <sstream>

namespace myext {
namespace {

// Ranks with the same text share a row.
class Rows {
 public:
  void add(int rank, const std::string& text) {
    auto row = std::ranges::find(rows_, text, &Row::text);
    if (row == rows_.end()) row = rows_.insert(row, Row{text, {}});
    row->ranks.push_back(rank);
  }

  // The ranks outside a row that holds most ranks; none if there is no such row.
  std::vector<int> minority(size_t total) const {
    std::vector<int> ranks;
    for (const Row& row : rows_) {
      if (2 * row.ranks.size() <= total) ranks.insert(ranks.end(), row.ranks.begin(), row.ranks.end());
    }
    return ranks.size() == total ? std::vector<int>{} : ranks;
  }

  std::string table(const Topology& topology) const {
    size_t width = 0;
    for (const Row& row : rows_) width = std::max(width, topology.spell(row.ranks).size());
    std::string text;
    for (const Row& row : rows_) {
      const std::string who = topology.spell(row.ranks);
      text += "\n  " + who + ":" + std::string(width - who.size() + 1, ' ') + row.text;
    }
    return text;
  }

 private:
  struct Row {
    std::string text;
    std::vector<int> ranks;
  };
  std::vector<Row> rows_;
};

std::string tracing_hint(const Topology& topology, const std::vector<int>& traced) {
  if (traced.empty()) return "";
  return "\n" + topology.spell(traced) + (traced.size() == 1 ? " was" : " were") +
         " inside torch.jit.trace, which really communicates. Trace on every rank with the same check_trace,"
         " or trace on one rank inside `with torch_ext.dry_run():`.";
}

// The likeliest reason why these calls have met.
std::string mismatch_hint(const Topology& topology, const std::vector<std::pair<int, Description>>& calls) {
  const auto ranks_with = [&](uint8_t Description::* flag) {
    std::vector<int> ranks;
    for (const auto& [rank, description] : calls) {
      if (description.*flag != 0) ranks.push_back(rank);
    }
    return ranks;
  };
  if (const auto traced = ranks_with(&Description::traced); !traced.empty()) {
    return tracing_hint(topology, traced);
  }
  if (!ranks_with(&Description::raced).empty() && !ranks_with(&Description::from_callback).empty()) {
    return "\nA callback on the future of a message or of another group has no fixed place among this group's"
           " collectives. Give its calls a group of their own, or wait for it before the next call.";
  }
  if (const auto threaded = ranks_with(&Description::threaded); !threaded.empty()) {
    return "\nSeveral threads of " + topology.spell(threaded) +
           " use this group, and threads take turns differently on each rank. Give each thread a group of its"
           " own, as in async_save(..., process_group=dist.new_group()).";
  }
  const auto elsewhere = [&](const auto& call) {
    return call.second.model_site && call.second.model_site != calls[0].second.model_site;
  };
  if (std::ranges::none_of(calls, elsewhere)) return "";
  return "\nNot all ranks were running the model from the same line. To run it on some ranks alone, as under"
         " thop or FlopCounterMode, do that inside `with torch_ext.dry_run():`.";
}

std::string place_of(const Topology& topology, const Activity& activity) {
  if (activity.sequence == 0)
    return std::string(name_of(activity.signature.kind)) + " in " + topology.title();
  return "collective " + std::to_string(activity.sequence) + " of " + topology.title();
}

std::string waiting_line(const Topology& topology, const Activity& activity) {
  return "\n  waiting in: " + activity.signature.describe(topology);
}

std::string on_host(const Topology& topology, int rank) {
  return topology.hosts() == 1 ? "" : " on host " + topology.host_name(topology.host_of(rank));
}

const char* fate_of(Presence presence) {
  switch (presence) {
    case Presence::kDestroyed:
      return "destroyed the group";
    case Presence::kExited:
      return "exited";
    case Presence::kUnreachable:
      return "does not answer: it is stopped, or the network is cut";
    default:
      return "died";
  }
}

std::vector<LostRank> late(const Topology& topology, const std::vector<int>& ranks) {
  std::vector<LostRank> lost(ranks.size());
  std::ranges::transform(ranks, lost.begin(),
                         [&](int rank) { return lost_rank(topology, rank, Presence::kHere); });
  return lost;
}

// If nobody is missing, the others have finished without this rank.
std::vector<LostRank> lost_at_timeout(const Topology& topology, const RankStatuses& missing) {
  if (missing.empty()) return late(topology, {topology.rank()});
  std::vector<LostRank> lost;
  for (const auto& [rank, status] : missing) {
    if (status.presence == Presence::kUnreachable && status.silent != 0) {
      std::ranges::copy(late(topology, topology.members(topology.host_of(rank))), std::back_inserter(lost));
    } else {
      lost.push_back(lost_rank(topology, rank, status.presence));
    }
  }
  return lost;
}

std::string progress_of(const Topology& topology, const RankStatus& status) {
  if (status.presence == Presence::kUnreachable) return fate_of(status.presence);
  const Kind kind = status.last.kind;
  std::string text = "last ran " + status.last.describe(topology);
  if (kind != Kind::kNone && !is_message(kind)) {
    text += " (collective " + std::to_string(status.entered) + ")";
  }
  return status.gone() ? text + ", then " + fate_of(status.presence) : text;
}

}  // namespace

Description::Description(const Call& call, const Topology& topology)
    : traced(call.signature.traced),
      threaded(call.signature.threaded),
      raced(call.signature.origin.contested | call.signature.origin.overtaken),
      from_callback(call.signature.origin.line != 0 ? 1 : 0) {
  const Origin& origin = call.signature.origin;
  std::string words = call.signature.describe(topology) + (call.details ? call.details() : "");
  if (from_callback != 0) words += ", in the callback at line " + std::to_string(origin.line);
  if (origin.overtakes) words += ", ahead of one that was attached earlier";
  if (origin.overtaken) words += ", after one that was attached later";
  if (words.size() > letters.size()) words = words.substr(0, letters.size() - 3) + "...";
  words.copy(letters.data(), letters.size());
}

std::string Description::text() const { return {letters.data(), strnlen(letters.data(), letters.size())}; }

LostRank lost_rank(const Topology& topology, int rank, Presence presence) {
  using enum Presence;
  const Fate fate = presence == kDied        ? Fate::kDied
                    : presence == kExited    ? Fate::kExited
                    : presence == kDestroyed ? Fate::kDestroyed
                                             : Fate::kLate;
  return {topology.global_ranks()[rank], fate};
}

Failure disagreement(const Topology& topology, uint64_t sequence,
                     const std::vector<std::pair<int, Description>>& calls) {
  Rows rows;
  for (const auto& [rank, description] : calls) rows.add(rank, description.text());
  const std::vector<int> odd = rows.minority(calls.size());
  const std::string who = odd.empty() ? "the ranks" : topology.spell(odd);
  return {Cause::kMismatch, "myext: " + who + (odd.size() == 1 ? " disagrees on " : " disagree on ") +
                                place_of(topology, {{}, sequence}) + rows.table(topology) +
                                mismatch_hint(topology, calls)};
}

Failure wrong_receive(const Topology& topology, const Signature& sent, const Signature& expected, int tag) {
  Rows rows;
  rows.add(expected.root, sent.describe(topology));
  rows.add(topology.rank(), expected.describe(topology));
  return {Cause::kMismatch, "myext: the recv of " + topology.spell(topology.rank()) + " does not fit what " +
                                topology.spell(expected.root) + " sent with tag " + std::to_string(tag) +
                                " in " + topology.title() + rows.table(topology)};
}

Failure departure(const Topology& topology, const Activity& activity, int rank, const RankStatus& status) {
  return {Cause::kPeerGone,
          "myext: " + topology.spell(rank) + on_host(topology, rank) + " " + fate_of(status.presence) +
              ", and is needed for " + place_of(topology, activity) + waiting_line(topology, activity),
          {lost_rank(topology, rank, status.presence)}};
}

Failure timeout(const Topology& topology, const Activity& activity, Duration limit,
                const RankStatuses& missing) {
  Rows rows;
  std::vector<int> ranks;
  std::vector<int> traced;
  if (activity.signature.traced) traced.push_back(topology.rank());
  for (const auto& [rank, status] : missing) {
    const std::string host = on_host(topology, rank);
    rows.add(rank, (host.empty() ? "" : host.substr(1) + ", ") + progress_of(topology, status));
    ranks.push_back(rank);
    if (status.last.traced) traced.push_back(rank);
  }
  std::ostringstream text;
  text << "myext: " << (ranks.empty() ? "data" : topology.spell(ranks))
       << " did not arrive within the timeout of " << std::chrono::duration<double>(limit).count()
       << " s for " << place_of(topology, activity) << waiting_line(topology, activity)
       << rows.table(topology) << tracing_hint(topology, traced);
  if (activity.signature.monitored && !ranks.empty()) {  // In gloo's words too, which callers search for.
    text << "\nR" << topology.spell(topology.rank()).substr(1) << " timed out in monitoredBarrier. R"
         << topology.spell(ranks).substr(1) << " failed to pass monitoredBarrier.";
  }
  return {Cause::kTimeout, text.str(), lost_at_timeout(topology, missing)};
}

Failure still_pending(const Failure& timeout) {
  return {Cause::kTimeout,
          std::string(timeout.what()) + "\nThe call is still pending, and may be waited for again."};
}

Failure left_behind(const Topology& topology, Duration pause, const std::vector<int>& stopped) {
  return {Cause::kTimeout,
          "myext: " + topology.spell(topology.rank()) + on_host(topology, topology.rank()) +
              " was stopped for " + std::to_string(std::chrono::round<std::chrono::seconds>(pause).count()) +
              " s, and other hosts have hung up on it in " + topology.title(),
          late(topology, stopped)};
}

Failure destroyed() { return {Cause::kAborted, "myext: the process group has been destroyed"}; }

Failure interruption(const Topology& topology, Kind kind) {
  return abandonment(topology, std::string("was interrupted during ") + name_of(kind));
}

Failure abandonment(const Topology& topology, const std::string& what, const std::string& details) {
  return {Cause::kAborted,
          "myext: " + topology.spell(topology.rank()) + " " + what + " in " + topology.title() +
              (details.empty() ? "" : ": " + details),
          {{topology.global_ranks()[topology.rank()], Fate::kGaveUp}}};
}

}  // namespace myext
