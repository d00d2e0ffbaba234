#include "gpu/nccl_route.h"

#include "gpu/nccl_calls.h"
#include "op/staging.h"

namespace myext::gpu {
namespace {

// Work that is fully enqueued on the current stream when this is made.
class EnqueuedWork final : public c10d::Work {
 public:
  EnqueuedWork(std::vector<at::Tensor> results, c10::Device device, int peer)
      : results_(std::move(results)),
        peer_(peer),
        future_(c10::make_intrusive<c10::ivalue::Future>(
            c10::ListType::ofTensors(), device.is_cpu() ? std::vector<c10::Device>{} : std::vector{device})) {
    end_.set(device);
    future_->markCompleted(results_);
  }

  bool isCompleted() override { return end_.passed(); }
  int sourceRank() const override { return peer_; }
  std::vector<at::Tensor> result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override { return future_; }
  void synchronize() override { future_->wait(); }  // Orders the current stream; the host does not block.
  bool wait(std::chrono::milliseconds /*timeout*/) override {
    synchronize();
    return true;
  }

 private:
  std::vector<at::Tensor> results_;
  int peer_;
  StreamMark end_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
};

void lend_tensors_to_current_stream(const Op& op, const Staging& staging) {
  for (const Part& part : op.parts) {
    std::ranges::for_each(part.in.tensors, lend_to_current_stream);
    std::ranges::for_each(part.out.tensors, lend_to_current_stream);
  }
  for (const auto& [tensor, stand_in] : staging.outputs()) lend_to_current_stream(tensor);
}

}  // namespace

NcclRoute::NcclRoute(shm::Health& health, c10::intrusive_ptr<c10d::Backend> nccl, c10::Device device)
    : health_(health), nccl_(std::move(nccl)), device_(device) {
  watchdog_.start("myext-nccl", 2 * kTick, [this] { watch(); });
}

c10::intrusive_ptr<c10d::Work> NcclRoute::run_collective(Op& op, bool capturing) {
  {
    // Before NCCL is called, which blocks while it connects: the watchdog must know that we need the peers.
    const std::scoped_lock lock(mutex_);
    last_collective_ = op.signature;
    health_.note_delegated(op.signature);
  }
  const PlainTensorOps plain;
  std::vector<at::Tensor> results = op.blocking ? std::vector<at::Tensor>{} : op.results();
  const Staging staging(op, device_, Aliasing::kOwnPiece, health_.roster().rank());
  NcclCalls calls(*nccl_, op);
  if (op.blocking) {
    calls.run();
    staging.write_back();
    const std::scoped_lock lock(mutex_);
    if (!capturing) last_blocking_.set(device_);
    return nullptr;
  }
  c10::intrusive_ptr<c10d::Work> work;
  if (calls.is_native() && staging.outputs().empty()) {
    work = calls.start();
  } else {
    const Fork aside(device_);
    lend_tensors_to_current_stream(op, staging);
    calls.run();
    staging.write_back();
    work = c10::make_intrusive<EnqueuedWork>(std::move(results), op.device, kNoRank);
  }
  const std::scoped_lock lock(mutex_);
  if (!capturing) last_work_[kNoRank] = work;
  return work;
}

c10::intrusive_ptr<c10d::Work> NcclRoute::run_messages(std::span<Op> ops, bool batched, bool capturing) {
  const PlainTensorOps plain;
  std::vector<at::Tensor> results;
  std::vector<Staging> stagings;
  for (Op& op : ops) {
    results.push_back(op.parts.front().any_tensor());
    stagings.emplace_back(op, device_, Aliasing::kOwnPiece, health_.roster().rank());
  }
  const Fork aside(device_);
  c10::intrusive_ptr<c10d::Work> work;
  if (batched) nccl_->startCoalescing();
  for (size_t index = 0; index < ops.size(); ++index) {
    lend_tensors_to_current_stream(ops[index], stagings[index]);
    work = NcclCalls(*nccl_, ops[index]).start();
  }
  (batched ? nccl_->endCoalescing() : work)->wait();
  for (const Staging& staging : stagings) staging.write_back();
  work =
      c10::make_intrusive<EnqueuedWork>(std::move(results), ops.front().device, ops.front().signature.root);
  const std::scoped_lock lock(mutex_);
  for (const Op& op : ops) {
    if (!capturing) last_work_[op.signature.root] = work;
  }
  return work;
}

bool NcclRoute::idle() {
  const std::scoped_lock lock(mutex_);
  return last_blocking_.passed() &&
         std::ranges::all_of(last_work_, [](const auto& entry) { return entry.second->isCompleted(); });
}

// Only asked about a rank that is gone, because querying events would break a graph capture.
bool NcclRoute::awaits(int rank) {
  const std::scoped_lock lock(mutex_);
  return !last_blocking_.passed() || std::ranges::any_of(last_work_, [&](const auto& entry) {
    return (entry.first == rank || entry.first == kNoRank) && !entry.second->isCompleted();
  });
}

void NcclRoute::watch() {
  constexpr Duration kLastKernels =
      500ms;  // A rank may end while our half of its last call is still running.
  const Roster& roster = health_.roster();
  const uint64_t issued = health_.standing(roster.rank()).delegated;
  for (int rank = 0; rank < roster.size() && !health_.failed(); ++rank) {
    const Standing peer = health_.standing(rank);
    if (!peer.gone()) continue;
    if (peer.delegated >= issued) {
      if (!awaits(rank)) {
        awaited_since_.erase(rank);
        continue;
      }
      if (since(awaited_since_.try_emplace(rank, Clock::now()).first->second) < kLastKernels) continue;
    }
    std::unique_lock lock(mutex_);
    const Activity activity{last_collective_, 0};
    lock.unlock();
    health_.fail(departure(roster, activity, rank, peer));
  }
  if (health_.failed()) std::call_once(ended_, [this] { nccl_->abort(); });
}

void NcclRoute::close() {
  watchdog_.stop();
  std::call_once(ended_, [this] { health_.failed() ? nccl_->abort() : nccl_->shutdown(); });
}

}  // namespace myext::gpu
