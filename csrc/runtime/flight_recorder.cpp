#include "runtime/flight_recorder.h"

#include <map>
#include <set>

#include "common/encoded.h"

namespace myext {
namespace {

// A process group as the dump names it.
struct RecordedGroup {
  std::string name;
  std::string description;
  std::set<int> ranks;
};

// The sizes are flat, since ranks may pass the same number of elements in different shapes.
struct RecordedCall {
  std::string name;
  uint64_t inputs = 0;
  uint64_t outputs = 0;
};

std::string recorded_name(const Topology& topology) {
  return topology.name() == "default" ? "0" : topology.name();
}

RecordedGroup recorded_group(const Topology& topology) {
  return {recorded_name(topology),
          topology.name() == "default" ? "default_pg" : "undefined",
          {topology.global_ranks().begin(), topology.global_ranks().end()}};
}

// Under the names that torchfrtrace knows. It expects equal sizes on all ranks, except in an all_to_all.
RecordedCall recorded_collective(const History::Record& record, int ranks) {
  const auto [bytes, inputs, outputs] = record.sizes;
  const uint64_t larger = std::max(inputs, outputs);
  const bool uneven = record.signature.layout != 0 && record.signature.count * ranks != larger;
  switch (const Kind kind = record.signature.kind) {
    case Kind::kBarrier:
    case Kind::kGpuSetup:
      return {"all_reduce_barrier"};
    case Kind::kSparseAllReduce:
      return {"all_reduce", larger, larger};
    case Kind::kBroadcast:
    case Kind::kReduce:
      return {name_of(kind), larger, larger};
    case Kind::kAllGather:
      if (uneven) return {"_broadcast_oop", larger, larger};
      return {name_of(kind), inputs, outputs};
    case Kind::kReduceScatter:
      if (uneven) return {"_reduce_oop", larger, larger};
      [[fallthrough]];
    default:
      return {name_of(kind), inputs, outputs};
  }
}

// torchfrtrace expects every member of a group in each of its calls. So the messages from one rank to another
// form a group of those two, in which both know a message by the sender's number for it.
std::pair<RecordedGroup, RecordedCall> recorded_message(const History::Record& record,
                                                        const Topology& topology) {
  const bool sending = record.signature.kind == Kind::kSend;
  const bool has_peer = topology.contains(record.match.peer);
  const int own = topology.global_ranks()[topology.rank()];
  const int peer = has_peer ? topology.global_ranks()[record.match.peer] : own;
  const std::string us = std::to_string(own);
  const std::string them = has_peer ? std::to_string(peer) : "any";
  const std::string places =
      std::to_string(own > peer ? 1 : 0) + (sending ? "->" : "<-") + std::to_string(peer > own ? 1 : 0);
  const uint64_t count = record.signature.count;
  return {{recorded_name(topology) + ":" + (sending ? us + "->" + them : them + "->" + us),
           "messages",
           {own, peer}},
          {name_of(record.signature.kind) + (" " + places), count, count}};
}

class Dump {
 public:
  explicit Dump(RecordWindow window) : window_(window) {}

  void add(const GroupRecords& group) {
    const RecordedGroup whole = recorded_group(group.topology);
    const size_t id = enlist(whole);
    int64_t started = -1;
    int64_t completed = -1;
    for (const History::Record& record : group.records) {
      // ProcessGroupNCCL records the calls that it is handed.
      if (record.order < window_.first || record.state == History::State::kDelegated) continue;
      if (is_message(record.signature.kind)) {
        const auto [pair, call] = recorded_message(record, group.topology);
        add_entry(group, record, pair, call);
      } else {
        add_entry(group, record, whole, recorded_collective(record, group.topology.size()));
        started = static_cast<int64_t>(record.sequence);
        if (record.state == History::State::kDone) completed = started;
      }
    }
    status_.set(std::to_string(id), Pickle::dict({{"last_enqueued_collective", started},
                                                  {"last_started_collective", started},
                                                  {"last_completed_collective", completed}}));
  }

  std::string pickle() const {
    Pickle entries = Pickle::list();
    for (const auto& [order, entry] : entries_) entries.append(entry);
    Pickle dump = Pickle::dict(
        {{"version", "2.10"}, {"comm_lib_version", "myext"}, {"pg_config", config_}, {"pg_status", status_}});
    dump.set("entries", entries);
    return dump.str();
  }

 private:
  size_t enlist(const RecordedGroup& group) {
    const auto [place, added] = ids_.try_emplace(group.name, ids_.size());
    if (added) {
      const Json ranks = std::vector(group.ranks.begin(), group.ranks.end());
      config_.set(group.name,
                  Pickle::dict({{"name", group.name}, {"desc", group.description}, {"ranks", ranks.str()}}));
    }
    return place->second;
  }

  void add_entry(const GroupRecords& owner, const History::Record& record, const RecordedGroup& group,
                 const RecordedCall& call) {
    const Signature& signature = record.signature;
    const bool message = is_message(signature.kind);
    const bool done = record.state == History::State::kDone;
    const bool has_data = signature.kind != Kind::kBarrier && signature.kind != Kind::kGpuSetup;
    const auto if_data = [&](const Pickle& item) { return has_data ? Pickle::list({item}) : Pickle::list(); };
    const Pickle dtypes = if_data(c10::toString(signature.dtype));
    entries_[record.order] = Pickle::dict({
        {"record_id", record.order - window_.origin},
        {"pg_id", enlist(group)},
        {"process_group", Pickle::tuple({group.name, group.description})},
        {"collective_seq_id", message ? record.match.number : record.sequence},
        {"p2p_seq_id", message ? record.ticket + 1 : 0},
        {"op_id", record.ticket + 1},
        {"is_p2p", message},
        {"profiling_name", "nccl:" + call.name},  // The one prefix that every torchfrtrace accepts.
        {"description", signature.describe(owner.topology)},
        {"input_sizes", if_data(Pickle::list({call.inputs}))},
        {"input_dtypes", dtypes},
        {"output_sizes", if_data(Pickle::list({call.outputs}))},
        {"output_dtypes", dtypes},
        {"state", done ? "completed" : "started"},
        {"retired", done},
        {"time_created_ns", record.opened_at},
        {"time_discovered_started_ns", record.opened_at},
        {"time_discovered_completed_ns", done ? Pickle(record.closed_at) : Pickle()},
        {"timeout_ms", owner.timeout.count()},
        {"thread_id", ""},
        {"thread_name", ""},
        {"frames", Pickle::list()},
    });
  }

  const RecordWindow window_;
  std::map<std::string, size_t> ids_;
  std::map<uint64_t, Pickle> entries_;
  Pickle config_ = Pickle::dict();
  Pickle status_ = Pickle::dict();
};

}  // namespace

std::string flight_record(const std::vector<GroupRecords>& groups, RecordWindow window) {
  Dump dump(window);
  for (const GroupRecords& group : groups) dump.add(group);
  return dump.pickle();
}

}  // namespace myext
