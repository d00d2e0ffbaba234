#pragma once

#include "algorithms/host_slots.h"
#include "control/rounds.h"
#include "op/staging.h"
#include "p2p/progress_engine.h"
#include "transport/context.h"
#include "transport/transport.h"

namespace myext {

// A transport of CPU tensors. Every group has exactly one, on which those of GPU tensors build.
class HostTransport : public Transport {
 public:
  void run(Op& op, const WaitPolicy& policy) final;
  p2p::MessagePtr post(Op& op, OnEnd on_end) final;
  void close() override { messages_.close(); }

  // Compares the ranks' calls, and moves no data.
  void compare(const Op& op, const WaitPolicy& policy) {
    transfer(op.call(progress_.sequence()), {}, policy);
  }
  // For a contiguous tensor, which is on the device of `device_buffer` if there is one.
  p2p::MessagePtr post_contiguous(const Op& op, p2p::BounceBuffer* device_buffer, OnEnd on_end);
  // Runs `write_back` ahead of `on_end`, unless the message has failed.
  static OnEnd after(std::function<void()> write_back, OnEnd on_end);

  // Whether its waits are our own loop, in which a caller can spin and run signal handlers.
  virtual bool polls() const { return true; }
  // Changes whenever a collective or a message has moved.
  virtual uint64_t progress() const { return rounds_.count() + messages_.progress(); }
  // If the rank is gone, `Liveness` soon knows.
  virtual void probe(int /*rank*/) {}

  const Topology& topology() const { return topology_; }
  Rounds& rounds() { return rounds_; }
  p2p::ProgressEngine& messages() { return messages_; }

 protected:
  HostTransport(const TransportContext& context, Aliasing aliasing);

  // Compares the ranks' calls, and moves the data of `parts`, which is contiguous and on the CPU.
  virtual void transfer(const Call& call, c10::ArrayRef<Part> parts, const WaitPolicy& policy) = 0;
  algorithms::Step step_of(const Call& call, const Part& part) {
    return steps_.build(call.signature, part, topology_.size(), rounds_.factors());
  }
  algorithms::Slots& slots() { return slots_; }

 private:
  void run_dense(Op& op, const WaitPolicy& policy);

  const Topology& topology_;
  const Progress& progress_;
  const HostLoad load_;
  const Aliasing aliasing_;
  Rounds rounds_;
  algorithms::HostSlots slots_;
  p2p::ProgressEngine messages_;
  StepBuilder steps_;
};

}  // namespace myext
