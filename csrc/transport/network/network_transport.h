#pragma once

#include "algorithms/hierarchy.h"
#include "transport/host_transport.h"
#include "transport/network/network.h"

namespace myext {

// CPU tensors over several hosts: shared memory inside each, and an engine between them.
class NetworkTransport final : public HostTransport {
 public:
  static bool suits(const Placement& placement) { return !placement.on_gpu; }
  explicit NetworkTransport(const TransportContext& context);

  bool polls() const override { return polls_; }
  uint64_t progress() const override { return HostTransport::progress() + network_.progress(); }
  void probe(int rank) override;
  void prepare_for_exit() override { network_.supervisor().announce_exit(); }
  void close() override;

 private:
  void transfer(const Call& call, c10::ArrayRef<Part> parts, const WaitPolicy& policy) override;

  FirstFailure& failure_;
  const bool polls_;
  const bool compare_hosts_;
  Network network_;
  algorithms::Hierarchy hierarchy_;
};

}  // namespace myext
