#pragma once

#include <ATen/ops/from_blob.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <deque>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "streams.h"

namespace stand_in {

// CUDA's caching allocator: a freed block serves its own stream again at once, unless `record_stream` has
// named others that are still busy.
class CachingAllocator final : public c10::Allocator {
 public:
  static CachingAllocator& instance() {
    static auto* const allocator = new CachingAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override {
    const c10::Stream stream = current_stream();
    void* data = bytes == 0 ? nullptr : take(bytes, stream);
    return {data, data, &release, stream.device()};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    if (bytes != 0) queue_of(current_stream()).push([=] { std::memcpy(to, from, bytes); });
  }

  void record_stream(const c10::DataPtr& memory, c10::Stream stream) {
    if (!memory || memory.get_deleter() != &release) return;
    const std::scoped_lock lock(mutex_);
    Block& block = blocks_.at(memory.get());
    if (stream != block.stream) block.other_streams.insert(stream);
  }

 private:
  struct Block {
    c10::Stream stream;
    size_t bytes;
    std::unordered_set<c10::Stream> other_streams;
    std::vector<Event> last_uses;
  };

  std::deque<void*>& cache_for(size_t bytes, c10::Stream stream) {
    return cache_[stream][std::bit_ceil(bytes)];
  }

  void* take(size_t bytes, c10::Stream stream) {
    const std::scoped_lock lock(mutex_);
    std::deque<void*>& cache = cache_for(bytes, stream);
    const auto cached = std::ranges::find_if(
        cache, [this](void* data) { return std::ranges::all_of(blocks_.at(data).last_uses, &Event::query); });
    void* data = cached != cache.end() ? *cached : c10::alloc_cpu(std::bit_ceil(bytes));
    std::erase(cache, data);
    blocks_.insert_or_assign(data, Block{stream, bytes});
    return data;
  }

  static void release(void* data) {
    CachingAllocator& self = instance();
    const std::scoped_lock lock(self.mutex_);
    Block& block = self.blocks_.at(data);
    for (const c10::Stream stream : block.other_streams) block.last_uses.emplace_back(stream);
    self.cache_for(block.bytes, block.stream).push_front(data);
  }

  std::mutex mutex_;
  std::unordered_map<void*, Block> blocks_;
  std::unordered_map<c10::Stream, std::unordered_map<size_t, std::deque<void*>>> cache_;
};

// Ordinary memory, told apart only by its allocator.
class PinnedAllocator final : public c10::Allocator {
 public:
  static PinnedAllocator& instance() {
    static auto* const allocator = new PinnedAllocator;
    return *allocator;
  }

  c10::DataPtr allocate(size_t bytes) override { return c10::GetCPUAllocator()->allocate(bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override {
    default_copy_data(to, from, bytes);
  }
};

enum class Access : uint8_t { kRead, kWrite };

// What a kernel gets of a tensor: a CPU view that does not keep the memory alive.
inline at::Tensor host_view(const at::Tensor& tensor, Access access) {
  const void* data = access == Access::kWrite ? tensor.mutable_data_ptr() : tensor.const_data_ptr();
  at::Tensor view = at::from_blob(const_cast<void*>(data), tensor.sizes(), tensor.strides(), tensor.dtype());
  view._set_conj(tensor.is_conj());
  view._set_neg(tensor.is_neg());
  return view;
}

// The bytes of a CPU tensor, such as a shared mapping, as memory of the device.
inline at::Tensor device_view(const at::Tensor& bytes, c10::Device device) {
  const auto keep_alive = [storage = bytes.storage()](void*) {};
  return at::from_blob(bytes.data_ptr(), bytes.sizes(), keep_alive, bytes.options().device(device), device);
}

inline void resize_storage(const c10::Storage& storage, size_t bytes) {
  const c10::DeviceGuard guard(storage.device());
  c10::DataPtr memory = CachingAllocator::instance().allocate(bytes);
  CachingAllocator::instance().copy_data(memory.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(memory));
  storage.set_nbytes(bytes);
}

}  // namespace stand_in
