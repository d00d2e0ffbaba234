#pragma once

#include <atomic>

#include "common/failure.h"
#include "os/process.h"

namespace myext {

// Counts the threads that are blocked on something. Thread-safe.
class BlockedThreads {
 public:
  // This thread counts for as long as the object lives.
  class Stay {
   public:
    explicit Stay(BlockedThreads& threads) : count_(os::on_main_thread() ? threads.main_ : threads.others_) {
      ++count_;
    }
    ~Stay() { --count_; }
    Stay(const Stay&) = delete;
    Stay& operator=(const Stay&) = delete;

   private:
    std::atomic<int>& count_;
  };

  BlockedThread foremost() const {
    return main_ != 0 ? BlockedThread::kMain : others_ != 0 ? BlockedThread::kOther : BlockedThread::kNone;
  }

 private:
  std::atomic<int> main_{0};
  std::atomic<int> others_{0};
};

// The threads in `Future.wait`, on whichever future.
inline BlockedThreads blocked_on_futures;

}  // namespace myext
