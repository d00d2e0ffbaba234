#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <limits>
#include <memory>
#include <optional>

#include "common/bytes.h"
#include "common/signature.h"
#include "control/blocked_threads.h"
#include "control/wait.h"
#include "p2p/bounce_buffer.h"

namespace myext::p2p {

// The lowest tags are myext's own, for what goes with the messages that users send through NCCL with tag 0.
inline constexpr int kAnnouncementTag = std::numeric_limits<int>::min();
inline constexpr int kSenderHelloTag = kAnnouncementTag + 1;
inline constexpr int kReceiverHelloTag = kAnnouncementTag + 2;
inline constexpr int kDetourTag = kAnnouncementTag + 3;
constexpr bool is_reserved(int tag) { return tag <= kDetourTag; }
constexpr int users_tag(int tag) { return is_reserved(tag) ? 0 : tag; }

// One send or recv. The signature's root is the peer.
struct Message {
  // It has ended once `data` is no longer in use. Reporting that is running `on_end`.
  enum class State : uint8_t { kOpen, kEnded, kReporting, kReported };

  Signature signature;
  int tag = 0;
  Bytes data;
  BounceBuffer* device_buffer = nullptr;  // Set if `data` is device memory.
  // Runs once, with no lock held.
  std::function<void(const Message&, std::exception_ptr)> on_end;

  // The rest belongs to the progress engine.
  std::atomic<State> state{State::kOpen};
  int peer = kNoRank;   // The actual sender, once an any-source recv is matched.
  uint64_t serial = 0;  // Counts this rank's posts.
  uint64_t id = 0;      // The sender's serial.
  std::atomic<size_t> moved{0};
  std::atomic<bool> met{false};  // The peer has come for it, or is not needed.
  bool on_wire = false;          // The network holds `data`, and only it can end the message.
  std::optional<Duration> deadline;
  bool waited_for = false;  // A thread has slept on it.
  BlockedThreads sleepers;
  std::exception_ptr error;

  bool sending() const { return signature.kind == Kind::kSend; }
  bool reported() const { return state == State::kReported; }
};

using MessagePtr = std::shared_ptr<Message>;

}  // namespace myext::p2p
