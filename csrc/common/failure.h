#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "common/clock.h"
#include "common/signature.h"
#include "common/topology.h"

namespace myext {

enum class Cause : uint8_t { kMismatch, kPeerGone, kTimeout, kAborted };

// Why a failed group lacks a rank. One that is late may be slow, stopped or cut off. One that gave up lives.
enum class Fate : uint8_t { kDied, kExited, kDestroyed, kLate, kGaveUp, kShrinking };

// It crosses shared memory and the network.
struct LostRank {
  int32_t global_rank;
  Fate fate;
};
inline constexpr size_t kMaxLostRanks = 1024;  // A failure that travels names no more.

// Why a group can no longer be used. The first line of the message is the cause.
class Failure : public std::runtime_error {
 public:
  Failure(Cause cause, const std::string& message, std::vector<LostRank> lost = {})
      : std::runtime_error(message),
        cause_(cause),
        lost_(std::make_shared<const std::vector<LostRank>>(std::move(lost))) {}
  Cause cause() const { return cause_; }
  // None after a mismatch.
  std::span<const LostRank> lost() const { return {lost_->data(), std::min(lost_->size(), kMaxLostRanks)}; }

  // What this rank adds when it raises.
  std::string postscript;

 private:
  Cause cause_;
  std::shared_ptr<const std::vector<LostRank>> lost_;  // Copying an exception must not throw.
};

// Ends a wait after Ctrl-C, or whatever else a signal handler raises.
struct Interrupted : std::exception {
  explicit Interrupted(std::exception_ptr raised = nullptr) : raised(std::move(raised)) {}
  std::exception_ptr raised;  // For the caller. A helper thread has none.
};

// One rank's call in words, of a fixed size so that it can cross shared memory and the network.
struct Description {
  Description() = default;
  Description(const Call& call, const Topology& topology);
  std::string text() const;

  // A hash of the lines from which this process is running a model, or 0. Set when the module is loaded.
  // It stops all Python threads, so it is only for a call that has failed.
  static inline uint32_t (*find_model_site)() = nullptr;

  std::optional<uint32_t> model_site;
  uint8_t traced = 0;
  uint8_t threaded = 0;
  uint8_t raced = 0;
  uint8_t from_callback = 0;
  std::array<char, 504> letters{};
};

enum class Presence : uint8_t { kHere, kDestroyed, kExited, kDied, kUnreachable };

// Which of the program's threads is blocked on a call.
enum class BlockedThread : uint8_t { kNone, kOther, kMain };

// The call that holds a rank up, in any of its groups. It crosses shared memory and the network.
struct Stall {
  uint64_t sequence = 0;
  uint32_t group = 0;
  float seconds = 0;
  int32_t awaited = kNoRank;  // A global rank that it is known to wait for.
  BlockedThread blocked = BlockedThread::kNone;
  uint8_t any_source = 0;
  uint8_t in_transit = 0;
  std::array<char, 53> call{};  // Empty if there is none.
  std::array<char, 20> group_name{};
};

// How far a rank has come. Collectives are numbered from 1.
struct RankStatus {
  Presence presence = Presence::kHere;
  uint8_t silent = 0;   // Its monitor has not run for a while, as in a process that is stopped.
  uint8_t resumed = 0;  // It has just come back from a long stop.
  uint64_t entered = 0;
  uint64_t finished = 0;
  uint64_t delegated = 0;  // Collectives handed to NCCL, which are counted apart.
  Signature last;
  Stall stall;  // Like `silent`, only kept up in groups that span hosts.

  bool gone() const { return presence != Presence::kHere && presence != Presence::kUnreachable; }
};

// What a rank is blocked in. Send and recv have no sequence number.
struct Activity {
  Signature signature;
  uint64_t sequence = 0;
};

using RankStatuses = std::vector<std::pair<int, RankStatus>>;

// A rank that is not gone counts as late.
LostRank lost_rank(const Topology& topology, int rank, Presence presence);

Failure disagreement(const Topology& topology, uint64_t sequence,
                     const std::vector<std::pair<int, Description>>& calls);
Failure wrong_receive(const Topology& topology, const Signature& sent, const Signature& expected, int tag);
Failure departure(const Topology& topology, const Activity& activity, int rank, const RankStatus& status);
// `missing` are the ranks that hold `activity` up.
Failure timeout(const Topology& topology, const Activity& activity, Duration limit,
                const RankStatuses& missing);
// The end of a wait whose own timeout has passed. It does not fail the group.
Failure still_pending(const Failure& timeout);
// This process has not run for `pause`, and finds that other hosts have hung up meanwhile. `stopped` are all
// such ranks on this host.
Failure left_behind(const Topology& topology, Duration pause, const std::vector<int>& stopped);
Failure destroyed();
Failure interruption(const Topology& topology, Kind kind);
// This rank gave up on the group: `what` is a predicate such as "called abort".
Failure abandonment(const Topology& topology, const std::string& what, const std::string& details = "");

}  // namespace myext
