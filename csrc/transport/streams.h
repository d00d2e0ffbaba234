#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>
#include <c10/core/impl/VirtualGuardImpl.h>

#include <map>
#include <mutex>
#include <optional>
#include <unordered_set>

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

// Keeps the caching allocator from reusing the memory before the current stream is done with it.
inline void record_current_stream(const c10::Storage& memory) {
  c10::impl::VirtualGuardImpl(memory.device_type())
      .recordDataPtrOnStream(memory.data_ptr(), current_stream(memory.device()));
}

// Whoever waits for the future comes after the current stream of each of its devices. A future only marks the
// devices on which its value has memory, and a call need not have any results.
inline void complete_on_current_streams(c10::ivalue::Future& future, std::vector<at::Tensor> results) {
  c10::SmallVector<c10::Storage, 1> anchors;
  std::vector<c10::ivalue::Future::WeakStorage> storages;
  for (const at::Tensor& tensor : results) {
    if (tensor.has_storage()) storages.push_back(tensor.storage().getWeakStorageImpl());
  }
  for (const c10::Device device : future.devices()) {
    anchors.emplace_back(c10::Storage::use_byte_size_t(), 0, c10::DataPtr(nullptr, device));
    storages.push_back(anchors.back().getWeakStorageImpl());
  }
  future.markCompleted(std::move(results), std::move(storages));
}

// A stream for each device, taken on first need and kept: the allocator caches memory for each stream apart.
// The pool is small and handed out in turn, so this passes over those that other SideStreams have: a recv
// that is pending on one would hold up the other.
class SideStream {
 public:
  SideStream() = default;
  ~SideStream() {
    if (streams_.empty()) return;
    const std::scoped_lock lock(taken().mutex);
    for (const auto& [index, stream] : streams_) taken().streams.erase(taken().streams.find(stream));
  }
  SideStream(const SideStream&) = delete;
  SideStream& operator=(const SideStream&) = delete;

  c10::Stream on(c10::Device device) {
    constexpr int kPoolSize = 32;
    const std::scoped_lock lock(taken().mutex);
    if (const auto found = streams_.find(device.index()); found != streams_.end()) return found->second;
    c10::Stream stream = pool_stream(device);
    for (int turn = 0; turn < kPoolSize && taken().streams.contains(stream); ++turn)
      stream = pool_stream(device);
    taken().streams.insert(stream);
    return streams_.emplace(device.index(), stream).first->second;
  }

 private:
  struct Taken {
    std::mutex mutex;
    std::unordered_multiset<c10::Stream> streams;
  };
  // Never destroyed, since groups may outlive statics.
  static Taken& taken() {
    static auto* const instance = new Taken;
    return *instance;
  }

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
