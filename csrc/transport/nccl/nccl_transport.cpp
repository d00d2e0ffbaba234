#include "transport/nccl/nccl_transport.h"

#include "op/staging.h"
#include "transport/bootstrap_channel.h"
#include "transport/nccl/nccl_calls.h"

namespace myext {
namespace {

bool any_two(const DeviceLocation& /*one*/, const DeviceLocation& /*other*/) { return true; }
bool on_two_cards(const DeviceLocation& one, const DeviceLocation& other) {
  return one.gpu != other.gpu && one.card != other.card;
}

}  // namespace

void NcclTransport::require(const Placement& placement) {
  if (placement.has_nccl) return;
  throw std::invalid_argument("needs a torch that was built with NCCL or RCCL on every rank");
}

// ProcessGroupNCCL has no watchdog with blocking waits, so it is made without them, and the waits are ours.
NcclTransport::NcclTransport(const TransportContext& context, bool forced)
    : context_(context),
      device_(context.device),
      waits_block_(c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false)),
      link_rule_(forced ? any_two : on_two_cards) {}

NcclTransport::NcclTransport(const TransportContext& context) : NcclTransport(context, true) {
  connect(context);
  start_watchdog();
}

void NcclTransport::connect(const TransportContext& context) {
  std::vector<int> everyone(context_.topology.size());
  std::iota(everyone.begin(), everyone.end(), 0);
  auto comm = context_.create_comm(device_, everyone, "");
  const WaitPolicy& policy = context.channel->policy();
  ControlBlock& control = context_.control;
  comm->connect(
      collectives_.stream(device_),
      [eager = context.eager](c10d::Backend& nccl, std::vector<at::Tensor>& token) {
        if (eager) nccl.eagerConnectSingleDevice(token.front().device());
        c10d::AllreduceOptions options;
        options.asyncOp = false;
        join(nccl.allreduce(token, options));
      },
      [&](Clock::time_point start) {
        control.failure.check();
        control.detector.check_members();
        // That passes over a rank of another host, in case it has finished the call. Here none can have.
        if (const RankStatuses gone = control.liveness.remote_departures(); !gone.empty()) {
          throw departure(context_.topology, control.progress.activity(), gone[0].first, gone[0].second);
        }
        if (policy.expired(start)) throw control.detector.time_out_collective(policy.timeout);
      });
  context.channel->barrier();  // A rank that had finished this call would not be missed by those still in it.
  // There a message may be in a batch on one end only, which programs rely on.
  uses_links_ = !context.eager && comm->backend()->getBackendName() != "nccl2";
  comm_ = std::move(comm);
}

LaunchPtr NcclTransport::launch_collective(Op& op, bool capturing) {
  if (!op.blocking) {
    auto launch = std::make_shared<StreamLaunch>(std::span(&op, 1), device_, capturing);
    launch->enqueue(collectives_, [&] { enqueue_collective(op, capturing); });
    return launch;
  }
  if (!capturing) collectives_.sweep();
  enqueue_collective(op, capturing);
  if (!waits_block_) return nullptr;
  auto launch = std::make_shared<StreamLaunch>(std::span(&op, 1), device_, capturing);
  launch->end();  // Its marks are behind the call.
  return launch;
}

void NcclTransport::enqueue_collective(Op& op, bool capturing) {
  const PlainTensorOps plain;
  std::unique_lock lock(mutex_);
  // Before NCCL is called, which may block: the watchdog must know that we need the peers.
  last_call_ = last_collective_call_ = op.signature;
  context_.control.progress.note_delegated(op.signature);
  captured_ = captured_ || capturing;
  // A capture may not depend on work outside it.
  if (!capturing) last_collective_.block(op.device);
  lock.unlock();

  const Staging staging(op, device_, Aliasing::kOwnPiece, context_.topology.rank());
  NcclCalls(*comm_->backend(), op).run();
  staging.write_back();
  if (op.device != device_) {  // A rank without outputs has no copy that would join the two.
    Event end;
    end.record(device_);
    end.block(op.device);
  }

  lock.lock();
  if (!capturing) last_collective_.record(op.device);
}

// NCCL has neither tags nor any-source, so it gets only the plain messages.
bool NcclTransport::accepts_message(const Op& op, bool batched) {
  if (op.tag != 0) return false;
  if (op.signature.root == kNoRank) {
    decline_links_for_any_source(op);
    return false;
  }
  if (batched) return true;
  if (op.signature.root == context_.topology.rank()) return false;  // NCCL would wait for the other half.
  return !uses_links_ || link_for(op)->state() != Link::State::kOnHost;
}

