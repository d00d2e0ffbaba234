#pragma once

#include <deque>
#include <mutex>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "c10d/work.h"

namespace myext {

// torch keeps the Work of a functional collective, and so its tensors, until the result is first used; one
// that is never used stays for good. This takes those out of torch's registry that have finished well.
class RegistrySweeper {
 public:
  void add(const c10::intrusive_ptr<Work>& work) {
    // Most works are gone by the time that this many have followed them.
    constexpr size_t kRecent = 8;
    c10::SmallVector<c10::intrusive_ptr<Work>, 2> alive;  // Dropped without the lock: it may take the GIL.
    const std::scoped_lock lock(mutex_);
    works_.emplace_back(work);
    // Each removal scans the registry, so a backlog is worked off over several calls.
    for (; works_.size() > kRecent && alive.size() < 2; works_.pop_front()) {
      if (works_.front().expired()) continue;
      const c10::intrusive_ptr<Work>& oldest = alive.emplace_back(works_.front().lock());
      if (oldest && !oldest->is_settled()) return;
      if (oldest && oldest->needs_no_wait()) c10d::unregister_work(oldest);
    }
  }

 private:
  std::mutex mutex_;
  std::deque<c10::weak_intrusive_ptr<Work>> works_;
};

}  // namespace myext
