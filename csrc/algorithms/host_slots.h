#pragma once

#include <functional>

#include "algorithms/slots.h"
#include "kernels/stores.h"

namespace myext::algorithms {

// Runs body(0) to body(tasks - 1), on as many threads as it likes.
using ParallelFor = void (*)(int tasks, const std::function<void(int)>& body);

// Slots in the host's shared segment.
class HostSlots final : public Slots {
 public:
  HostSlots(Rounds& rounds, const Topology& topology, Bytes memory, const Tuning& tuning,
            ParallelFor parallel_for);

  // How many threads large copies and reductions may use from now on.
  void use_threads(int threads) { threads_ = threads; }

  void expect_output(size_t bytes) override;
  void trade(Bytes got, Bytes next, Bytes kept) override;
  void fold(const kernels::Fold& job) override;

 private:
  void copy(std::byte* to, const std::byte* from, size_t bytes, bool uncached);
  void copy_in(std::byte* to, const std::byte* from, size_t bytes) override;
  void copy_out(std::byte* to, const std::byte* from, size_t bytes) override;

  template <class Body>
  void share_out(size_t bytes, const Body& body);

  ParallelFor parallel_for_;
  int threads_ = 1;
  bool bypass_cache_ = false;
  kernels::StoreChooser stores_;
};

}  // namespace myext::algorithms
