#include "op/memory_hold.h"

#include <c10/util/flat_hash_map.h>

#include <mutex>

#include "op/staging.h"

namespace myext {
namespace {

// How many pending calls, of any group, use each storage that was resizable before them.
struct Pins {
  std::mutex mutex;
  ska::flat_hash_map<c10::StorageImpl*, size_t> counts;
};

// Never destroyed, since calls may outlive statics.
Pins& pins() {
  static auto* const instance = new Pins;
  return *instance;
}

}  // namespace

MemoryHold::MemoryHold(Op& op) {
  if (op.signature.kind == Kind::kSparseAllReduce) return;  // Its result replaces the tensor's memory.
  const PlainTensorOps plain;
  const auto hold = [this](at::Tensor& tensor) {
    tensor = tensor.variable_data();
    pin(tensor);
  };
  for (Part& part : op.parts) {
    const bool in_place = part.is_in_place();
    std::ranges::for_each(part.in.tensors, hold);
    if (in_place) {
      part.out.tensors[0] = part.in.tensors[0];
    } else {
      std::ranges::for_each(part.out.tensors, hold);
    }
  }
}

void MemoryHold::pin(const at::Tensor& tensor) {
  c10::StorageImpl* const storage = tensor.storage().unsafeGetStorageImpl();
  const std::scoped_lock lock(pins().mutex);
  if (!storage->resizable() && pins().counts.count(storage) == 0) return;
  pinned_.push_back(tensor.storage());
  ++pins().counts[storage];
  storage->set_resizable(false);
}

void MemoryHold::release() {
  if (pinned_.empty()) return;
  {
    const std::scoped_lock lock(pins().mutex);
    for (const c10::Storage& pinned : pinned_) {
      const auto entry = pins().counts.find(pinned.unsafeGetStorageImpl());
      if (--entry->second != 0) continue;
      entry->first->set_resizable(true);
      pins().counts.erase(entry);
    }
  }
  pinned_.clear();  // It may take the GIL.
}

}  // namespace myext
