#include "transport/nccl/nccl_messages.h"

#include "op/staging.h"
#include "transport/nccl/nccl_calls.h"

namespace myext {
namespace {

Failure batched_on_one_end(const Topology& topology, int sender) {
  return {Cause::kMismatch,
          c10::str("myext: a message from ", topology.spell(sender), " to ", topology.spell(topology.rank()),
                   " in ", topology.title(),
                   " is in batch_isend_irecv on one end only. On NCCL, batch both ends or neither, or pass "
                   "device_id to init_process_group.")};
}

c10::intrusive_ptr<c10d::Work> post_batch(c10d::Backend& nccl, std::span<const Op> ops,
                                          ControlBlock& control) {
  nccl.startCoalescing();
  try {
    for (const Op& op : ops) NcclCalls(nccl, op).post(op.signature.root);
  } catch (const std::exception& error) {
    // Left open, the batch would swallow this thread's later calls, on any group. Closing it starts its first
    // part, which may block: so the watchdog must know first.
    const Failure cause = control.failure.record(
        abandonment(control.topology, "had a message rejected by NCCL", words_of(error)));
    try {
      nccl.endCoalescing();
    } catch (const std::exception&) {
      throw Failure(cause);
    }
    throw Failure(cause);
  }
  return nccl.endCoalescing();
}

}  // namespace

MessageContext::MessageContext(const TransportContext& context)
    : host(*context.host),
      topology(host.topology()),
      control(context.control()),
      api(*context.resources.device_api),
      timeout(*context.resources.timeout),
      compares(context.resources.checks != Checks::kHost),
      on_host(host) {}

std::shared_ptr<NcclComm> MessageContext::create_comm(c10::Device device, const std::vector<int>& ranks,
                                                      const std::string& part) const {
  auto comm = std::make_shared<NcclComm>(api.create_nccl(device, ranks, part));
  comm->backend()->setTimeout(timeout);
  return comm;
}

// Its envelope has the call's size and dtype, which the progress engine compares.
void MessageContext::announce(const Op& op, bool on_link, StreamLaunch& launch) const {
  if (!compares) return;
  const auto way = std::make_shared<bool>(on_link);
  auto message = std::make_shared<p2p::Message>();
  message->signature = op.signature;
  message->tag = p2p::kAnnouncementTag;
  message->data = std::as_writable_bytes(std::span(way.get(), 1));
  message->on_end = [&control = control, way, on_link](const p2p::Message& ended, const std::exception_ptr&) {
    if (*way != on_link) control.failure.record(batched_on_one_end(control.topology, ended.peer));
  };
  host.messages().post(message);
  if (!message->sending()) launch.require(std::move(message));
}

void MessageContext::enqueue(c10d::Backend& nccl, c10::Device device, std::span<Op> ops,
                             std::optional<int> peer) const {
  const PlainTensorOps plain;
  std::vector<Staging> stagings;
  for (Op& op : ops) {
    const RankStatus status = control.liveness.status(op.signature.root);
    if (status.gone()) throw departure(topology, {op.signature, 0}, op.signature.root, status);
    stagings.emplace_back(op, device, Aliasing::kOwnPiece, topology.rank());
  }
  join(peer ? NcclCalls(nccl, ops.front()).post(*peer) : post_batch(nccl, ops, control));
  for (const Staging& staging : stagings) staging.write_back();
}

p2p::MessagePtr MessageContext::post_on_host(Op& op, Transport::OnEnd on_end) {
  // It may have waited for its link, so it has no place among the CPU's messages.
  if (op.tag == 0) op.tag = p2p::kDetourTag;
  return on_host.post(op, std::move(on_end));
}

}  // namespace myext
