#include "core/failure.h"

#include <algorithm>
#include <cstring>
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

  std::string table(const Roster& roster) const {
    size_t width = 0;
    for (const Row& row : rows_) width = std::max(width, roster.spell(row.ranks).size());
    std::string text;
    for (const Row& row : rows_) {
      const std::string who = roster.spell(row.ranks);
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

std::string tracing_hint(const Roster& roster, const std::vector<int>& traced) {
  if (traced.empty()) return "";
  return "\n" + roster.spell(traced) + (traced.size() == 1 ? " was" : " were") +
         " inside torch.jit.trace, which really communicates. Trace on every rank with the same check_trace,"
         " or trace on one rank inside `with torch_ext.dry_run():`.";
}

std::string place_of(const Roster& roster, const Activity& activity) {
  if (activity.sequence == 0) return std::string(name_of(activity.signature.kind)) + " in " + roster.title();
  return "collective " + std::to_string(activity.sequence) + " of " + roster.title();
}

std::string waiting_line(const Roster& roster, const Activity& activity) {
  return "\n  waiting in: " + activity.signature.describe(roster);
}

std::string on_host(const Roster& roster, int rank) {
  return roster.hosts() == 1 ? "" : " on host " + roster.host_name(roster.host_of(rank));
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

std::string progress_of(const Roster& roster, const Standing& standing) {
  if (standing.presence == Presence::kUnreachable) return fate_of(standing.presence);
  const Kind kind = standing.last.kind;
  std::string text = "last ran " + standing.last.describe(roster);
  if (kind != Kind::kNone && kind != Kind::kSend && kind != Kind::kRecv) {
    text += " (collective " + std::to_string(standing.entered) + ")";
  }
  return standing.gone() ? text + ", then " + fate_of(standing.presence) : text;
}

}  // namespace

Description::Description(const Call& call, const Roster& roster) : traced(call.signature.traced) {
  std::string words = call.signature.describe(roster) + (call.details ? call.details() : "");
  if (words.size() > letters.size()) words = words.substr(0, letters.size() - 3) + "...";
  words.copy(letters.data(), letters.size());
}

std::string Description::text() const { return {letters.data(), strnlen(letters.data(), letters.size())}; }

Failure disagreement(const Roster& roster, uint64_t sequence,
                     const std::vector<std::pair<int, Description>>& calls) {
  Rows rows;
  std::vector<int> traced;
  for (const auto& [rank, description] : calls) {
    rows.add(rank, description.text());
    if (description.traced != 0) traced.push_back(rank);
  }
  const std::vector<int> odd = rows.minority(calls.size());
  const std::string who = odd.empty() ? "the ranks" : roster.spell(odd);
  return {Cause::kMismatch, "myext: " + who + (odd.size() == 1 ? " disagrees on " : " disagree on ") +
                                place_of(roster, {{}, sequence}) + rows.table(roster) +
                                tracing_hint(roster, traced)};
}

Failure wrong_receive(const Roster& roster, const Signature& sent, const Signature& expected, int tag) {
  Rows rows;
  rows.add(expected.root, sent.describe(roster));
  rows.add(roster.rank(), expected.describe(roster));
  return {Cause::kMismatch, "myext: the recv of " + roster.spell(roster.rank()) + " does not fit what " +
                                roster.spell(expected.root) + " sent with tag " + std::to_string(tag) +
                                " in " + roster.title() + rows.table(roster)};
}

Failure departure(const Roster& roster, const Activity& activity, int rank, const Standing& standing) {
  return {Cause::kPeerGone, "myext: " + roster.spell(rank) + on_host(roster, rank) + " " +
                                fate_of(standing.presence) + ", and is needed for " +
                                place_of(roster, activity) + waiting_line(roster, activity)};
}

Failure timeout(const Roster& roster, const Activity& activity, Duration limit, const Standings& missing) {
  Rows rows;
  std::vector<int> ranks;
  std::vector<int> traced;
  if (activity.signature.traced) traced.push_back(roster.rank());
  for (const auto& [rank, standing] : missing) {
    const std::string host = on_host(roster, rank);
    rows.add(rank, (host.empty() ? "" : host.substr(1) + ", ") + progress_of(roster, standing));
    ranks.push_back(rank);
    if (standing.last.traced) traced.push_back(rank);
  }
  std::ostringstream text;
  text << "myext: " << (ranks.empty() ? "data" : roster.spell(ranks))
       << " did not arrive within the timeout of " << std::chrono::duration<double>(limit).count()
       << " s for " << place_of(roster, activity) << waiting_line(roster, activity) << rows.table(roster)
       << tracing_hint(roster, traced);
  if (activity.signature.monitored && !ranks.empty()) {  // In gloo's words too, which callers search for.
    text << "\nR" << roster.spell(roster.rank()).substr(1) << " timed out in monitoredBarrier. R"
         << roster.spell(ranks).substr(1) << " failed to pass monitoredBarrier.";
  }
  return {Cause::kTimeout, text.str()};
}

Failure interruption(const Roster& roster, Kind kind) {
  return abandonment(roster, std::string("was interrupted during ") + name_of(kind));
}

Failure abandonment(const Roster& roster, const std::string& what, const std::string& details) {
  return {Cause::kAborted, "myext: " + roster.spell(roster.rank()) + " " + what + " in " + roster.title() +
                               (details.empty() ? "" : ": " + details)};
}

}  // namespace myext
