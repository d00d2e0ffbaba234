#include "common/signature.h"

#include <array>

namespace myext {

const char* name_of(Kind kind) {
  constexpr std::array<const char*, kKinds> kNames{
      "nothing", "all_reduce", "reduce",  "broadcast", "all_gather", "reduce_scatter",    "all_to_all",
      "gather",  "scatter",    "barrier", "send",      "recv",       "sparse_all_reduce", "gpu_setup"};
  const auto index = static_cast<size_t>(kind);
  return index < kKinds ? kNames[index] : "?";
}

std::string Signature::describe(const Topology& topology) const {
  std::string text = name_of(kind);
  if (kind == Kind::kNone || kind == Kind::kBarrier) return text;
  if (kind == Kind::kGpuSetup) return "its first call on a GPU tensor";
  if (reduce != ReduceKind::kNone) text += std::string(" ") + name_of(reduce);
  text += " " + name_of(dtype) + "[" + std::to_string(count) + "]";
  if (on_gpu) text += " on GPU";
  if (root != kNoRank) {
    const bool inward = kind == Kind::kReduce || kind == Kind::kGather || kind == Kind::kSend;
    text += (inward ? " to " : " from ") + topology.spell(root);
  } else if (kind == Kind::kRecv) {
    text += " from any rank";
  }
  return text;
}

}  // namespace myext
