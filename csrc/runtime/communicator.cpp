#include "runtime/communicator.h"

#include <thread>

#include "runtime/handles.h"
#include "runtime/monitor.h"

namespace myext {
namespace {

// Up to this size, handing a call to the worker and back takes longer than the call itself.
constexpr size_t kBriefBytes = 512 * kKiB;

void throw_if_failed(const Outcome& outcome) {
  if (outcome.error) std::rethrow_exception(outcome.interrupt ? outcome.interrupt : outcome.error);
}

double read_factor(const at::Tensor& factor) {
  const auto value = factor.item<double>();
  return std::isnan(value) ? std::numeric_limits<double>::quiet_NaN() : value;  // As `Lowering` has it.
}

void wait_and_throw(Completion& completion) {
  completion.wait(std::nullopt);
  throw_if_failed({completion.error(), nullptr});
}

}  // namespace

std::shared_ptr<Communicator> Communicator::create(GroupResources resources, std::string gpu_route,
                                                   Duration timeout, InterruptChecks interrupts) {
  auto communicator =
      std::make_shared<Communicator>(std::move(resources), std::move(gpu_route), timeout, interrupts);
  communicator->router_.host().messages().set_owner(communicator);
  communicator->queue_.set_owner(communicator);
  enlist(communicator);
  if (communicator->topology().name() == "default") Callback::restart_counts();
  return communicator;
}

Communicator::Communicator(GroupResources resources, std::string gpu_route, Duration timeout,
                           InterruptChecks interrupts)
    : control_(*resources.control),
      load_(resources.load),
      checks_(resources.checks),
      interrupts_(interrupts),
      router_(std::move(resources), std::move(gpu_route), timeout_),
      polls_(router_.host().polls()) {
  timeout_ = timeout;
}

void Communicator::set_timeout(Duration timeout) {
  timeout_ = timeout;
  for (Transport* gpu : router_.gpu_transports()) gpu->set_timeout(timeout);
}

bool Communicator::has_left(int rank) {
  router_.host().probe(rank);
  return control_.liveness.status(rank).gone();
}

void Communicator::abort(const std::string& what) { failure().record(abandonment(topology(), what)); }

void Communicator::watch(WatchSettings settings) {
  history_.keep_at_least(settings.flight_records);
  Monitor::of_this_process().add(watched_.emplace(std::move(settings), control_, history_,
                                                  router_.host().messages().protocol(), demand_, timeout_));
}

void Communicator::unwatch() {
  if (watched_) Monitor::of_this_process().remove(*watched_);
}

std::string Communicator::dump_flight_record(std::string path) {
  TORCH_INTERNAL_ASSERT(watched_);
  return Monitor::of_this_process().dump(*watched_, std::move(path));
}

// Returns the history's ticket.
uint64_t Communicator::record(const Op& op, uint64_t sequence) {
  History::Sizes sizes;
  for (const Part& part : op.parts) {
    const uint64_t inputs = part.in.total();
    const uint64_t outputs = part.out.total();
    sizes.inputs += inputs;
    sizes.outputs += outputs;
    sizes.bytes += std::max(inputs, outputs) * part.any_tensor().element_size();
  }
  return history_.open(op.signature, sequence, sizes);
}

void Communicator::admit() {
  if (CallbackScheduler* scheduler = CallbackScheduler::current()) scheduler->run_postponed();
  failure().check();
}

void Communicator::refuse_capture(const Op& op) {
  if (!op.signature.on_gpu || !router_.device_api().is_capturing(op.device)) return;
  throw Failure(
      Cause::kAborted,
      c10::str("myext: ", name_of(op.signature.kind),
               " cannot be captured in a CUDA graph, because the host takes part. Capture needs one "
               "GPU per rank (the NCCL route), and one collective before it begins."));
}

CompletionPtr Communicator::collective(Op&& op) {
  admit();
  op.signature.threaded = calling_threads_.note_call() ? 1 : 0;
  if (router_.for_collective(op) == nullptr) {
    refuse_capture(op);
    choose_gpu_route(op.device);
  }
  Launcher* const launcher = router_.for_collective(op)->launcher();
  if (launcher == nullptr) {
    refuse_capture(op);
    if (op.factor.defined()) op.signature.factor = read_factor(op.factor);
    return enqueue(std::move(op));
  }
  const bool capturing = router_.device_api().is_capturing(op.device);
  return launch({&op, 1}, *launcher, capturing, compare_launched(op),
                [&] { return launcher->launch_collective(op, capturing); });
}

// It takes the call's place in the queue. If the ranks disagree the group fails, which aborts the call.
CompletionPtr Communicator::compare_launched(const Op& op) {
  if (checks_ == Checks::kHost) return nullptr;
  Op outline = op.outline();
  outline.blocking = checks_ == Checks::kAll;
  if (!outline.timeout) outline.timeout = timeout();  // That of now, as NCCL takes it.
  CompletionPtr verdict = enqueue(std::move(outline));
  if (!verdict) return nullptr;
  ++comparisons_;
  verdict->observe([this] { --comparisons_; });
  return verdict;
}

bool Communicator::launches_message(const Op& op, bool batched) {
  admit();
  Launcher* const launcher = router_.for_message(op).launcher();
  return launcher != nullptr && launcher->accepts_message(op, batched);
}

CompletionPtr Communicator::launch_messages(std::span<Op> ops, bool batched) {
  Launcher& launcher = *router_.for_message(ops.front()).launcher();
  const bool capturing = router_.device_api().is_capturing(ops.front().device);
  return launch(ops, launcher, capturing, nullptr,
                [&] { return launcher.launch_messages(ops, batched, capturing); });
}

template <class Start>
CompletionPtr Communicator::launch(std::span<Op> ops, const Launcher& launcher, bool capturing,
                                   CompletionPtr verdict, const Start& start) {
  for (const Op& op : ops) history_.close(record(op, 0), History::State::kDelegated);
  LaunchPtr launched;
  try {
    launched = start();
  } catch (const std::exception&) {
    fail_and_throw(ops.front().signature.kind);
  }
  if (!launched) return nullptr;
  using enum StreamCompletion::HostWaits;
  const auto host_waits = capturing ? kNever : launcher.waits_block() ? kAlways : kWithTimeout;
  auto completion = std::make_shared<StreamCompletion>(*this, ops.front(), std::move(launched),
                                                       std::move(verdict), host_waits);
  if (!ops.front().blocking) return completion;
  wait_and_throw(*completion);
  return nullptr;
}

CompletionPtr Communicator::post_message(Op&& op) {
  refuse_capture(op);
  control_.progress.note(op.signature);
  auto completion = std::make_shared<MessageCompletion>(*this, op);
  completion->post(router_.for_message(op), op);
  return completion;
}

void Communicator::choose_gpu_route(c10::Device device) {
  enqueue({.signature = {.kind = Kind::kGpuSetup}, .device = device, .blocking = true});
}

void Communicator::connect_gpu(c10::Device device) {
  if (router_.gpu() != nullptr) return;
  router_.bind_device();
  choose_gpu_route(device);
}

void Communicator::await_gpu() {
  try {
    const WaitPolicy waiting = policy(std::nullopt, true);
    if (poll_device(waiting, [&] { return comparisons_ == 0 && !backlog().collectives; })) return;
    failure().record(
        control_.detector.time_out(waiting.timeout, control_.progress.last_delegated().signature));
  } catch (const Failure&) {
    return;
  }
}

// A wait that does not poll cannot run Python's signal handlers, so then the worker runs everything.
CompletionPtr Communicator::enqueue(Op&& op) {
  const bool blocking = op.blocking;
  const bool on_caller = blocking && polls_;
  const auto run_here = [&](const Provenance& provenance) {
    const BlockedThreads::Stay blocked(demand_.callers);
    throw_if_failed(execute(op, provenance, true, nullptr));
  };
  if (on_caller && queue_.try_run(run_here)) return nullptr;
  const bool brief = polls_ && op.device.is_cpu() && op.bytes() <= kBriefBytes;
  const Queue::Start on_worker = brief ? Queue::Start::kSoon : Queue::Start::kNow;
  auto job = std::make_shared<CollectiveJob>(*this, std::move(op));
  queue_.push(job, on_caller ? Queue::Start::kNever : on_worker);
  if (!blocking) return job;
  wait_and_throw(*job);
  return nullptr;
}

WaitPolicy Communicator::policy(std::optional<Duration> timeout, bool on_caller) const {
  const Spin spin = load_.crowded() ? Spin::crowded() : on_caller ? Spin::foreground() : Spin::background();
  return {timeout.value_or(timeout_), polls_ ? spin : Spin::none(),
          on_caller ? interrupts_.on_caller : interrupts_.on_helper, on_caller};
}

Outcome Communicator::execute(Op& op, const Provenance& provenance, bool on_caller,
                              const Event* inputs_ready) {
  if (failure().happened()) return {std::make_exception_ptr(failure().get()), nullptr};
  op.signature.origin = provenance.origin(latest_caller_);
  const uint64_t sequence = control_.progress.enter(op.signature);
  const uint64_t ticket =
      op.details ? History::kNoTicket : record(op, sequence);  // Its launch has the record.
  try {
    std::optional<StreamFork> aside;
    if (inputs_ready != nullptr) aside.emplace(job_stream_.on(op.device), *inputs_ready);
    dispatch(op, policy(op.timeout, on_caller));
    if (aside) synchronize_current_stream(op.device);
  } catch (const std::exception&) {
    history_.close(ticket, History::State::kFailed);
    return fail_with_current_exception(op.signature.kind);
  }
  control_.progress.finish();
  history_.close(ticket, History::State::kDone);
  return {};
}

void Communicator::dispatch(Op& op, const WaitPolicy& policy) {
  if (op.signature.kind == Kind::kGpuSetup) return router_.choose_gpu_route(op, policy);
  // Users of NCCL rely on a barrier to wait for the group's GPU work.
  if (Transport* gpu = router_.gpu(); gpu != nullptr && op.signature.kind == Kind::kBarrier) {
    if (!poll_device(policy, [&] { return !gpu->backlog().collectives; })) {
      throw control_.detector.time_out_collective(policy.timeout);
    }
  }
  router_.for_collective(op)->run(op, policy);
}

// Polls, so that a dead peer or Ctrl-C still ends the wait.
bool Communicator::poll_device(const WaitPolicy& policy, const std::function<bool()>& done) {
  const Clock::time_point start = Clock::now();
  while (true) {
    // In this order, because aborting the work also ends it.
    const bool ended = done() && std::ranges::none_of(router_.gpu_transports(), &Transport::troubled);
    failure().check();
    if (ended || policy.expired(start)) return ended;
    std::this_thread::sleep_for(since(start) < kTick ? 20us : 5ms);
  }
}

Outcome Communicator::fail_with_current_exception(Kind kind) {
  try {
    throw;
  } catch (const std::exception& error) {
    const auto* const interrupt = dynamic_cast<const Interrupted*>(&error);
    return {std::make_exception_ptr(failure().record(failure_from(error, topology(), kind))),
            interrupt != nullptr && interrupt->raised ? std::current_exception() : nullptr};
  }
}

void Communicator::fail_and_throw(Kind kind) {
  const Outcome outcome = fail_with_current_exception(kind);
  std::rethrow_exception(outcome.interrupt ? outcome.interrupt : outcome.error);
}

}  // namespace myext
