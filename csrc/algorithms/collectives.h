#pragma once

#include <optional>
#include <span>

#include "algorithms/slots.h"
#include "common/bytes.h"
#include "common/signature.h"

// The collectives among the ranks of one host. `root` is a local rank, and lists have one piece for each.
//
// None writes an output before its first exchange, which is when the ranks' calls are compared. All read a
// chunk of every input before they write the same chunk of any output, so an output may begin where an input
// begins.
namespace myext::algorithms {

using Pieces = std::span<const Bytes>;

inline constexpr int kEveryone = kNoRank;

// all_reduce if `root` is kEveryone. Only the receivers' `out` is used.
void reduce(Slots& slots, Bytes in, Bytes out, int root, const kernels::Reduction& reduction);
void reduce_scatter(Slots& slots, Pieces in, Bytes out, const kernels::Reduction& reduction);
// `data` is the root's input and the others' output; a rank that passes none skips the copy.
void broadcast(Slots& slots, Bytes data, size_t bytes, int root);
void all_gather(Slots& slots, Bytes in, Pieces out);

// These three learn the longest piece from the call's first exchange, so they must be or follow it. The root
// alone has a list.
void gather(Slots& slots, Bytes in, Pieces out, int root);
// As a part of a larger call, all ranks pass `longest_bytes` instead.
void scatter(Slots& slots, Pieces in, Bytes out, int root,
             std::optional<size_t> longest_bytes = std::nullopt);
void all_to_all(Slots& slots, Pieces in, Pieces out);

// One collective on plain memory. A side that this rank does not have is empty.
struct Step {
  Kind kind = Kind::kNone;
  int root = kEveryone;
  kernels::Reduction reduction;
  Pieces inputs;
  Pieces outputs;

  Bytes input() const { return inputs.empty() ? Bytes{} : inputs.front(); }
  Bytes output() const { return outputs.empty() ? Bytes{} : outputs.front(); }
};

void run(Slots& slots, const Step& step);

}  // namespace myext::algorithms
