#pragma once

#include <memory>

#include "cpu/host_slots.h"
#include "gpu/router.h"
#include "net/hierarchy.h"
#include "op/op.h"
#include "op/staging.h"

namespace myext {

// Runs one collective to its end on this thread, by whichever means its tensors and the group's shape call
// for. NCCL's calls do not come here. Used by the thread that has the queue's turn.
class Engine final : public gpu::Council {
 public:
  Engine(shm::Health& health, const cpu::Tuning& tuning, std::unique_ptr<gpu::Platform> platform);

  void span_hosts(net::Network& network, bool compare_hosts);
  gpu::Router& router() { return router_; }
  uint64_t rounds() const { return rounds_.count(); }

  // On the shared-device route the call is then only enqueued on the current stream.
  void run(Op& op, const shm::Patience& patience, int threads);

  std::vector<std::string> exchange(const std::vector<std::string>& texts) override;

 private:
  // Compares the ranks' calls, and moves the data of `parts`, which is contiguous and on the CPU.
  void transfer(const Call& call, c10::ArrayRef<Part> parts);
  void run_on_host(Op&& op);
  void run_on_shared_device(Op& op, gpu::SharedDevice& shared);
  void run_sparse(const Op& op);
  void await_gpu_work();

  shm::Health& health_;
  const Roster& roster_;
  shm::Rounds rounds_;
  cpu::HostSlots slots_;
  std::unique_ptr<net::Hierarchy> hierarchy_;
  gpu::Router router_;
  StepBuilder steps_;
  shm::Patience patience_;
};

}  // namespace myext
