#pragma once

#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <thread>

#include "runtime/callbacks.h"

namespace myext {

// Notices when several of the program's threads call one group, to explain a mismatch. Thread-safe.
class CallingThreads {
 public:
  // Notes a call by this thread, and returns whether another one has lately made one.
  bool note_call() {
    constexpr int kRememberedCalls = 32;
    constexpr auto kRelaxed = std::memory_order_relaxed;
    const std::thread::id own = std::this_thread::get_id();
    if (last_.load(kRelaxed) != own && !runs_for_another_thread()) {
      last_ = own;
      calls_left_ = kRememberedCalls;
    }
    if (calls_left_.load(kRelaxed) <= 0) return false;
    --calls_left_;
    return true;
  }

 private:
  static bool runs_for_another_thread() {
    return CallbackScheduler::current() != nullptr || torch::autograd::get_current_graph_task_id() != -1;
  }

  std::atomic<std::thread::id> last_{std::this_thread::get_id()};
  std::atomic<int> calls_left_{0};
};

}  // namespace myext
