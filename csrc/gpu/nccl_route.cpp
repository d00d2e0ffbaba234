#include "gpu/nccl_route.h"

#include "gpu/nccl_calls.h"
#include "op/staging.h"

namespace myext::gpu {
namespace {

// Work that is fully enqueued on the current stream when this is made.
class EnqueuedWork final : public c10d::Work {
 public:
  EnqueuedWork(std::vector<at::Tensor> results, c10::Device device)
      : results_(std::move(results)),
        future_(c10::make_intrusive<c10::ivalue::Future>(
            c10::ListType::ofTensors(), device.is_cpu() ? std::vector<c10::Device>{} : std::vector{device})) {
    end_.set(device);
    future_->markCompleted(results_);
  }

  bool isCompleted() override { return end_.passed(); }
  std::vector<at::Tensor> result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }
  void synchronize() override { future_->wait(); }  // Orders the current stream; the host does not block.
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    synchronize();
    return true;
  }

 private:
  std::vector<at::Tensor> results_;
  StreamMark end_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

void lend_tensors_to_current_stream(const Op& op) {
  for (const Part& part : op.parts) {
    std::ranges::for_each(part.in.tensors, lend_to_current_stream);
    std::ranges::for_each(part.out.tensors, lend_to_current_stream);
  }
}

bool is_pending(const c10::intrusive_ptr<c10d::Work>& work) { return !work || !work->isCompleted(); }

}  // namespace

NcclRoute::NcclRoute(shm::Health& health, c10::intrusive_ptr<c10d::Backend> nccl, c10::Device device)
    : health_(health), nccl_(std::move(nccl)), device_(device) {
  watchdog_.start("myext-nccl", 2 * kTick, [this] { watch(); });
}

c10::intrusive_ptr<c10d::Work> NcclRoute::run_collective(Op& op, bool capturing) {
  const PlainTensorOps plain;
  std::vector<at::Tensor> results;
  std::optional<Fork> aside;
  if (!op.blocking) {
    results = op.results();
    aside.emplace(stream_.on(op.device));
    lend_tensors_to_current_stream(op);
  }
  std::unique_lock lock(mutex_);
  // Before NCCL is called, which blocks while it connects: the watchdog must know that we need the peers.
  last_call_ = op.signature;
  health_.note_delegated(op.signature);
  captured_ = captured_ || capturing;
  // A capture may not depend on work outside it.
  if (!capturing) {
    last_collective_.hold_current_stream(op.device);
    // They keep their tensors alive.
    std::erase_if(last_message_, [](const auto& entry) { return !is_pending(entry.second); });
  }
  lock.unlock();

  const Staging staging(op, device_, Aliasing::kOwnPiece, health_.roster().rank());
  NcclCalls(*nccl_, op).run();
  staging.write_back();

  lock.lock();
  if (!capturing) last_collective_.set(op.device);
  lock.unlock();
  if (op.blocking) return nullptr;
  return c10::make_intrusive<EnqueuedWork>(std::move(results), op.device);
}

c10::intrusive_ptr<c10d::Work> NcclRoute::run_messages(std::span<Op> ops, bool batched, bool capturing) {
  const auto track = [&](const c10::intrusive_ptr<c10d::Work>& work) {
    const std::scoped_lock lock(mutex_);
    captured_ = captured_ || capturing;
    for (const Op& op : ops) {
      last_call_ = op.signature;
      if (!capturing) last_message_[{op.signature.root, op.signature.kind}] = work;
    }
  };
  const PlainTensorOps plain;
  std::vector<at::Tensor> results;
  std::vector<Staging> stagings;
  for (Op& op : ops) {
    const Standing peer = health_.standing(op.signature.root);
    if (peer.gone()) throw departure(health_.roster(), {op.signature, 0}, op.signature.root, peer);
    results.push_back(op.parts.front().any_tensor());
    stagings.emplace_back(op, device_, Aliasing::kOwnPiece, health_.roster().rank());
  }
  track(nullptr);
  c10::intrusive_ptr<c10d::Work> work;
  if (batched) nccl_->startCoalescing();
  for (const Op& op : ops) work = NcclCalls(*nccl_, op).post();
  if (batched) work = nccl_->endCoalescing();

  if (std::ranges::any_of(stagings, &Staging::has_outputs)) {
    // On a stream of its own, which waits for the message without holding anything else up.
    const Fork aside(pool_stream(ops.front().device));
    std::ranges::for_each(ops, lend_tensors_to_current_stream);
    std::ranges::for_each(results, lend_to_current_stream);
    work->wait();
    for (const Staging& staging : stagings) staging.write_back();
    work = c10::make_intrusive<EnqueuedWork>(std::move(results), ops.front().device);
  }
  track(work);
  return work;
}

bool NcclRoute::collectives_pending() {
  const std::scoped_lock lock(mutex_);
  return !last_collective_.passed();
}

bool NcclRoute::messages_pending(Kind kind) {
  const std::scoped_lock lock(mutex_);
  return std::ranges::any_of(last_message_, [&](const auto& entry) {
    return entry.first.second == kind && is_pending(entry.second);
  });
}

// Only asked about a rank that is gone, because querying events would break a graph capture.
bool NcclRoute::awaits(int rank, const Standing& peer) {
  const std::scoped_lock lock(mutex_);
  // Replays of a graph pass us by, so any death may have left one stuck.
  if (captured_ && peer.presence == Presence::kDied) return true;
  return !last_collective_.passed() || std::ranges::any_of(last_message_, [&](const auto& entry) {
    return entry.first.first == rank && is_pending(entry.second);
  });
}

void NcclRoute::check_peer(int rank, uint64_t issued) {
  // A rank may end while our half of its last call is still running.
  constexpr Duration kLastKernels = 500ms;
  const Standing peer = health_.standing(rank);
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
  health_.fail(departure(health_.roster(), activity, rank, peer));
}

void NcclRoute::watch() {
  const Roster& roster = health_.roster();
  try {
    const uint64_t issued = health_.standing(roster.rank()).delegated;
    for (int rank = 0; rank < roster.size() && !health_.failed(); ++rank) check_peer(rank, issued);
    // A departure explains NCCL's error better, and is reported shortly.
    if (!health_.failed() && awaited_since_.empty() && nccl_->getError() != c10d::ErrorType::SUCCESS) {
      health_.fail(abandonment(roster, "had a timeout or an error in NCCL", "see NCCL's log"));
    }
    if (health_.failed()) std::call_once(ended_, [this] { nccl_->abort(); });
  } catch (const std::exception& error) {
    health_.fail(abandonment(roster, "had an error on its GPU", error.what()));
  }
}

void NcclRoute::close() {
  stop_watching();
  std::call_once(ended_, [this] { health_.failed() ? nccl_->abort() : nccl_->shutdown(); });
}

}  // namespace myext::gpu
