#pragma once

#include <c10/core/Storage.h>

#include "op/op.h"

namespace myext {

// Keeps the memory of a pending Op in place. Its tensors become aliases, which survive `tensor.data = other`,
// and their storages refuse to be resized, which would free the memory under the thread that uses it.
class MemoryHold {
 public:
  explicit MemoryHold(Op& op);
  ~MemoryHold() { release(); }
  MemoryHold(const MemoryHold&) = delete;
  MemoryHold& operator=(const MemoryHold&) = delete;

  // Before anybody can see that the Op is complete.
  void release();

 private:
  void pin(const at::Tensor& tensor);

  c10::SmallVector<c10::Storage, 2> pinned_;
};

}  // namespace myext
