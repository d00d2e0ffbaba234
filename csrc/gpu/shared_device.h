#pragma once

#include <memory>

#include "cpu/slots.h"
#include "gpu/platform.h"
#include "gpu/streams.h"
#include "op/op.h"
#include "shm/message.h"

namespace myext::gpu {

// The engine for ranks that share one GPU: the host's collectives, on slots in device memory.
//
// Ranks wait for their own stream and then meet in host memory. No stream ever waits for a peer, so a dead
// peer cannot leave one stuck.
class SharedDevice final : public cpu::Slots {
 public:
  // Every rank calls this together. Null on all of them if any cannot share device memory.
  static std::unique_ptr<SharedDevice> create(shm::Rounds& rounds, const Roster& roster, c10::Device device,
                                              Platform& platform, Council& council);

  // Makes room for a call whose signatures have been compared. False on every rank if there is none at all.
  bool reserve(const Signature& tally, Council& council);
  // Enqueues the call on the current stream.
  void run(Op& op, const double* factors);

  shm::Courier& courier() { return *courier_; }
  bool idle() const { return last_use_.passed(); }
  // Waits for the work enqueued so far.
  void finish() const;
  // Seat 0 should come last, or torch keeps the memory until it next looks for some to free.
  void release();
  size_t bytes() const { return mail_.nbytes() + (memory_.defined() ? memory_.nbytes() : 0); }

  void fold(const cpu::Fold& job) override;

 private:
  SharedDevice(shm::Rounds& rounds, const Roster& roster, c10::Device device, Platform& platform)
      : Slots(rounds, roster.seat(), roster.seats()), device_(device), platform_(platform) {}

  at::Tensor share(size_t bytes, Council& council);
  void copy_in(std::byte* to, const std::byte* from, size_t bytes) override {
    copy_memory(to, from, bytes, device_);
  }
  void copy_out(std::byte* to, const std::byte* from, size_t bytes) override { copy_in(to, from, bytes); }
  void flush() override { finish_current_stream(device_); }

  c10::Device device_;
  Platform& platform_;
  at::Tensor mail_;
  std::unique_ptr<shm::Courier> courier_;
  at::Tensor memory_;
  size_t limit_ = 0;  // Of a slot; lowered when the device runs out of memory.
  StreamMark last_use_;
  StepBuilder steps_;
};

}  // namespace myext::gpu
