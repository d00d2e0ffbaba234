#pragma once

#include "op/memory_hold.h"
#include "runtime/communicator.h"

// The three kinds of Completion that a Communicator returns. Closing it completes the first two.
namespace myext {

template <class Base>
class Handle : public Base {
 public:
  void abort() final {
    if (const auto communicator = owner_.lock(); communicator && !this->done()) {
      communicator->abort("aborted an operation");
    }
  }

 protected:
  explicit Handle(Communicator& communicator) : owner_(communicator.weak_from_this()) {}

  const std::weak_ptr<Communicator> owner_;
};

// A collective in the queue. When it is complete its data is too, so any stream may use it.
class CollectiveJob final : public Handle<Job> {
 public:
  CollectiveJob(Communicator& communicator, Op&& op);

  void wait(std::optional<Duration> timeout) override;
  void hurry() override;

 private:
  Outcome run(const Provenance& provenance, bool on_caller) override;
  void before_completion() override { hold_.release(); }
  void after_completion() override { op_.parts.clear(); }

  Communicator& communicator_;  // Only for `run`, which its queue calls.
  const Kind kind_;
  Op op_;
  MemoryHold hold_;
  std::optional<Event> inputs_ready_;
};

// A send or a recv in the progress engine. When it is complete its data is too.
class MessageCompletion final : public Handle<Completion>,
                                public std::enable_shared_from_this<MessageCompletion> {
 public:
  MessageCompletion(Communicator& communicator, Op& op) : Handle(communicator), hold_(op) {}
  void post(Transport& transport, Op& op);

  void wait(std::optional<Duration> timeout) override;
  void hurry() override;
  int source() const override { return done() ? message_->peer : message_->signature.root; }

 private:
  MemoryHold hold_;
  p2p::MessagePtr message_;
};

// A call that is enqueued on streams. Waiting for it orders the current stream.
class StreamCompletion final : public Handle<Completion> {
 public:
  enum class HostWaits : uint8_t { kNever, kWithTimeout, kAlways };

  StreamCompletion(Communicator& communicator, const Op& op, LaunchPtr launch, CompletionPtr verdict,
                   HostWaits host_waits)
      : Handle(communicator),
        signature_(op.signature),
        timeout_(op.timeout),
        final_failure_(communicator.final_failure_),
        launch_(std::move(launch)),
        verdict_(std::move(verdict)),
        host_waits_(host_waits) {}

  bool done() const override { return launch_->done() && (!verdict_ || verdict_->done()); }
  void wait(std::optional<Duration> timeout) override;
  int source() const override { return signature_.root; }
  // Complete once the call is enqueued: it stands for a point in a stream.
  c10::intrusive_ptr<c10::ivalue::Future> future() const { return launch_->future(); }

 private:
  const Signature signature_;
  const std::optional<Duration> timeout_;
  const std::shared_ptr<const std::optional<Failure>> final_failure_;
  const LaunchPtr launch_;
  const CompletionPtr verdict_;  // The comparison with the other ranks' calls, if there is one.
  const HostWaits host_waits_;
};

}  // namespace myext
