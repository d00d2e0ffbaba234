// The part of Group that serves send and recv.

#include "binding/group.h"
#include "binding/interpreter.h"

namespace myext {

class Group::MessageWork final : public Work {
 public:
  MessageWork(Group& group, const Op& op, shm::MessagePtr message)
      : Work(group.roster().rank(), op), group_(group.weak_from_this()), message_(std::move(message)) {}

  int sourceRank() const override {
    TORCH_CHECK(!message_->sending(), "myext: only a recv has a source rank");
    const std::scoped_lock lock(mutex_);
    return completed_ ? message_->peer : message_->signature.root;
  }

  void abort() override {
    if (const auto group = group_.lock(); group && !isCompleted()) group->abort("aborted an operation");
  }

  // A message may be posted long before it is wanted, so its timeout starts when somebody asks for it.
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto never = Clock::time_point::max();
    message_->wanted_since.compare_exchange_strong(never, Clock::now());
    return Work::getFuture();
  }

 private:
  void drive(std::optional<Duration> timeout) override {
    if (const auto group = group_.lock()) group->await(*message_, timeout);
  }

  std::weak_ptr<Group> group_;
  shm::MessagePtr message_;
};

// NCCL has neither tags nor any-source, so it gets only the plain messages.
bool Group::delegates(Op& op, int tag) {
  admit(op);
  if (!op.signature.on_gpu || router().route_for_message() != gpu::Route::kNccl || tag != 0) return false;
  TORCH_CHECK_VALUE(
      op.signature.root != kNoRank,
      "myext: recv: with one GPU per rank, messages with tag 0 go through NCCL, which cannot receive "
      "from any source. Name the source, or use another tag on both sides.");
  return true;
}

c10::intrusive_ptr<c10d::Work> Group::message(Op&& op, int tag) {
  const auto message = std::make_shared<shm::Message>();
  message->signature = op.signature;
  message->tag = tag;
  message->patience = patience(std::nullopt, false);
  c10::Device device = c10::kCPU;
  if (op.signature.on_gpu) {
    refuse_capture(op);
    if (router().route_for_message() == gpu::Route::kShared) {
      device = router().device();
      message->device_courier = &router().shared()->courier();
    }
  }
  auto work = c10::make_intrusive<MessageWork>(*this, op, message);
  hold_memory(op);
  Staging staging(op, device, Aliasing::kSameStart, roster().rank());
  // Another thread may move the data, and knows nothing of this stream.
  gpu::finish_current_stream(op.device);
  gpu::finish_current_stream(device);
  const at::Tensor tensor = op.parts.front().any_tensor();
  const void* data = message->sending() ? tensor.const_data_ptr() : tensor.mutable_data_ptr();
  message->data = {static_cast<std::byte*>(const_cast<void*>(data)), tensor.nbytes()};

  const uint64_t ticket = history_.open(op.signature, 0, op.bytes());
  message->on_end = [this, work, tensor, ticket, staging = std::move(staging), device = op.device](
                        const shm::Message& ended, std::exception_ptr error) {
    const gpu::OnDevice on_device(device);
    try {
      if (error) std::rethrow_exception(error);
      const c10::OptionalStreamGuard aside(message_stream_.on(device));
      staging.write_back();
      gpu::finish_current_stream(device);
    } catch (const Failure& failure) {
      error = as_backend_error(failure);
    } catch (const std::exception&) {
      error = fail_with_current_exception(ended.signature.kind).error;
    }
    history_.close(ticket, error ? History::State::kFailed : History::State::kDone);
    work->complete(error);
  };
  try {
    mailbox_.post(message);
  } catch (const std::exception&) {
    std::exchange(message->on_end, nullptr)(*message, std::current_exception());
  }
  return work;
}

void Group::await(const shm::Message& message, std::optional<Duration> timeout) {
  try {
    mailbox_.wait(message, patience(timeout, true));
  } catch (const std::exception&) {
    fail_with_current_exception(message.signature.kind);
    mailbox_.wait(message, {.timeout = timeout_});  // Its tensor is not to be written after we have thrown.
    throw;
  }
}

}  // namespace myext
