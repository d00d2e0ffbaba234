#include "transport/nccl/nccl_transport.h"

#include "op/staging.h"
#include "transport/nccl/nccl_calls.h"

namespace myext {
namespace {

// Ends with the work that the current stream has when this is made.
class StreamLaunch final : public Launch {
 public:
  StreamLaunch(const std::vector<at::Tensor>& results, c10::Device device)
      : future_(c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::vector{device})) {
    end_.record(device);
    future_->markCompleted(results);
  }

  bool done() override { return end_.query(); }
  void order_current_stream() override { future_->wait(); }
  c10::intrusive_ptr<c10::ivalue::Future> future() override { return future_; }

 private:
  Event end_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

// Messages, which run on streams of NCCL's.
class WorkLaunch final : public Launch {
 public:
  explicit WorkLaunch(c10::intrusive_ptr<c10d::Work> work) : work_(std::move(work)) {}

  bool done() override { return work_->isCompleted(); }
  void order_current_stream() override { work_->wait(); }
  c10::intrusive_ptr<c10::ivalue::Future> future() override { return work_->getFuture(); }

 private:
  c10::intrusive_ptr<c10d::Work> work_;
};

void record_current_stream_for(const Op& op) {
  for (const Part& part : op.parts) {
    std::ranges::for_each(part.in.tensors, record_current_stream);
    std::ranges::for_each(part.out.tensors, record_current_stream);
  }
}

}  // namespace

void NcclTransport::require(const Placement& placement) {
  if (placement.has_nccl) return;
  throw std::invalid_argument("needs a torch that was built with NCCL or RCCL on every rank");
}

// ProcessGroupNCCL has no watchdog with blocking waits, so it is made without them, and the waits are ours.
NcclTransport::NcclTransport(const TransportContext& context)
    : host_(*context.host),
      topology_(host_.topology()),
      failure_(context.control().failure),
      detector_(context.control().detector),
      progress_(context.control().progress),
      liveness_(context.control().liveness),
      device_(context.device),
      waits_block_(c10d::getCvarBool({"TORCH_NCCL_BLOCKING_WAIT", "NCCL_BLOCKING_WAIT"}, false)),
      nccl_(context.resources.device_api->create_nccl()),
      messages_(host_) {
  watchdog_.start("myext-nccl", 2 * kTick, [this] { watch(); });
}

// NCCL has neither tags nor any-source, so it gets only the plain messages.
bool NcclTransport::accepts_message(const Op& op) const {
  TORCH_CHECK_VALUE(
      op.tag != 0 || op.signature.root != kNoRank,
      "myext: recv: with one GPU per rank, messages with tag 0 go through NCCL, which cannot receive "
      "from any source. Name the source, or use another tag on both sides.");
  return op.tag == 0;
}

LaunchPtr NcclTransport::launch_collective(Op& op, bool capturing) {
  const PlainTensorOps plain;
  std::vector<at::Tensor> results;
  std::optional<StreamFork> aside;
  if (!op.blocking) {
    results = op.results();
    aside.emplace(stream_.on(op.device));
    record_current_stream_for(op);
  }
  std::unique_lock lock(mutex_);
  // Before NCCL is called, which blocks while it connects: the watchdog must know that we need the peers.
  last_call_ = last_collective_call_ = op.signature;
  progress_.note_delegated(op.signature);
  captured_ = captured_ || capturing;
  // A capture may not depend on work outside it.
  if (!capturing) {
    last_collective_.block(op.device);
    // They keep their tensors alive.
    std::erase_if(last_message_, [](const auto& entry) { return !entry.second.pending(); });
  }
  lock.unlock();

  const Staging staging(op, device_, Aliasing::kOwnPiece, topology_.rank());
  NcclCalls(*nccl_, op).run();
  staging.write_back();

  lock.lock();
  if (!capturing) last_collective_.record(op.device);
  lock.unlock();
  if (op.blocking && !waits_block_) return nullptr;
  return std::make_shared<StreamLaunch>(results, op.device);
}

c10::intrusive_ptr<c10d::Work> NcclTransport::post_batch(std::span<const Op> ops) {
  nccl_->startCoalescing();
  try {
    for (const Op& op : ops) NcclCalls(*nccl_, op).post();
  } catch (const std::exception& error) {
    // Left open, the batch would swallow this thread's later calls, on any group. Closing it starts its first
    // part, which may block: so the watchdog must know first.
    const Failure cause =
        failure_.record(abandonment(topology_, "had a message rejected by NCCL", words_of(error)));
    try {
      nccl_->endCoalescing();
    } catch (const std::exception&) {
      throw Failure(cause);
    }
    throw Failure(cause);
  }
  return nccl_->endCoalescing();
}

LaunchPtr NcclTransport::launch_messages(std::span<Op> ops, bool batched, bool capturing) {
  const auto track = [&](const LaunchPtr& launch) {
    const std::scoped_lock lock(mutex_);
    captured_ = captured_ || capturing;
    for (const Op& op : ops) {
      last_call_ = op.signature;
      if (!capturing) last_message_[{op.signature.root, op.signature.kind}] = {op.signature, launch};
    }
  };
  const PlainTensorOps plain;
  std::vector<at::Tensor> results;
  std::vector<Staging> stagings;
  for (Op& op : ops) {
    const RankStatus peer = liveness_.status(op.signature.root);
    if (peer.gone()) throw departure(topology_, {op.signature, 0}, op.signature.root, peer);
    results.push_back(op.parts.front().any_tensor());
    stagings.emplace_back(op, device_, Aliasing::kOwnPiece, topology_.rank());
  }
  track(nullptr);
  LaunchPtr launch =
      std::make_shared<WorkLaunch>(batched ? post_batch(ops) : NcclCalls(*nccl_, ops.front()).post());

  if (std::ranges::any_of(stagings, &Staging::has_outputs)) {
    // On a stream of its own, which waits for the message without holding anything else up.
    const StreamFork aside(pool_stream(ops.front().device));
    std::ranges::for_each(ops, record_current_stream_for);
    std::ranges::for_each(results, record_current_stream);
    launch->order_current_stream();
    for (const Staging& staging : stagings) staging.write_back();
    launch = std::make_shared<StreamLaunch>(results, ops.front().device);
  }
  track(launch);
  return launch;
}

Backlog NcclTransport::backlog() {
  const std::scoped_lock lock(mutex_);
  Backlog backlog{.collectives = !last_collective_.query()};
  for (const auto& [key, message] : last_message_) {
    if (message.pending()) (key.second == Kind::kSend ? backlog.sends : backlog.receives) = true;
  }
  return backlog;
}

// Only asked about a rank that is gone, because querying events would break a graph capture.
bool NcclTransport::awaits(int rank, const RankStatus& peer) {
  const std::scoped_lock lock(mutex_);
  // Replays of a graph pass us by, so any death may have left one stuck.
  if (captured_ && peer.presence == Presence::kDied) return true;
  return !last_collective_.query() || std::ranges::any_of(last_message_, [&](const auto& entry) {
    return entry.first.first == rank && entry.second.pending();
  });
}

void NcclTransport::check_peer(int rank, uint64_t issued) {
  // A rank may end while our half of its last call is still running.
  constexpr Duration kLastKernels = 500ms;
  const RankStatus peer = liveness_.status(rank);
  if (!peer.gone()) return;
  if (peer.delegated >= issued) {
    if (!awaits(rank, peer)) {
      awaited_since_.erase(rank);
      return;
    }
    if (since(awaited_since_.try_emplace(rank, Clock::now()).first->second) < kLastKernels) return;
  }
  std::unique_lock lock(mutex_);
  const Activity activity{last_call_, 0};
  lock.unlock();
  failure_.record(departure(topology_, activity, rank, peer));
}

void NcclTransport::check_nccl() {
  const c10d::ErrorType error = nccl_->getError();
  if (error == c10d::ErrorType::SUCCESS) return;
  if (error != c10d::ErrorType::TIMEOUT) {
    failure_.record(abandonment(topology_, "had an error in NCCL", "see NCCL's log"));
    return;
  }
  // NCCL does not say which call it was.
  std::unique_lock lock(mutex_);
  const auto message =
      std::ranges::find_if(last_message_, [](const auto& entry) { return entry.second.pending(); });
  const bool of_message = last_collective_.query() && message != last_message_.end();
  const Signature late = of_message ? message->second.call : last_collective_call_;
  lock.unlock();
  failure_.record(detector_.time_out(nccl_->getBackendOptions()->timeout, late));
}

void NcclTransport::watch() {
  try {
    const uint64_t issued = progress_.delegated();
    for (int rank = 0; rank < topology_.size() && !failure_.happened(); ++rank) check_peer(rank, issued);
    // A departure explains NCCL's error better, and is reported shortly.
    if (!failure_.happened() && awaited_since_.empty()) check_nccl();
    if (failure_.happened()) std::call_once(ended_, [this] { nccl_->abort(); });
  } catch (const std::exception& error) {
    failure_.record(abandonment(topology_, "had an error on its GPU", error.what()));
  }
}

void NcclTransport::close() {
  watchdog_.stop();
  std::call_once(ended_, [this] { failure_.happened() ? nccl_->abort() : nccl_->shutdown(); });
}

}  // namespace myext
