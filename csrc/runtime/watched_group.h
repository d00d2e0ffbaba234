#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/history.h"
#include "control/blocked_threads.h"
#include "control/control_block.h"
#include "p2p/protocol.h"

namespace myext {

struct WatchSettings {
  uint32_t id = 0;  // Alike on all members, and unlike that of any other group.
  // Empty, unless the group numbers its ranks in a way of its own. Then it counts as another job.
  std::string job;
  std::string identity;       // For the mailbox.
  double stall_warning = 0;   // In seconds; 0 is off.
  size_t flight_records = 0;  // How many a dump holds; 0 is off.
  std::string dump_path;
  bool dynamic_dump_path = false;     // TORCH_FR_DUMP_TEMP_FILE replaces it, and is read for each dump.
  std::string (*stacks)() = nullptr;  // Of Python's threads. It must return although the GIL is never free.
};

// Who counts on a group's collectives.
struct Demand {
  BlockedThreads callers;
  std::atomic<int> futures{0};              // Of pending calls.
  std::atomic<int> futures_of_backward{0};  // Those that a backward pass has taken, and waits for at its end.
};

// A call that is open, and since when it has stood still.
struct Wait {
  enum class Type : uint8_t { kCollective, kDelegated, kMessage };

  Type type;
  Signature signature;
  uint64_t number;    // Among those of its type.
  uint64_t progress;  // Changes when it moves.
  int tag = 0;
  bool wanted = true;       // A message may be posted long before it is.
  bool in_transit = false;  // The network has it, and does not tell whether it moves.
  BlockedThread blocked = BlockedThread::kNone;
  Clock::time_point first_seen{};
  int warnings = 0;

  uint64_t sequence() const { return type == Type::kCollective ? number : 0; }
  bool any_source() const { return type == Type::kMessage && signature.root == kNoRank; }
  double seconds() const { return to_seconds(Clock::now() - first_seen); }
  std::string describe(const Topology& topology) const;
};

// One group as the monitor's thread sees it. The calls themselves do nothing for it but count.
class WatchedGroup {
 public:
  WatchedGroup(WatchSettings settings, ControlBlock& control, const History& history,
               const p2p::Protocol& messages, const Demand& demand, const std::atomic<Duration>& timeout)
      : settings(std::move(settings)),
        control(control),
        history(history),
        timeout(timeout),
        messages_(messages),
        demand_(demand) {}

  const Topology& topology() const { return control.topology; }
  bool has_heartbeat() const { return topology().hosts() > 1; }  // On one host, /proc tells who is stopped.
  Mailbox& mailbox() const { return control.layout.mailbox(topology().local_rank()); }

  // Brings `waits` up to date.
  void look();
  const std::vector<Wait>& waits() const { return waits_; }
  // The ranks that hold the call up. `remote` has what is known of other hosts.
  std::vector<int> awaited(const Wait& wait, const RankStatuses& remote) const;
  // For other hosts, which can only ask about the groups that they are in.
  Stall summarise(const Wait& wait) const;
  // Prints what is due.
  void warn_of_stalls();

  const WatchSettings settings;
  ControlBlock& control;
  const History& history;
  const std::atomic<Duration>& timeout;
  const uint64_t first_order = History::next_order();

 private:
  std::vector<Wait> open_calls() const;
  RankStatuses with_local_statuses(RankStatuses remote) const;
  // Whether it falls to this rank, among all that wait in the collective. Returns what other hosts said.
  std::optional<RankStatuses> win_turn_to_warn(const Wait& wait) const;
  void warn(const Wait& wait, const RankStatuses& remote) const;

  const p2p::Protocol& messages_;
  const Demand& demand_;
  std::vector<Wait> waits_;
};

}  // namespace myext
