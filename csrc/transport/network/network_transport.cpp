#include "transport/network/network_transport.h"

namespace myext {

NetworkTransport::NetworkTransport(const TransportContext& context)
    : HostTransport(context, Aliasing::kOwnPiece),
      failure_(context.control().failure),
      polls_(context.resources.engine->polls()),
      compare_hosts_(context.resources.checks != Checks::kHost),
      network_(context.control(), messages().protocol(), *context.resources.engine, compare_hosts_),
      hierarchy_(topology(), context.control().failure, rounds(), slots(), network_, compare_hosts_) {
  context.control().failure.set_announcer(
      [this](const Failure& failure) { network_.supervisor().announce(failure); });
  context.control().detector.set_remote_survey([this] { return network_.supervisor().survey(); });
  messages().connect(&network_);
  network_.start();
}

void NetworkTransport::transfer(const Call& call, c10::ArrayRef<Part> parts, const WaitPolicy& policy) {
  try {
    hierarchy_.begin(call, policy, parts.empty());
    for (const Part& part : parts) hierarchy_.run(step_of(call, part));
    hierarchy_.end();
  } catch (const std::exception& error) {
    // The other hosts must hear the cause before the connections close.
    failure_.record(failure_from(error, topology(), call.signature.kind));
    network_.abandon_transfers();
    throw;
  }
}

// A rank that does not lead its host is reported by the others there.
void NetworkTransport::probe(int rank) {
  if (topology().local_rank_of(rank) == 0) network_.probe(rank);
}

void NetworkTransport::close() {
  network_.supervisor().announce_departure();
  network_.supervisor().close();
  HostTransport::close();
}

}  // namespace myext
