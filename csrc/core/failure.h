#pragma once

#include <array>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

#include "core/clock.h"
#include "core/roster.h"
#include "core/signature.h"

namespace myext {

enum class Cause : uint8_t { kMismatch, kPeerGone, kTimeout, kAborted };

// Why a group can no longer be used. The first line of the message is the cause.
class Failure : public std::runtime_error {
 public:
  Failure(Cause cause, const std::string& message) : std::runtime_error(message), cause_(cause) {}
  Cause cause() const { return cause_; }

 private:
  Cause cause_;
};

// Ends a wait on a helper thread after Ctrl-C.
struct Interrupted : std::exception {};

// One rank's call in words, of a fixed size so that it can cross shared memory and the network.
struct Description {
  Description() = default;
  Description(const Call& call, const Roster& roster);
  std::string text() const;

  uint8_t traced = 0;
  std::array<char, 511> letters{};
};

enum class Presence : uint8_t { kHere, kDestroyed, kExited, kDied, kUnreachable };

// How far a rank has come. Collectives are numbered from 1.
struct Standing {
  Presence presence = Presence::kHere;
  uint64_t entered = 0;
  uint64_t finished = 0;
  uint64_t delegated = 0;  // Collectives handed to NCCL, which are counted apart.
  Signature last;

  bool gone() const { return presence != Presence::kHere && presence != Presence::kUnreachable; }
};

// What a rank is blocked in. Send and recv have no sequence number.
struct Activity {
  Signature signature;
  uint64_t sequence = 0;
};

using Standings = std::vector<std::pair<int, Standing>>;

Failure disagreement(const Roster& roster, uint64_t sequence,
                     const std::vector<std::pair<int, Description>>& calls);
Failure wrong_receive(const Roster& roster, const Signature& sent, const Signature& expected, int tag);
Failure departure(const Roster& roster, const Activity& activity, int rank, const Standing& standing);
// `missing` are the ranks that hold `activity` up.
Failure timeout(const Roster& roster, const Activity& activity, Duration limit, const Standings& missing);
Failure interruption(const Roster& roster, Kind kind);
// This rank gave up on the group: `what` is a predicate such as "called abort".
Failure abandonment(const Roster& roster, const std::string& what, const std::string& details = "");

}  // namespace myext
