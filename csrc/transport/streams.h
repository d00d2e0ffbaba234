#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>
#include <optional>

#include "common/dtype.h"

// Streams and events through c10's DeviceGuardImplInterface, which serves CUDA and ROCm alike. None of this
// is for the CPU.
namespace myext {

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

inline c10::Stream pool_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

inline void synchronize_current_stream(c10::Device device) { current_stream(device).synchronize(); }

// Keeps the caching allocator from reusing the tensor's memory before the current stream is done with it.
// Tensor::record_stream would crash on a lazily conjugated or negated tensor.
inline void record_current_stream(const at::Tensor& tensor) {
  c10::impl::VirtualGuardImpl(tensor.device().type())
      .recordDataPtrOnStream(tensor.storage().data_ptr(), current_stream(tensor.device()));
}

// A stream for each device, taken on first need and kept: the pool is small and handed out in turn, and the
// allocator caches memory for each stream apart.
class SideStream {
 public:
  c10::Stream on(c10::Device device) {
    const std::scoped_lock lock(mutex_);
    const auto found = streams_.find(device.index());
    return (found != streams_.end() ? found : streams_.emplace(device.index(), pool_stream(device)).first)
        ->second;
  }

 private:
  std::mutex mutex_;
  std::map<c10::DeviceIndex, c10::Stream> streams_;
};

// A point in a stream's work; until it is recorded, one that has long passed.
class Event {
 public:
  // Both act on the device's current stream.
  void record(c10::Device device) {
    if (!event_ || event_->device_index() != device.index()) event_.emplace(device.type());
    event_->record(current_stream(device));
  }
  void block(c10::Device device) const {
    if (event_) event_->block(current_stream(device));
  }
  bool query() const { return !event_ || event_->query(); }

 private:
  std::optional<c10::Event> event_;
};

// Within its scope `stream` is current, and starts after `start`: by default, after the work enqueued so far.
class StreamFork {
 public:
  explicit StreamFork(c10::Stream stream) : StreamFork(stream, recorded(stream.device())) {}
  StreamFork(c10::Stream stream, const Event& start) : guard_(stream) { start.block(stream.device()); }

 private:
  static Event recorded(c10::Device device) {
    Event event;
    event.record(device);
    return event;
  }

  c10::StreamGuard guard_;
};

inline at::Tensor view_memory(const std::byte* data, size_t bytes, DType dtype, c10::Device device) {
  const auto count = static_cast<int64_t>(bytes / c10::elementSize(dtype));
  // Naming the device saves asking the driver about the pointer.
  return at::from_blob(
      const_cast<std::byte*>(data), {count}, [](void*) {}, at::TensorOptions(dtype).device(device), device);
}

inline void copy_memory(std::byte* to, const std::byte* from, size_t bytes, c10::Device device) {
  view_memory(to, bytes, at::kByte, device).copy_(view_memory(from, bytes, at::kByte, device));
}

}  // namespace myext
