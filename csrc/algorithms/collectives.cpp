#include "algorithms/collectives.h"

namespace myext::algorithms {

void run(Slots& slots, const Step& step) {
  size_t fresh_output = 0;
  for (Bytes piece : step.outputs) fresh_output += piece.size();
  // An output that is also the input has just been read, so it is in the cache already.
  slots.expect_output(step.output().data() == step.input().data() && step.outputs.size() == 1 ? 0
                                                                                              : fresh_output);
  switch (step.kind) {
    case Kind::kAllReduce:
    case Kind::kReduce:
      return reduce(slots, step.input(), step.output(), step.root, step.reduction);
    case Kind::kReduceScatter:
      return reduce_scatter(slots, step.inputs, step.output(), step.reduction);
    case Kind::kBroadcast: {
      const Bytes data = slots.local_rank() == step.root ? step.input() : step.output();
      return broadcast(slots, data, data.size(), step.root);
    }
    case Kind::kAllGather:
      return all_gather(slots, step.input(), step.outputs);
    case Kind::kGather:
      return gather(slots, step.input(), step.outputs, step.root);
    case Kind::kScatter:
      return scatter(slots, step.inputs, step.output(), step.root);
    case Kind::kAllToAll:
      return all_to_all(slots, step.inputs, step.outputs);
    default:
      throw std::logic_error("not a collective that moves data");
  }
}

}  // namespace myext::algorithms
