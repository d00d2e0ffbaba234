#include "c10d/work.h"

#include <ATen/record_function.h>

#include <array>
#include <set>

#include "c10d/errors.h"
#include "c10d/interpreter.h"
#include "runtime/handles.h"

namespace myext {
namespace {

using c10::ivalue::Future;

c10d::OpType type_of(Kind kind) {
  using enum c10d::OpType;
  constexpr std::array<c10d::OpType, kKinds> kTypes{
      UNKNOWN, ALLREDUCE, REDUCE,  BROADCAST, ALLGATHER, REDUCE_SCATTER,    ALLTOALL,
      GATHER,  SCATTER,   BARRIER, SEND,      RECV,      _ALLREDUCE_SPARSE, UNKNOWN};
  return kTypes[static_cast<size_t>(kind)];
}

// The same names as gloo's profiler events. Null unless a profiler wants one.
const char* profiler_title(const Signature& signature, const std::string& backend_name) {
  // Unlike at::hasCallbacks, this takes no lock.
  if (!at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE)) return nullptr;
  const bool any_source = signature.kind == Kind::kRecv && signature.root == kNoRank;
  // The profiler may keep the pointer.
  static std::mutex mutex;
  static auto* const titles = new std::set<std::string>;
  const std::scoped_lock lock(mutex);
  return titles->insert(backend_name + ":" + (any_source ? "recvAnySource" : name_of(signature.kind)))
      .first->c_str();
}

struct AlreadyDone final : Completion {
  AlreadyDone() { complete(nullptr); }
  void wait(std::optional<Duration> /*timeout*/) override {}
};

// Has no owner, so that sharing it costs nothing.
CompletionPtr already_done() {
  static auto* const instance = new AlreadyDone;
  return {CompletionPtr(), instance};
}

}  // namespace

Work::Work(int rank, std::span<const Op> ops, const std::string& backend_name)
    : Work(rank, ops, profiler_title(ops.front().signature, backend_name)) {}

Work::Work(int rank, std::span<const Op> ops, const char* profiler_title)
    : c10d::Work(rank, type_of(ops.front().signature.kind), profiler_title,
                 profiler_title != nullptr ? std::optional(ops.front().inputs()) : std::nullopt),
      device_(ops.front().device),
      results_(ops.front().results()),
      profiled_(profiler_title != nullptr) {
  for (const Op& op : ops.subspan(1)) std::ranges::move(op.results(), std::back_inserter(results_));
}

void Work::attach(CompletionPtr completion) {
  completion_ = completion ? std::move(completion) : already_done();
  if (!device_.is_cpu()) on_stream_ = dynamic_cast<StreamCompletion*>(completion_.get());
  if (!profiled_) return;
  if (on_stream_ != nullptr) return end_profiler_event();
  completion_->observe([self = c10::intrusive_ptr<Work>::reclaim_copy(this)] { self->end_profiler_event(); });
}

void Work::release_resources() {
  results_.clear();
  completion_.reset();
  future_.reset();
  recordFunctionEndCallback_ = nullptr;
}

bool Work::is_settled() const { return on_stream_ != nullptr || completion_->done(); }

bool Work::needs_no_wait() const {
  return on_stream_ == nullptr && completion_->done() && !completion_->error();
}

void Work::end_profiler_event() {
  if (profiled_) std::call_once(profiler_event_ended_, [this] { finish(); });
}

c10::intrusive_ptr<Future> Work::future_if_any() const {
  const std::scoped_lock lock(mutex_);
  return future_;
}

// The future is completed last. So whoever sees one of the two complete sees both.
bool Work::isCompleted() {
  const auto future = future_if_any();
  return future ? future->completed() : completion_->done();
}

std::exception_ptr Work::exception() const { return translated(completion_->error()); }

int Work::sourceRank() const {
  TORCH_CHECK(opType_ == c10d::OpType::RECV, "myext: only a recv has a source rank");
  return completion_->source();
}

bool Work::wait(std::chrono::milliseconds timeout) {
  refuse_if_forked(process_);
  Interpreter::instance->admit_caller();
  const auto future = future_if_any();
  if (on_stream_ != nullptr || !(future ? future->completed() : completion_->done())) {
    Interpreter::instance->without_gil([&] {
      translating_errors(
          [&] { completion_->wait(timeout > Duration::zero() ? std::optional(timeout) : std::nullopt); });
      if (future) future->wait();
    });
  }
  end_profiler_event();
  if (const std::exception_ptr error = exception()) std::rethrow_exception(error);
  c10d::Work::synchronize();
  return true;
}

void Work::synchronize() {
  if (on_stream_ != nullptr) wait(kNoTimeout);
  c10d::Work::synchronize();
}

std::vector<at::Tensor> Work::result() {
  TORCH_CHECK(is_settled(), "myext: result() needs a completed operation: call wait() first");
  if (const std::exception_ptr error = exception()) std::rethrow_exception(error);
  return results_;
}

c10::intrusive_ptr<Future> Work::getFuture() {
  refuse_if_forked(process_);
  if (on_stream_ != nullptr) return on_stream_->future();
  std::unique_lock lock(mutex_);
  if (future_) return future_;
  const auto devices = device_.is_cpu() ? std::vector<c10::Device>{} : std::vector{device_};
  const auto future = future_ = c10::make_intrusive<Future>(c10::ListType::ofTensors(), devices);
  lock.unlock();
  completion_->observe([future, devices, results = results_, completion = completion_.get()] {
    // A helper thread would otherwise make a context on GPU 0.
    const c10::OptionalDeviceGuard on_device(devices.empty() ? std::nullopt : std::optional(devices.front()));
    if (const std::exception_ptr error = completion->error()) return future->setError(translated(error));
    future->markCompleted(results);
  });
  completion_->hurry();
  return future;
}

bool JointWork::isCompleted() {
  return std::ranges::all_of(works_, [](const auto& work) { return work->isCompleted(); });
}

bool JointWork::wait(std::chrono::milliseconds timeout) {
  for (const auto& work : works_) work->wait(timeout);
  return true;
}

std::vector<at::Tensor> JointWork::result() {
  std::vector<at::Tensor> results;
  for (const auto& work : works_) std::ranges::move(work->result(), std::back_inserter(results));
  return results;
}

c10::intrusive_ptr<Future> JointWork::getFuture() {
  struct Countdown {
    std::vector<c10::intrusive_ptr<Future>> parts;
    c10::intrusive_ptr<Future> joint;
    std::atomic<size_t> left;

    void count() {
      if (--left != 0) return;
      std::vector<at::Tensor> tensors;
      for (const auto& part : std::exchange(parts, {})) {
        if (part->hasError()) return joint->setError(part->exception_ptr());
        part->wait();  // Orders the stream on which the joint future is completed.
        std::ranges::move(part->value().toTensorVector(), std::back_inserter(tensors));
      }
      complete_on_current_streams(*joint, std::move(tensors));
    }
  };
  std::vector<c10::intrusive_ptr<Future>> parts;
  std::vector<c10::Device> devices;
  for (const auto& work : works_) {
    std::ranges::copy(parts.emplace_back(work->getFuture())->devices(), std::back_inserter(devices));
  }
  const auto joint = c10::make_intrusive<Future>(c10::ListType::ofTensors(), std::move(devices));
  if (parts.empty()) joint->markCompleted(std::vector<at::Tensor>{});
  const auto countdown = std::make_shared<Countdown>(parts, joint, parts.size());
  for (const auto& part : parts) part->addCallback([countdown](Future&) { countdown->count(); });
  return joint;
}

}  // namespace myext