std::shared_ptr<Link> NcclTransport::link_for(const Op& op) {
  const Direction direction{op.signature.root, op.signature.kind};
  const std::scoped_lock one_at_a_time(opening_);
  std::unique_lock lock(mutex_);
  const auto found = links_.find(direction);
  std::shared_ptr<Link> link = found != links_.end() ? found->second : nullptr;
  lock.unlock();
  if ((!link || link->state() == Link::State::kOpening) && context_.api.is_capturing(op.device) &&
      !(link && link->finishes_opening())) {
    throw Failure(Cause::kAborted,
                  c10::str("myext: ", op.signature.describe(context_.topology),
                           " cannot be captured in a CUDA graph, because the two ranks have yet to connect. "
                           "Wait for one such message before the capture begins."));
  }
  if (link) return link;
  link = std::make_shared<Link>(context_, op.signature.kind, op.signature.root, comm_ ? device_ : op.device,
                                comm_ != nullptr);
  link->open(link_rule_);
  start_watchdog();
  lock.lock();
  return links_.emplace(direction, std::move(link)).first->second;
}

// Before the ranks have chosen a route this may be their first call, and they may well share a GPU.
void NcclTransport::decline_links_for_any_source(const Op& op) {
  const std::scoped_lock lock(opening_, mutex_);
  const auto needs_a_source = [](const auto& entry) {
    return entry.first.second == Kind::kRecv && entry.second->state() != Link::State::kOnHost;
  };
  TORCH_CHECK_VALUE(
      !comm_ && std::ranges::none_of(links_, needs_a_source),
      "myext: recv: with one GPU per rank, messages with tag 0 go through NCCL, which cannot receive "
      "from any source. Name the source, or use another tag on both sides.");
  for (int rank = 0; rank < context_.topology.size(); ++rank) {
    if (rank == context_.topology.rank() || links_.contains({rank, Kind::kRecv})) continue;
    const auto link = std::make_shared<Link>(context_, Kind::kRecv, rank, op.device, false);
    link->decline();
    links_.emplace(Direction{rank, Kind::kRecv}, link);
  }
}

LaunchPtr NcclTransport::launch_messages(std::span<Op> ops, bool batched, bool capturing) {
  const bool on_link = !batched && uses_links_;
  const auto track = [&](const std::shared_ptr<Lease>& lease) {
    const std::scoped_lock lock(mutex_);
    captured_ = captured_ || capturing;
    last_call_ = ops.back().signature;
    if (capturing || on_link) return;
    for (const Op& op : ops) last_message_[{op.signature.root, op.signature.kind}] = {op.signature, lease};
  };
  track(nullptr);
  if (on_link) return link_for(ops.front())->launch(ops.front(), capturing);
  auto launch = std::make_shared<StreamLaunch>(ops, device_, capturing);
  for (const Op& op : ops) context_.announce(op, false, *launch);
  const auto peer = batched ? std::nullopt : std::optional<int>(ops.front().signature.root);
  launch->enqueue(messages_, [&] { context_.enqueue(*comm_->backend(), device_, ops, peer); });
  track(launch->lease());
  return launch;
}

std::vector<std::shared_ptr<Link>> NcclTransport::links() {
  std::vector<std::shared_ptr<Link>> all;
  const std::scoped_lock lock(mutex_);
  all.reserve(links_.size());
  for (const auto& [direction, link] : links_) all.push_back(link);
  return all;
}

std::vector<std::shared_ptr<NcclComm>> NcclTransport::comms() {
  std::vector<std::shared_ptr<NcclComm>> all{comm_};
  for (const auto& link : links()) all.push_back(link->comm());
  std::erase(all, nullptr);
  return all;
}

std::vector<Signature> NcclTransport::pending_messages() {
  std::vector<Signature> calls;
  for (const auto& link : links()) {
    if (const auto call = link->pending()) calls.push_back(*call);
  }
  const std::scoped_lock lock(mutex_);
  for (const auto& [direction, message] : last_message_) {
    if (!message.lease || !message.lease->ended()) calls.push_back(message.call);
  }
  return calls;
}

bool NcclTransport::collectives_pending() {
  const std::scoped_lock lock(mutex_);
  return !last_collective_.query();
}

Backlog NcclTransport::backlog() {
  Backlog backlog{.collectives = collectives_pending()};
  for (const Signature& call : pending_messages()) {
    (call.kind == Kind::kSend ? backlog.sends : backlog.receives) = true;
  }
  for (const auto& link : links()) {
    if (link->awaits_receiver()) backlog.unanswered_sends = true;
    link->sweep();
  }
  collectives_.sweep();
  messages_.sweep();
  return backlog;
}

void NcclTransport::set_timeout(Duration timeout) {
  for (const auto& comm : comms()) comm->backend()->setTimeout(timeout);
}

}  // namespace myext
