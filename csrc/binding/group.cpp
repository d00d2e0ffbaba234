#include "binding/group.h"

#include <ATen/Parallel.h>
#include <pybind11/pybind11.h>

#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>

#include "binding/interpreter.h"

namespace myext {
namespace {

// How long the end of a group waits for peers that show no progress.
constexpr Duration kGrace = 2s;
// Up to this size, handing a call to the worker and back takes longer than the call itself.
constexpr size_t kBriefBytes = 512 * kKiB;

cpu::Tuning tuning_for(const GroupSetup& setup) {
  const bool crowded = setup.job_ranks > setup.cores;
  const bool threaded = setup.cores >= 2 * setup.job_ranks;
  return (crowded || threaded ? cpu::Tuning::for_costly_rounds
                              : cpu::Tuning::for_host)(shm::Layout::kSlotBytes);
}

void throw_outcome(const Queue::Outcome& outcome) {
  if (outcome.error) std::rethrow_exception(outcome.interrupt ? outcome.interrupt : outcome.error);
}

}  // namespace

class Group::QueuedWork final : public Job {
 public:
  QueuedWork(Group& group, Op&& op)
      : Job(group.roster().rank(), std::move(op)), group_(group.weak_from_this()) {}

  void abort() override {
    if (const auto group = group_.lock(); group && !isCompleted()) group->abort("aborted an operation");
  }

  // Nobody who waits for a future helps.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = Work::getFuture();
    if (const auto group = group_.lock(); group && !isCompleted()) group->queue_.hurry();
    return future;
  }

 private:
  // Closing a group completes all its work.
  void drive(std::optional<Duration> timeout) override {
    if (const auto group = group_.lock()) group->await(*this, timeout);
  }

  std::weak_ptr<Group> group_;
};

std::shared_ptr<Group> Group::create(GroupSetup setup, int descriptor,
                                     std::unique_ptr<gpu::Platform> platform) {
  auto group = std::make_shared<Group>(std::move(setup), descriptor, std::move(platform));
  group->mailbox_.set_owner(group);
  group->queue_.set_owner(group);
  return group;
}

Group::Group(GroupSetup setup, int descriptor, std::unique_ptr<gpu::Platform> platform)
    : setup_(std::move(setup)),
      timeout_(setup_.timeout),
      segment_(descriptor, shm::Layout::bytes_for(roster().seats())),
      health_(roster(), segment_),
      mailbox_(health_),
      engine_(health_, tuning_for(setup_), std::move(platform)),
      queue_([this](Job& job, bool helping) { return execute(job.op, helping, &job.inputs_ready); }) {}

void Group::connect(c10::intrusive_ptr<c10d::Backend> gloo) {
  const bool compare_hosts = setup_.checks != Checks::kHost;
  network_ = std::make_unique<net::Network>(health_, mailbox_.postbox(), std::move(gloo), compare_hosts);
  health_.connect(network_.get());
  mailbox_.connect(network_.get());
  engine_.span_hosts(*network_, compare_hosts);
  network_->start();
}

void Group::set_timeout(Duration timeout) {
  timeout_ = timeout;
  if (gpu::NcclRoute* route = router().nccl()) route->nccl().setTimeout(timeout);
}

bool Group::has_left(int rank) {
  // Other ranks are reported by their neighbours.
  if (!roster().is_neighbour(rank) && roster().seat_of(rank) == 0) network_->probe(rank);
  return health_.standing(rank).gone();
}

void Group::admit(Op& op) {
  if (health_.failed()) std::rethrow_exception(as_backend_error(health_.first_failure()));
  if (setup_.cpu_is_gpu && !op.parts.empty()) op.signature.on_gpu = 1;
}

void Group::refuse_capture(const Op& op) {
  TORCH_CHECK_WITH(DistBackendError, !router().platform().is_capturing(op.device),
                   "myext: ", name_of(op.signature.kind),
                   " cannot be captured in a CUDA graph, because the host takes part. ",
                   "Capture needs one GPU per rank (the NCCL route), and one collective before it begins.");
}

