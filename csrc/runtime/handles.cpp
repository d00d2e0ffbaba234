#include "runtime/handles.h"

#include <torch/csrc/autograd/graph_task.h>

namespace myext {

CollectiveJob::CollectiveJob(Communicator& communicator, Op&& op)
    : Handle(communicator),
      communicator_(communicator),
      kind_(op.signature.kind),
      op_(std::move(op)),
      hold_(op_) {
  if (!op_.device.is_cpu()) inputs_ready_.emplace().record(op_.device);
}

Outcome CollectiveJob::run(const Provenance& provenance, bool on_caller) {
  return communicator_.execute(op_, provenance, on_caller, inputs_ready_ ? &*inputs_ready_ : nullptr);
}

void CollectiveJob::hurry() {
  const auto communicator = owner_.lock();
  if (!communicator || done()) return;
  communicator->queue_.hurry();
  const bool in_backward = torch::autograd::get_current_graph_task_id() != -1;
  std::atomic<int>& futures =
      in_backward ? communicator->demand_.futures_of_backward : communicator->demand_.futures;
  ++futures;
  observe([&futures] { --futures; });
}

void CollectiveJob::wait(std::optional<Duration> timeout) {
  const auto communicator = owner_.lock();
  if (!communicator) return;
  const BlockedThreads::Stay blocked(communicator->demand_.callers);
  Queue& queue = communicator->queue_;
  // Only a thread that is not running the job can hold it to a deadline.
  const bool may_help = (communicator->polls_ && !timeout) || queue.has_turn();
  if (!may_help) queue.hurry();
  const Clock::time_point start = Clock::now();
  while (true) {
    if (may_help) queue.help(*this);
    if (sleep(timeout ? std::clamp(*timeout - since(start), Duration(1), kTick) : kTick)) return;
    try {
      communicator->interrupts_.on_caller(start);
    } catch (const std::exception&) {
      communicator->fail_with_current_exception(kind_);
      sleep(10 * kTick);  // Its tensors are not to be written after we have thrown.
      throw;
    }
    if (communicator->failure().happened()) {
      queue.abandon(std::make_exception_ptr(communicator->failure().get()));
    } else if (queue.time_in_callbacks() >= communicator->timeout()) {
      communicator->abort("was held up past the timeout by a future's callback");
    } else if (timeout && since(start) >= *timeout && !done()) {
      const Failure late = communicator->control_.detector.time_out_collective(*timeout);
      if (!done()) throw still_pending(late);
    }
  }
}

void MessageCompletion::post(Transport& transport, Op& op) {
  // The progress engine is the communicator's, and reports every message before it closes.
  Communicator& communicator = *owner_.lock();
  const uint64_t ticket = communicator.record(op, 0);
  const auto on_end = [self = shared_from_this(), &communicator, ticket](const p2p::Message& message,
                                                                         std::exception_ptr error) {
    try {
      if (error) std::rethrow_exception(error);
    } catch (const Failure&) {  // It has failed the group already, or concerns this message alone.
      error = std::current_exception();
    } catch (const std::exception&) {
      error = communicator.fail_with_current_exception(message.signature.kind).error;
    }
    const History::Match match{message.peer, message.sending() || message.met ? message.id + 1 : 0};
    communicator.history_.close(ticket, error ? History::State::kFailed : History::State::kDone, &match);
    self->hold_.release();
    self->complete(error);
  };
  try {
    message_ = transport.post(op, on_end);
  } catch (const std::exception&) {
    communicator.history_.close(ticket, History::State::kFailed);
    throw;
  }
}

// A message may be posted long before it is wanted, so its timeout starts when somebody asks for it.
void MessageCompletion::hurry() {
  if (const auto communicator = owner_.lock()) {
    communicator->router_.host().messages().protocol().start_timer(*message_,
                                                                   communicator->policy({}, false));
  }
}

void MessageCompletion::wait(std::optional<Duration> timeout) {
  const auto communicator = owner_.lock();
  if (!communicator) return;
  p2p::ProgressEngine& engine = communicator->router_.host().messages();
  const WaitPolicy policy = communicator->policy(timeout, true);
  // Once the group has failed. Its tensor is not to be written after we have returned.
  const auto await_end = [&] {
    while (!engine.wait(*message_, {.timeout = policy.timeout})) {
    }
  };
  try {
    if (engine.wait(*message_, policy) || done()) return;
  } catch (const std::exception&) {
    communicator->fail_with_current_exception(message_->signature.kind);
    await_end();
    throw;
  }
  const Failure late = communicator->control_.detector.time_out(policy.timeout, message_->signature);
  if (timeout) throw still_pending(late);
  communicator->failure().record(late);
  await_end();
}

void StreamCompletion::wait(std::optional<Duration> timeout) {
  const auto communicator = owner_.lock();
  if (!communicator) {
    if (*final_failure_) throw Failure(**final_failure_);  // An aborted call ends, but without its data.
    return launch_->order_current_stream();
  }
  const bool holds_host =
      host_waits_ == HostWaits::kAlways || (host_waits_ == HostWaits::kWithTimeout && timeout);
  const WaitPolicy policy = communicator->policy(timeout ? timeout : timeout_, true);
  if (holds_host && verdict_) verdict_->wait(timeout);
  try {
    communicator->failure().check();
    const auto ready = [&] { return holds_host ? done() : launch_->enqueued(); };
    if ((!holds_host && ready()) || communicator->poll_device(policy, ready))
      return launch_->order_current_stream();
  } catch (const std::exception&) {
    communicator->fail_and_throw(signature_.kind);
  }
  const Failure late = communicator->control_.detector.time_out(policy.timeout, signature_);
  throw timeout ? still_pending(late) : communicator->failure().record(late);
}

}  // namespace myext
