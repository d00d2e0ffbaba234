#pragma once

#include "control/layout.h"
#include "control/wait.h"

namespace myext {

// Keeps a wait from spinning on the core that its peer needs.
class SpinPolicy {
 public:
  SpinPolicy(const Layout& layout, int local_rank) : layout_(layout), local_rank_(local_rank) {}

  void note_core() const {
    // Peers read this line whenever they wait, so it is only written when it changes.
    std::atomic<int>& core = layout_.rank(local_rank_).core;
    if (const int now = os::current_core(); core.load(std::memory_order_relaxed) != now) core = now;
  }

  // If the peer last ran on this very core, spinning only keeps it off.
  Spin for_peer(int local_rank, Spin usual) const {
    const int core = layout_.rank(local_rank).core.load(std::memory_order_relaxed);
    return core != 0 && core == os::current_core() ? usual.without_busy() : usual;
  }

 private:
  Layout layout_;
  int local_rank_;
};

}  // namespace myext
