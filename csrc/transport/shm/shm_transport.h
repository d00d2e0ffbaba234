#pragma once

#include "transport/host_transport.h"

namespace myext {

// CPU tensors within one host, through its shared segment.
class ShmTransport final : public HostTransport {
 public:
  static bool suits(const Placement& placement) { return !placement.on_gpu && placement.hosts == 1; }
  explicit ShmTransport(const TransportContext& context) : HostTransport(context, Aliasing::kSameStart) {}

 private:
  void transfer(const Call& call, c10::ArrayRef<Part> parts, const WaitPolicy& policy) override {
    rounds().begin(call, policy);
    for (const Part& part : parts) algorithms::run(slots(), step_of(call, part));
    rounds().settle();
  }
};

}  // namespace myext
