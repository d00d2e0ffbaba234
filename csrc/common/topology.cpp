#include "common/topology.h"

#include <algorithm>
#include <stdexcept>
#include <utility>

namespace myext {
namespace {

// Runs of at least `shortest_run` ranks are written as ranges.
std::string list_ranks(std::vector<int> ranks, size_t shortest_run) {
  std::ranges::sort(ranks);
  std::string text = ranks.size() == 1 ? "rank " : "ranks ";
  for (size_t first = 0; first < ranks.size();) {
    size_t end = first + 1;
    while (end < ranks.size() && ranks[end] == ranks[end - 1] + 1) ++end;
    text += (first == 0 ? "" : ", ") + std::to_string(ranks[first]);
    if (end - first >= shortest_run) {
      text += "-" + std::to_string(ranks[end - 1]);
      first = end;
    } else {
      ++first;
    }
  }
  return text;
}

}  // namespace

Topology::Topology(std::string name, int rank, std::vector<int> global_ranks, std::vector<int> host_of,
                   std::vector<std::string> host_names)
    : name_(std::move(name)),
      rank_(rank),
      global_ranks_(std::move(global_ranks)),
      host_of_(std::move(host_of)),
      host_names_(std::move(host_names)),
      members_(host_names_.size()) {
  if (!contains(rank))
    throw std::invalid_argument("myext: rank " + std::to_string(rank) + " is not a member");
  for (int member = 0; member < size(); ++member) {
    std::vector<int>& on_host = members_.at(host_of_.at(member));
    local_rank_of_.push_back(static_cast<int>(on_host.size()));
    on_host.push_back(member);
  }
  for (int host = 0; host < hosts(); ++host) {
    if (members_[host].size() > kMaxRanksPerHost) {
      throw std::invalid_argument("myext: " + title() + " has " + std::to_string(members_[host].size()) +
                                  " ranks on host " + host_name(host) + "; the limit is " +
                                  std::to_string(kMaxRanksPerHost) + " ranks per host");
    }
  }
}

std::string Topology::spell(const std::vector<int>& ranks) const {
  std::vector<int> globals;
  globals.reserve(ranks.size());
  for (int rank : ranks) globals.push_back(contains(rank) ? global_ranks_[rank] : rank);
  return list_ranks(std::move(globals), 9);
}

std::string Topology::title() const {
  return "group \"" + name_ + "\" (" + list_ranks(global_ranks_, 2) + ")";
}

}  // namespace myext
