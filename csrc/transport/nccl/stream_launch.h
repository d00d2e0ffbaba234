#pragma once

#include <deque>
#include <functional>
#include <mutex>
#include <span>

#include "transport/streams.h"
#include "transport/transport.h"

namespace myext {

// Keeps the caching allocator from reusing a call's memory, by holding it. recordStream would free it only
// once the device has caught up with the host, which raises the peak.
class Lease {
 public:
  // On each device that the call touches: the caller's stream, and where the call starts and later ends.
  struct Mark {
    c10::Stream caller;
    Event event;
  };

  bool ended() const;
  bool released() const { return released_; }
  void release();

  c10::SmallVector<Mark, 1> marks;
  std::vector<c10::Storage> memory;

 private:
  std::atomic<bool> released_{false};
};

// A side stream, and the leases of the calls on it. Thread-safe.
class Lane {
 public:
  c10::Stream stream(c10::Device device) { return stream_.on(device); }
  void add(std::shared_ptr<Lease> lease);
  bool idle();
  // Frees what the calls that nobody has waited for are done with.
  void sweep();

 private:
  SideStream stream_;
  std::mutex mutex_;
  std::deque<std::shared_ptr<Lease>> leases_;
};

// A call that comes after the work that the caller's streams have when this is made. Any thread may enqueue
// it, or end it.
class StreamLaunch final : public Launch {
 public:
  StreamLaunch(std::span<const Op> ops, c10::Device nccl_device, bool capturing);

  // Runs `body` with the lane's streams current.
  void enqueue(Lane& lane, const std::function<void()>& body);
  // For a call that the host does instead, and ends with `end`.
  void start_on_host(Lane& lane, const std::function<void()>& body) const { on_lane(lane, 0, body); }
  // Without a stream: its data is in place, or never will be.
  void end(const std::exception_ptr& error = nullptr);
  // It is not done before this has been matched. Call it before the launch is enqueued.
  void require(p2p::MessagePtr announcement) { announcements_.push_back(std::move(announcement)); }
  const std::shared_ptr<Lease>& lease() const { return lease_; }

  bool enqueued() override { return enqueued_; }
  bool done() override;
  void order_current_stream() override;
  c10::intrusive_ptr<c10::ivalue::Future> future() override { return future_; }

 private:
  // With the lane's streams current on the devices of the marks from `first` on.
  void on_lane(Lane& lane, size_t first, const std::function<void()>& body) const;

  const bool capturing_;
  const std::shared_ptr<Lease> lease_ = std::make_shared<Lease>();
  std::vector<at::Tensor> results_;
  c10::intrusive_ptr<c10::ivalue::Future> future_;
  std::vector<p2p::MessagePtr> announcements_;
  std::exception_ptr error_;
  std::atomic<bool> enqueued_{false};
};

}  // namespace myext