c10::intrusive_ptr<c10d::Work> Group::collective(Op&& op) {
  admit(op);
  if (op.signature.on_gpu && op.signature.kind != Kind::kSparseAllReduce) {
    if (router().route() == gpu::Route::kUndecided) {
      refuse_capture(op);
      choose_gpu_route(op.device);
    }
    if (gpu::NcclRoute* nccl = router().nccl()) {
      const bool capturing = router().platform().is_capturing(op.device);
      if (setup_.checks == Checks::kAll && !capturing) {
        Op comparison = op;
        comparison.blocking = true;
        enqueue(std::move(comparison));
      }
      return delegate({&op, 1}, [&] { return nccl->run_collective(op, capturing); });
    }
  }
  if (op.signature.on_gpu) refuse_capture(op);
  return enqueue(std::move(op));
}

void Group::choose_gpu_route(c10::Device device) {
  enqueue({.signature = {.kind = Kind::kGpuSetup}, .device = device, .blocking = true});
}

template <class Call>
c10::intrusive_ptr<c10d::Work> Group::delegate(std::span<Op> ops, const Call& call) {
  for (const Op& op : ops)
    history_.close(history_.open(op.signature, 0, op.bytes()), History::State::kDelegated);
  try {
    return call();
  } catch (const std::exception&) {
    throw_outcome(fail_with_current_exception(ops.front().signature.kind));
    throw;
  }
}

c10::intrusive_ptr<c10d::Work> Group::delegate_messages(std::span<Op> ops, bool batched) {
  const bool capturing = router().platform().is_capturing(ops.front().device);
  return delegate(ops, [&] { return router().nccl()->run_messages(ops, batched, capturing); });
}

// A wait inside Gloo cannot run Python's signal handlers, so across hosts the worker runs everything.
c10::intrusive_ptr<c10d::Work> Group::enqueue(Op&& op) {
  const bool blocking = op.blocking;
  const bool on_caller = blocking && !network_;
  if (on_caller && !is_profiled() && !c10d::allow_inflight_collective_as_graph_input() &&
      queue_.try_run([&] { throw_outcome(execute(op, true, nullptr)); })) {
    return nullptr;
  }
  const bool brief = !network_ && op.device.is_cpu() && op.bytes() <= kBriefBytes;
  const Queue::Start on_worker = brief ? Queue::Start::kSoon : Queue::Start::kNow;
  const auto job = c10::make_intrusive<QueuedWork>(*this, std::move(op));
  queue_.push(job, on_caller ? Queue::Start::kNever : on_worker);
  if (blocking) job->wait(kNoTimeout);
  return job;
}

shm::Patience Group::patience(std::optional<Duration> timeout, bool on_caller) const {
  const shm::Spin spin = setup_.job_ranks > setup_.cores ? shm::Spin::crowded()
                         : on_caller                     ? shm::Spin::foreground()
                                                         : shm::Spin::background();
  return {timeout.value_or(timeout_), network_ ? shm::Spin::none() : spin,
          on_caller ? interpreter::run_signal_handlers : interpreter::check_unanswered_interrupt};
}

Queue::Outcome Group::execute(Op& op, bool on_caller, const gpu::StreamMark* inputs_ready) {
  if (health_.failed()) return {as_backend_error(health_.first_failure()), nullptr};
  const uint64_t ticket = history_.open(op.signature, health_.enter(op.signature), op.bytes());
  try {
    // Beside the user's computation, more threads would only take cores from it.
    const int own_cores = on_caller ? setup_.cores / setup_.job_ranks : 1;
    const int threads = own_cores > 1 ? std::min(at::get_num_threads(), own_cores) : 1;
    std::optional<gpu::Fork> aside;
    if (inputs_ready != nullptr) aside.emplace(job_stream_.on(op.device), *inputs_ready);
    engine_.run(op, patience(op.timeout, on_caller), threads);
    if (aside) gpu::finish_current_stream(op.device);
  } catch (const std::exception&) {
    history_.close(ticket, History::State::kFailed);
    return fail_with_current_exception(op.signature.kind);
  }
  health_.finish();
  history_.close(ticket, History::State::kDone);
  return {};
}

Queue::Outcome Group::fail_with_current_exception(Kind kind) {
  const auto fail = [&](const Failure& failure) { return as_backend_error(health_.fail(failure)); };
  const std::string failed = std::string("failed during ") + name_of(kind);
  try {
    throw;
  } catch (const Failure& failure) {
    return {fail(failure), nullptr};
  } catch (const pybind11::error_already_set&) {
    return {fail(interruption(roster(), kind)), std::current_exception()};
  } catch (const Interrupted&) {
    return {fail(interruption(roster(), kind)), nullptr};
  } catch (const c10::Error& error) {
    return {fail(abandonment(roster(), failed, error.what_without_backtrace())), nullptr};
  } catch (const std::exception& error) {
    return {fail(abandonment(roster(), failed, error.what())), nullptr};
  }
}

