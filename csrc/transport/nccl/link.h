#pragma once

#include <deque>
#include <future>

#include "op/memory_hold.h"
#include "os/service.h"
#include "transport/nccl/nccl_messages.h"

namespace myext {

// The messages from one rank to another, on an NCCL of those two. It needs no other rank, and nothing in the
// opposite direction waits behind it. Thread-safe.
//
// At its first message each end tells the other where its GPU is, and they connect if NCCL can serve them.
// A thread does that, so that isend and irecv never block. Messages are parked meanwhile.
class Link : public std::enable_shared_from_this<Link> {
 public:
  enum class State : uint8_t { kOpening, kOnNccl, kOnHost };
  // Whether NCCL is to serve two ranks.
  using Rule = bool (*)(const DeviceLocation&, const DeviceLocation&);

  Link(MessageContext& context, Kind kind, int peer, c10::Device device, bool group_is_on_nccl)
      : context_(context),
        first_call_{.kind = kind, .root = peer},
        device_(device),
        group_is_on_nccl_(group_is_on_nccl) {}
  // Call one of these two first. The second sends both ends through the host.
  void open(Rule rule);
  void decline();

  State state() const { return state_; }
  // Waits for the thread if it has only parked messages left to start. Returns whether the link is open.
  bool finishes_opening();
  LaunchPtr launch(Op& op, bool capturing);
  // A message that has yet to end, if there is one.
  std::optional<Signature> pending();
  bool awaits_receiver() const { return sends() && !answered_ && !stopping_; }
  void sweep() { lane_.sweep(); }
  // Null until it has connected.
  std::shared_ptr<NcclComm> comm();
  // Ends the parked messages.
  void stop();

 private:
  struct Parked {
    Parked(Op&& call, std::shared_ptr<StreamLaunch> launch)
        : op(std::move(call)), hold(op), launch(std::move(launch)) {}

    Op op;
    MemoryHold hold;
    std::shared_ptr<StreamLaunch> launch;
  };

  bool sends() const { return first_call_.kind == Kind::kSend; }
  int peer() const { return first_call_.root; }
  void say_hello(const DeviceLocation& own);
  std::shared_future<DeviceLocation> await_hello();
  void serve(const DeviceLocation& own, const std::shared_future<DeviceLocation>& theirs, Rule rule);
  void check() const;
  void connect();
  void start_parked(std::unique_lock<std::mutex>& lock);
  void start(const std::shared_ptr<Parked>& parked);
  void enqueue(Op& op, StreamLaunch& launch);

  MessageContext& context_;
  const Signature first_call_;
  const c10::Device device_;
  const bool group_is_on_nccl_;
  Lane lane_;
  std::atomic<State> state_{State::kOpening};
  std::atomic<bool> answered_{false};
  std::atomic<bool> stopping_{false};

  std::mutex mutex_;
  std::shared_ptr<NcclComm> comm_;
  std::exception_ptr error_;  // Why it could not be opened.
  std::deque<std::shared_ptr<Parked>> parked_;
  Signature last_call_;
  bool opened_ = false;
  std::thread::id starter_;  // The thread that is starting the parked messages.
  os::Service thread_;
};

}  // namespace myext
