// The part of NcclTransport that notices failures, and ends NCCL.

#include <future>
#include <thread>

#include "transport/nccl/nccl_transport.h"

namespace myext {

void NcclTransport::start_watchdog() {
  std::call_once(watching_, [this] { watchdog_.start("myext-nccl", 2 * kTick, [this] { watch(); }); });
}

// Only asked about a rank that is gone, because querying events would break a graph capture.
bool NcclTransport::awaits(int rank, const RankStatus& peer) {
  std::unique_lock lock(mutex_);
  // Replays of a graph pass us by, so any death may have left one stuck.
  if (captured_ && peer.presence == Presence::kDied) return true;
  lock.unlock();
  return collectives_pending() || std::ranges::count(pending_messages(), rank, &Signature::root) != 0;
}

void NcclTransport::check_peer(int rank, uint64_t issued) {
  // A rank may end while our half of its last call is still running.
  constexpr Duration kLastKernels = 500ms;
  const RankStatus peer = context_.control.liveness.status(rank);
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
  context_.control.failure.record(departure(context_.topology, activity, rank, peer));
}

c10d::ErrorType NcclTransport::error() {
  for (const auto& comm : comms()) {
    if (const auto error = comm->backend()->getError(); error != c10d::ErrorType::SUCCESS) return error;
  }
  return c10d::ErrorType::SUCCESS;
}

void NcclTransport::check_nccl() {
  ControlBlock& control = context_.control;
  const c10d::ErrorType trouble = error();
  if (trouble == c10d::ErrorType::SUCCESS) return;
  if (trouble != c10d::ErrorType::TIMEOUT) {
    control.failure.record(abandonment(context_.topology, "had an error in NCCL", "see NCCL's log"));
    return;
  }
  // NCCL does not say which call it was, and may have aborted it by now.
  const std::vector<Signature> messages = pending_messages();
  const bool of_collective = collectives_pending();
  std::unique_lock lock(mutex_);
  const Signature late = of_collective      ? last_collective_call_
                         : messages.empty() ? last_call_
                                            : messages.front();
  lock.unlock();
  control.failure.record(control.detector.time_out(context_.timeout, late));
}

void NcclTransport::watch() {
  FirstFailure& failure = context_.control.failure;
  try {
    const uint64_t issued = comm_ ? context_.control.progress.delegated() : 0;
    for (int rank = 0; rank < context_.topology.size() && !failure.happened(); ++rank)
      check_peer(rank, issued);
    // A departure explains NCCL's error better, and is reported shortly.
    if (!failure.happened() && awaited_since_.empty()) check_nccl();
    if (failure.happened()) end_comms();
  } catch (const std::exception& error) {
    failure.record(abandonment(context_.topology, "had an error on its GPU", error.what()));
  }
}

void NcclTransport::end_comms() {
  FirstFailure& failure = context_.control.failure;
  const bool abort = failure.happened();
  std::vector<std::shared_ptr<NcclComm>> open = comms();
  std::erase_if(open, [](const auto& comm) { return comm->ended(); });
  // There may be no later call to raise it, and the program has its outputs already.
  if (abort && !open.empty() && failure.get().cause() == Cause::kMismatch) {
    std::call_once(reported_, [&] {
      std::fprintf(stderr, "%s\nThe outputs of that call and of later ones are undefined.\n",
                   failure.get().what());
    });
  }
  // All at once: each frees memory, which waits for the others' kernels, and may wait for its peers.
  std::vector<std::pair<std::future<void>, std::thread>> ends;
  for (const auto& comm : open) {
    std::packaged_task<void()> task([=] { comm->end(abort); });
    std::future<void> ended = task.get_future();
    ends.emplace_back(std::move(ended), std::move(task));
  }
  const Clock::time_point start = Clock::now();
  for (auto& [ended, thread] : ends) {
    bool is_done = false;
    while (!is_done && since(start) < patience_with_end())
      is_done = ended.wait_for(kTick) == std::future_status::ready;
    is_done ? thread.join() : thread.detach();
  }
}

// NCCL's end, an abort too, waits until the program has dropped each graph that captured a call. It may also
// wait for the host's other ranks, which may be waiting for this one in another group.
Duration NcclTransport::patience_with_end() {
  const std::scoped_lock lock(mutex_);
  return captured_ || context_.control.failure.happened() ? 2s : 20s;
}

void NcclTransport::prepare_for_exit() {
  watchdog_.stop();
  if (context_.control.failure.happened()) end_comms();
  for (const auto& link : links()) link->stop();
}

void NcclTransport::close() {
  prepare_for_exit();
  if (!comms().empty()) context_.control.liveness.leave();  // The peers must not wait for NCCL's end.
  end_comms();
}

}  // namespace myext
