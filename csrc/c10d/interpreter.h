#pragma once

#include <c10/util/FunctionRef.h>

#include <torch/csrc/distributed/c10d/Backend.hpp>

#include "common/clock.h"

namespace myext {

// What the c10d adapter needs of Python.
class Interpreter {
 public:
  // Set when the module is loaded.
  static inline Interpreter* instance = nullptr;

  virtual ~Interpreter() = default;
  // Before each call. It never returns on a thread that Python is about to end.
  virtual void admit_caller() = 0;
  // Lets go of the GIL if this thread holds it: a helper thread that `body` waits for may need it.
  virtual void without_gil(c10::function_ref<void()> body) = 0;
  virtual c10::intrusive_ptr<c10d::Backend> create_group(
      const c10::intrusive_ptr<c10d::Store>& store, const std::string& name, int rank,
      const std::vector<int>& global_ranks, Duration timeout,
      const c10::intrusive_ptr<c10d::Backend::Options>& nccl_options) = 0;
  // For ranks that come from several jobs.
  virtual c10::intrusive_ptr<c10d::Backend> merge_groups(const c10::intrusive_ptr<c10d::Store>& store,
                                                         const std::string& name, int rank, int size,
                                                         Duration timeout) = 0;
  virtual c10::intrusive_ptr<c10d::Backend> shrink_group(
      const std::string& token, const std::vector<int64_t>& excluded, int flags,
      const c10::intrusive_ptr<c10d::Backend::Options>& options) = 0;
};

}  // namespace myext
