#include "transport/nccl/stream_launch.h"

namespace myext {

bool Lease::ended() const {
  return std::ranges::all_of(marks, [](const Mark& mark) { return mark.event.query(); });
}

void Lease::release() {
  if (!released_.exchange(true)) memory.clear();
}

void Lane::add(std::shared_ptr<Lease> lease) {
  sweep();
  const std::scoped_lock lock(mutex_);
  leases_.push_back(std::move(lease));
}

bool Lane::idle() {
  const std::scoped_lock lock(mutex_);
  return leases_.empty() || leases_.back()->ended();
}

void Lane::sweep() {
  std::vector<std::shared_ptr<Lease>> over;
  std::unique_lock lock(mutex_);
  // The last one stays while it runs, for `idle`.
  while (!leases_.empty() &&
         ((leases_.size() > 1 && leases_.front()->released()) || leases_.front()->ended())) {
    over.push_back(std::move(leases_.front()));
    leases_.pop_front();
  }
  lock.unlock();
  for (const auto& lease : over) lease->release();  // It may take the GIL.
}

StreamLaunch::StreamLaunch(std::span<const Op> ops, c10::Device nccl_device, bool capturing)
    : capturing_(capturing) {
  std::vector<c10::Device> devices{nccl_device};
  for (const Op& op : ops) {
    if (std::ranges::count(devices, op.device) == 0) devices.push_back(op.device);
    std::ranges::move(op.results(), std::back_inserter(results_));
    if (op.factor.defined()) lease_->memory.push_back(op.factor.storage());
    for (const Part& part : op.parts) {
      for (const at::Tensor& tensor : part.in.tensors) lease_->memory.push_back(tensor.storage());
      for (const at::Tensor& tensor : part.out.tensors) lease_->memory.push_back(tensor.storage());
    }
  }
  for (const c10::Device device : devices) {
    lease_->marks.push_back({current_stream(device), {}});
    lease_->marks.back().event.record(device);
  }
  future_ = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors(), std::move(devices));
}

void StreamLaunch::on_lane(Lane& lane, size_t first, const std::function<void()>& body) const {
  if (first == lease_->marks.size()) return body();
  const Lease::Mark& mark = lease_->marks[first];
  const StreamFork aside(lane.stream(mark.caller.device()), mark.event);
  on_lane(lane, first + 1, body);
}

void StreamLaunch::enqueue(Lane& lane, const std::function<void()>& body) {
  on_lane(lane, 0, [&] {
    body();
    for (Lease::Mark& mark : lease_->marks) mark.event.record(mark.caller.device());
    if (capturing_) {  // A captured event cannot be queried, so the lane could never end the lease.
      std::ranges::for_each(lease_->memory, record_current_stream);
      lease_->release();
    } else {
      lane.add(lease_);
    }
    enqueued_ = true;
    complete_on_current_streams(*future_, std::exchange(results_, {}));
  });
}

void StreamLaunch::end(const std::exception_ptr& error) {
  error_ = error;
  lease_->release();
  enqueued_ = true;
  const c10::DeviceGuard on_device(future_->devices().front());
  if (!error) return future_->markCompleted(std::exchange(results_, {}));
  try {
    std::rethrow_exception(error);
  } catch (const std::exception& cause) {
    future_->setError(
        std::make_exception_ptr(c10::DistBackendError({__func__, __FILE__, __LINE__}, cause.what())));
  }
}

bool StreamLaunch::done() {
  if (!enqueued_ || !lease_->ended()) return false;
  lease_->release();
  return std::ranges::all_of(announcements_, &p2p::Message::reported);
}

void StreamLaunch::order_current_stream() {
  if (error_) std::rethrow_exception(error_);
  bool on_callers_streams = true;
  for (const Lease::Mark& mark : lease_->marks) {
    mark.event.block(mark.caller.device());
    if (current_stream(mark.caller.device()) != mark.caller) on_callers_streams = false;
  }
  // Freed memory serves the stream that it came from, which another stream's wait does not hold back.
  if (on_callers_streams) lease_->release();
}

}  // namespace myext
