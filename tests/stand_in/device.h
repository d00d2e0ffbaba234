#pragma once

#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "memory.h"
#include "streams.h"

namespace stand_in {

// Devices, streams and events, as c10's device-generic API asks for them.
class GuardImpl final : public c10::impl::DeviceGuardImplInterface {
 public:
  c10::DeviceType type() const override { return kType; }
  c10::DeviceIndex deviceCount() const noexcept override { return kDevices; }
  c10::Device getDevice() const override { return {kType, current_device}; }
  void setDevice(c10::Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(c10::Device device) const noexcept override {
    if (device.has_index()) current_device = device.index();
  }
  c10::Device exchangeDevice(c10::Device device) const override {
    const c10::Device before = getDevice();
    setDevice(device);
    return before;
  }
  void synchronizeDevice(c10::DeviceIndex device) const override {
    for (Queue& queue : queues_of(device)) queue.await(queue.pushed());
  }

  c10::Stream getStream(c10::Device device) const override { return current_stream(device); }
  c10::Stream getDefaultStream(c10::Device device) const override { return stream_of(device, 0); }
  c10::Stream getStreamFromGlobalPool(c10::Device device, bool high_priority) const override {
    return pool_stream(device, high_priority);
  }
  c10::Stream getNewStream(c10::Device device, int priority) const override {
    return pool_stream(device, priority < 0);
  }
  c10::Stream exchangeStream(c10::Stream stream) const override {
    return stream_of(stream.device(), std::exchange(current_streams.at(stream.device_index()), stream.id()));
  }
  bool queryStream(const c10::Stream& stream) const override { return Event(stream).query(); }
  void synchronizeStream(const c10::Stream& stream) const override { Event(stream).synchronize(); }
  // NOLINTNEXTLINE(*-override): older versions of torch do not have it.
  bool isStreamCapturing(const c10::Stream& /*stream*/) const { return capturing; }
  void recordDataPtrOnStream(const c10::DataPtr& memory, const c10::Stream& stream) const override {
    CachingAllocator::instance().record_stream(memory, stream);
  }

  void record(void** event, const c10::Stream& stream, c10::DeviceIndex device,
              c10::EventFlag /*flag*/) const override {
    TORCH_CHECK(device == -1 || device == stream.device_index(), "an event cannot change its device");
    destroyEvent(std::exchange(*event, new Event(stream)), device);
  }
  void block(void* event, const c10::Stream& stream) const override { as_event(event)->block(stream); }
  bool queryEvent(void* event) const override { return as_event(event)->query(); }
  void synchronizeEvent(void* event) const override { as_event(event)->synchronize(); }
  void destroyEvent(void* event, c10::DeviceIndex /*device*/) const noexcept override {
    delete as_event(event);
  }

 private:
  static Event* as_event(void* event) { return static_cast<Event*>(event); }
};

class Hooks final : public at::PrivateUse1HooksInterface {
 public:
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(c10::DeviceIndex /*device*/) const override { return true; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &PinnedAllocator::instance(); }
  void resizePrivateUse1Bytes(const c10::Storage& storage, size_t bytes) const override {
    resize_storage(storage, bytes);
  }
};

inline void register_device() {
  c10::impl::registerDeviceGuard(kType, new GuardImpl);
  c10::SetAllocator(kType, &CachingAllocator::instance());
  at::RegisterPrivateUse1HooksInterface(new Hooks);
}

}  // namespace stand_in
