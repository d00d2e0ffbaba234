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

#include "core/dtype.h"

// c10's device-generic stream API, which serves CUDA and ROCm alike. On the CPU, which stands in for a GPU in
// tests, everything here does nothing.
namespace myext::gpu {

inline c10::Stream current_stream(c10::Device device) {
  return c10::impl::VirtualGuardImpl(device.type()).getStream(device);
}

inline std::optional<c10::Stream> pool_stream(c10::Device device) {
  if (device.is_cpu()) return std::nullopt;
  return c10::impl::VirtualGuardImpl(device.type()).getStreamFromGlobalPool(device, /*isHighPriority=*/true);
}

// A stream for each device, taken on first need and kept: the pool is small and handed out in turn, and the
// allocator caches memory for each stream apart.
class SideStream {
 public:
  std::optional<c10::Stream> on(c10::Device device) {
    if (device.is_cpu()) return std::nullopt;
    const std::scoped_lock lock(mutex_);
    std::optional<c10::Stream>& stream = streams_[device.index()];
    if (!stream) stream = pool_stream(device);
    return stream;
  }

 private:
  std::mutex mutex_;
  std::map<c10::DeviceIndex, std::optional<c10::Stream>> streams_;
};

// Makes a GPU current on a helper thread, which would otherwise create a context on GPU 0.
class OnDevice {
 public:
  explicit OnDevice(c10::Device device) {
    if (!device.is_cpu()) guard_.reset_device(device);
  }

 private:
  c10::OptionalDeviceGuard guard_;
};

inline void finish_current_stream(c10::Device device) {
  if (!device.is_cpu()) current_stream(device).synchronize();
}

// Keeps the caching allocator from reusing the tensor's memory before the current stream is done with it.
inline void lend_to_current_stream(const at::Tensor& tensor) {
  if (!tensor.is_cpu()) tensor.record_stream(current_stream(tensor.device()));
}

// A point in a stream's work; until `set`, one that has long passed.
class StreamMark {
 public:
  void set(c10::Device device) {
    if (device.is_cpu()) return;
    if (!event_ || event_->device_index() != device.index()) event_.emplace(device.type());
    event_->record(current_stream(device));
  }
  void hold_current_stream(c10::Device device) const {
    if (event_) event_->block(current_stream(device));
  }
  bool passed() const { return !event_ || event_->query(); }

 private:
  std::optional<c10::Event> event_;
};

// Within its scope `stream` is current, and starts after `start`: by default, after the work enqueued so far.
class Fork {
 public:
  explicit Fork(std::optional<c10::Stream> stream) : Fork(stream, marked(stream)) {}
  Fork(std::optional<c10::Stream> stream, const StreamMark& start) : guard_(stream) {
    if (stream) start.hold_current_stream(stream->device());
  }

 private:
  static StreamMark marked(std::optional<c10::Stream> stream) {
    StreamMark mark;
    if (stream) mark.set(stream->device());
    return mark;
  }

  c10::OptionalStreamGuard guard_;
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

}  // namespace myext::gpu
