#include "transport/network/network_transport.h"

namespace myext {

NetworkTransport::NetworkTransport(const TransportContext& context)
    : HostTransport(context, Aliasing::kOwnPiece),
      compare_hosts_(context.resources.checks != Checks::kHost),
      network_(context.control(), messages().protocol(), std::move(context.resources.gloo), compare_hosts_),
      hierarchy_(topology(), context.control().failure, rounds(), slots(), network_, compare_hosts_) {
  context.control().failure.set_announcer([this](const Failure& failure) { network_.announce(failure); });
  context.control().detector.set_remote_survey([this] { return network_.survey(); });
  messages().connect(&network_);
  network_.start();
}

void NetworkTransport::transfer(const Call& call, c10::ArrayRef<Part> parts, const WaitPolicy& policy) {
  hierarchy_.begin(call, policy, parts.empty());
  for (const Part& part : parts) hierarchy_.run(step_of(call, part));
  hierarchy_.end();
}

// A rank that does not lead its host is reported by the others there.
void NetworkTransport::probe(int rank) {
  if (!topology().is_local(rank) && topology().local_rank_of(rank) == 0) network_.probe(rank);
}

void NetworkTransport::close() {
  network_.announce_departure();
  network_.close();
  HostTransport::close();
}

}  // namespace myext
