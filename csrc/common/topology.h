#pragma once

#include <string>
#include <vector>

namespace myext {

inline constexpr int kMaxRanksPerHost = 256;

// Who is in a group and where. "Rank" means the rank in the group; only messages use global ranks.
// A host's members are numbered by their local rank; local rank 0 leads the host.
class Topology {
 public:
  // `host_of` numbers the hosts from 0 without gaps; `host_names` has a name for each.
  Topology(std::string name, int rank, std::vector<int> global_ranks, std::vector<int> host_of,
           std::vector<std::string> host_names);

  const std::string& name() const { return name_; }
  int rank() const { return rank_; }
  int size() const { return static_cast<int>(global_ranks_.size()); }
  const std::vector<int>& global_ranks() const { return global_ranks_; }
  bool contains(int rank) const { return rank >= 0 && rank < size(); }

  int hosts() const { return static_cast<int>(members_.size()); }
  int host() const { return host_of_[rank_]; }
  int host_of(int rank) const { return host_of_[rank]; }
  const std::string& host_name(int host) const { return host_names_[host]; }
  const std::vector<int>& members(int host) const { return members_[host]; }
  int leader(int host) const { return members_[host].front(); }

  const std::vector<int>& local_members() const { return members_[host()]; }
  bool is_local(int rank) const { return host_of_[rank] == host(); }
  int local_size() const { return static_cast<int>(local_members().size()); }
  int local_rank() const { return local_rank_of_[rank_]; }
  int local_rank_of(int rank) const { return local_rank_of_[rank]; }

  // "rank 2" or "ranks 0, 1, 3", in global ranks.
  std::string spell(const std::vector<int>& ranks) const;
  std::string spell(int rank) const { return spell(std::vector{rank}); }
  // `group "default" (ranks 0-3)`
  std::string title() const;

 private:
  std::string name_;
  int rank_;
  std::vector<int> global_ranks_;
  std::vector<int> host_of_;
  std::vector<std::string> host_names_;
  std::vector<int> local_rank_of_;
  std::vector<std::vector<int>> members_;
};

}  // namespace myext