void Group::await(Job& job, std::optional<Duration> timeout) {
  const Clock::time_point start = Clock::now();
  const Kind kind = job.op.signature.kind;
  // Only a thread that is not running the job can hold it to a deadline.
  const bool may_help = queue_.has_turn() || (!network_ && !timeout);
  if (!may_help) queue_.hurry();
  while (true) {
    if (may_help) queue_.help(job);
    if (job.sleep_until_complete(timeout ? std::clamp(*timeout - since(start), Duration(1), kTick) : kTick))
      return;
    try {
      interpreter::run_signal_handlers(start);
    } catch (const std::exception&) {
      fail_with_current_exception(kind);
      job.sleep_until_complete(10 * kTick);  // Its tensors are not to be written after we have thrown.
      throw;
    }
    if (health_.failed()) {
      queue_.abandon(as_backend_error(health_.first_failure()));
    } else if (queue_.time_in_callbacks() >= timeout.value_or(timeout_)) {
      abort("was held up past the timeout by a future's callback");
    } else if (timeout && since(start) >= *timeout && !job.isCompleted()) {
      health_.time_out_collective(*timeout);
    }
  }
}

void Group::abort(const std::string& what) { health_.fail(abandonment(roster(), what)); }

bool Group::owes_nccl_peers() {
  gpu::NcclRoute* nccl = router().nccl();
  return nccl != nullptr && !health_.failed() &&
         (nccl->collectives_pending() || nccl->messages_pending(Kind::kSend));
}

bool Group::idle() {
  gpu::NcclRoute* nccl = router().nccl();
  const bool receiving = nccl != nullptr && !health_.failed() && nccl->messages_pending(Kind::kRecv);
  return (queue_.idle() || queue_.has_turn()) && mailbox_.idle() && !owes_nccl_peers() && !receiving;
}

bool Group::await_idle() {
  uint64_t progress = 0;
  for (auto last_progress = Clock::now(); !idle(); std::this_thread::sleep_for(1ms)) {
    const uint64_t now = engine_.rounds() + mailbox_.progress();
    if (std::exchange(progress, now) != now) last_progress = Clock::now();
    // On NCCL even a blocking call is only enqueued, so it gets the timeout that it would have had here.
    if (since(last_progress) >= (owes_nccl_peers() ? timeout() : kGrace)) return false;
  }
  return true;
}

void Group::drain() {
  mailbox_.cancel_receives(abandonment(roster(), "ended with a recv pending"));
  if (await_idle()) return;
  abort("ended with operations pending that its peers had not joined");
  await_idle();
}

void Group::prepare_for_exit() {
  health_.declare(Presence::kExited);
  drain();
  if (gpu::NcclRoute* nccl = router().nccl()) nccl->stop_watching();
  if (gpu::SharedDevice* shared = router().shared()) shared->finish();
  if (network_) network_->announce_exit();
}

// The peers let go of the memory before they leave, and its owner after they have left.
void Group::release_shared_device(gpu::SharedDevice& shared) {
  mailbox_.close();
  if (roster().seat() == 0) {
    health_.leave();
    const auto gone = [this](int rank) { return health_.standing(rank).gone(); };
    const Clock::time_point start = Clock::now();
    while (!std::ranges::all_of(roster().neighbours(), gone) && since(start) < kGrace)
      std::this_thread::sleep_for(1ms);
  }
  shared.release();
}

void Group::close() {
  // From a signal handler, in the middle of a collective that now cannot finish.
  if (queue_.is_mid_collective()) abort("called destroy during a collective");
  queue_.close();
  queue_.abandon(as_backend_error(abandonment(roster(), "called destroy with operations pending")));
  if (gpu::NcclRoute* nccl = router().nccl()) nccl->close();
  if (gpu::SharedDevice* shared = router().shared()) release_shared_device(*shared);
  health_.leave();
  if (network_) {
    network_->announce_departure();
    network_->close();
  }
  mailbox_.close();
}

}  // namespace myext
