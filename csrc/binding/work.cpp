#include "binding/work.h"

#include <ATen/record_function.h>

#include <array>

#include "binding/interpreter.h"

namespace myext {
namespace {

c10d::OpType type_of(Kind kind) {
  using enum c10d::OpType;
  constexpr std::array<c10d::OpType, kKinds> kTypes{
      UNKNOWN, ALLREDUCE, REDUCE,  BROADCAST, ALLGATHER, REDUCE_SCATTER,    ALLTOALL,
      GATHER,  SCATTER,   BARRIER, SEND,      RECV,      _ALLREDUCE_SPARSE, UNKNOWN};
  return kTypes[static_cast<size_t>(kind)];
}

// The same names as gloo's profiler events, after the prefix.
const char* profiler_title(const Signature& signature) {
  static const auto titles = [] {
    std::array<std::string, kKinds> all;
    for (size_t kind = 0; kind < kKinds; ++kind)
      all[kind] = std::string("myext:") + name_of(static_cast<Kind>(kind));
    return all;
  }();
  if (!is_profiled()) return nullptr;
  if (signature.kind == Kind::kRecv && signature.root == kNoRank) return "myext:recvAnySource";
  return titles[static_cast<size_t>(signature.kind)].c_str();
}

}  // namespace

// Unlike at::hasCallbacks, this takes no lock.
bool is_profiled() { return at::getStepCallbacksUnlessEmpty(at::RecordScope::USER_SCOPE).has_value(); }

std::exception_ptr as_backend_error(const Failure& failure) {
  return std::make_exception_ptr(c10::DistBackendError({__func__, __FILE__, __LINE__}, failure.what()));
}

void refuse_if_forked(const os::ForkDetector& process) {
  TORCH_CHECK_WITH(DistBackendError, !process.forked(),
                   "myext: a process group cannot be used from a forked child, such as a DataLoader worker. "
                   "Communicate in the process that made the group.");
}

Work::Work(int rank, const Op& op)
    : c10d::Work(rank, type_of(op.signature.kind), profiler_title(op.signature),
                 is_profiled() ? std::optional(op.inputs()) : std::nullopt),
      device_(op.device),
      results_(op.results()) {}

void Work::mark(c10::ivalue::Future& future, const std::exception_ptr& error) {
  if (error) {
    future.setError(error);
  } else {
    future.markCompleted(results_);
  }
}

// With a future, its first callback finishes the work. So whoever sees one of the two complete sees both.
void Work::complete(const std::exception_ptr& error) {
  std::unique_lock lock(mutex_);
  ending_ = true;
  error_ = error;
  const auto future = future_;
  lock.unlock();
  if (future) {
    mark(*future, error);
  } else {
    finish(error);
  }
}

c10::intrusive_ptr<c10::ivalue::Future> Work::getFuture() {
  refuse_if_forked(process_);
  const std::scoped_lock lock(mutex_);
  if (!future_) {
    future_ = c10::make_intrusive<c10::ivalue::Future>(
        c10::ListType::ofTensors(), device_.is_cpu() ? std::vector<c10::Device>{} : std::vector{device_});
    if (ending_) {
      mark(*future_, error_);
    } else {
      future_->addCallback([this](c10::ivalue::Future&) { finish(error_); }, /*uses_future=*/false);
    }
  }
  return future_;
}

bool Work::sleep_until_complete(Duration limit) {
  std::unique_lock lock(mutex_);
  return cv_.wait_for(lock, limit, [this] { return completed_; });
}

bool Work::wait(std::chrono::milliseconds timeout) {
  refuse_if_forked(process_);
  interpreter::admit_caller();
  if (!isCompleted()) {
    const interpreter::WithoutGil without_gil;
    drive(timeout > Duration::zero() ? std::optional(timeout) : std::nullopt);
  }
  return c10d::Work::wait(kNoTimeout);
}

std::vector<at::Tensor> Work::result() {
  std::unique_lock lock(mutex_);
  TORCH_CHECK(ending_, "myext: result() needs a completed operation: call wait() first");
  if (error_) std::rethrow_exception(error_);
  return results_;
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

c10::intrusive_ptr<c10::ivalue::Future> JointWork::getFuture() {
  using c10::ivalue::Future;
  const auto type = c10::ListType::ofTensors();
  if (works_.empty()) {
    auto done = c10::make_intrusive<Future>(type);
    done->markCompleted(std::vector<at::Tensor>{});
    return done;
  }
  auto joint = works_.front()->getFuture();
  for (const auto& work : std::span(works_).subspan(1)) {
    const auto append = [type, next = work->getFuture()](Future& earlier) {
      const auto concatenate = [tensors = earlier.value().toTensorVector()](Future& later) {
        std::vector<at::Tensor> all = tensors;
        std::ranges::move(later.value().toTensorVector(), std::back_inserter(all));
        return c10::IValue(all);
      };
      return next->then(concatenate, type);
    };
    joint = joint->thenAsync(append, type);
  }
  return joint;
}

}  // namespace myext
