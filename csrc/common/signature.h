#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <string>

#include "common/dtype.h"
#include "common/origin.h"
#include "common/topology.h"

namespace myext {

enum class Kind : uint8_t {
  kNone,
  kAllReduce,
  kReduce,
  kBroadcast,
  kAllGather,
  kReduceScatter,
  kAllToAll,
  kGather,
  kScatter,
  kBarrier,
  kSend,
  kRecv,
  kSparseAllReduce,
  kGpuSetup,
};
inline constexpr size_t kKinds = static_cast<size_t>(Kind::kGpuSetup) + 1;

const char* name_of(Kind kind);

inline constexpr int kNoRank = -1;

// Only the two ends of each transfer know its size.
constexpr bool is_pairwise(Kind kind) {
  return kind == Kind::kAllToAll || kind == Kind::kGather || kind == Kind::kScatter;
}
constexpr bool is_message(Kind kind) { return kind == Kind::kSend || kind == Kind::kRecv; }

// What the ranks must agree on, in few enough bytes to share a cache line with the flag that announces it.
struct Signature {
  Kind kind = Kind::kNone;
  ReduceKind reduce = ReduceKind::kNone;
  DType dtype = DType::Byte;
  uint8_t on_gpu : 1 = 0;
  uint8_t traced : 1 = 0;
  uint8_t monitored : 1 = 0;
  uint8_t threaded : 1 = 0;      // Another thread has lately called the same group.
  uint8_t calls_differ : 1 = 0;  // Set by `merge`.
  int32_t root = kNoRank;        // The peer, in send and recv.
  uint64_t count = 0;            // Elements; per rank where the ranks' pieces are equal.
  uint64_t layout = 0;           // A hash of uneven or coalesced sizes.
  // Pairwise kinds: hashes of the sizes sent minus hashes of those expected. Zero over all ranks if they pair
  // up.
  uint64_t balance = 0;
  uint64_t longest_piece = 0;  // In bytes.
  double factor = 1;           // PREMUL_SUM's, which may differ by rank.
  Origin origin{};

  // Folds in another rank's signature, or the merged one of another host.
  void merge(const Signature& other) {
    const bool same = kind == other.kind && reduce == other.reduce && dtype == other.dtype &&
                      on_gpu == other.on_gpu && root == other.root && layout == other.layout &&
                      (count == other.count || is_pairwise(kind));
    if (!same || other.calls_differ) calls_differ = 1;
    origin.merge(other.origin);
    balance += other.balance;
    longest_piece = std::max(longest_piece, other.longest_piece);
  }

  bool disputed() const { return calls_differ || origin.disputed(); }
  // Meaningful once every rank's signature is merged in.
  bool agreed() const { return !disputed() && balance == 0; }

  // "all_reduce SUM float32[1024]". Safe on any bit pattern, since peers write these.
  std::string describe(const Topology& topology) const;
};

// A collective as the algorithms see it.
struct Call {
  Signature signature;
  uint64_t sequence = 0;
  // Spells out what the signature only hashes; asked for when a message needs it.
  std::function<std::string()> details;
};

// Mixes `value` into `hash` with the finaliser of SplitMix64.
constexpr uint64_t mix(uint64_t hash, uint64_t value) {
  uint64_t bits = hash * 31 + value + 0x9e3779b97f4a7c15;
  bits = (bits ^ (bits >> 30)) * 0xbf58476d1ce4e5b9;
  bits = (bits ^ (bits >> 27)) * 0x94d049bb133111eb;
  return bits ^ (bits >> 31);
}

}  // namespace myext
