#pragma once

#include <deque>
#include <map>
#include <mutex>
#include <optional>
#include <set>
#include <vector>

#include "control/first_failure.h"
#include "p2p/message.h"
#include "p2p/remote_channel.h"
#include "p2p/tag_matcher.h"

namespace myext::p2p {

// The eager and rendezvous protocols: moves messages without ever blocking. Thread-safe.
//
// A message that fits a cell is eager. A larger one is streamed once its recv has answered the RTS with a
// CTS, so that it is never buffered and never holds up messages with other tags.
class Protocol {
 public:
  // The clock of a message that somebody counts on, although no thread of ours may be waiting for it.
  struct Timer {
    Signature signature;
    Clock::time_point start;
    WaitPolicy policy;
  };

  struct OpenMessage {
    Signature signature;
    int tag;
    uint64_t serial;
    size_t moved;
    bool on_wire;
    bool waited_for;
    bool has_timer;
    BlockedThread blocked;
  };

  Protocol(const Topology& topology, const Layout& layout, FirstFailure& failure);
  void connect(RemoteChannel* remote) { remote_ = remote; }

  void post(const MessagePtr& message);
  // An envelope from another host.
  void deliver(int peer, const Envelope& envelope, Bytes payload);
  // Moves what can be moved. Returns whether anything has.
  bool advance();
  // Ends with `error` those open messages that the network is not using.
  void cancel(const std::exception_ptr& error, bool sends_too);

  bool has_ended() const { return has_ended_; }
  // Null if there is none.
  MessagePtr take_ended(bool newest);
  // Drops from the front those that their callers have reported.
  void discard_reported();

  // Does nothing for a message that has ended or has a timer.
  void start_timer(Message& message, const WaitPolicy& policy);
  // The next to run out. If its message has moved, that timer starts anew instead.
  std::optional<Timer> first_timer();

  // The peers of the open messages; kNoRank stands for any-source recvs.
  std::vector<int> awaited_peers() const;
  // An open message that only this peer can move on.
  std::optional<Signature> stalled_on(int peer) const;
  bool idle() const;
  // From now on `sample` has it.
  void note_waited_for(Message& message);
  // Some of the open messages: the oldest of each peer, the next to time out, and those that are waited for.
  std::vector<OpenMessage> sample() const;

  // Rung whenever `advance` may have something to do.
  Doorbell& bell() const { return bell_of(topology_.local_rank()); }

 private:
  struct Outgoing {
    Envelope::Type type;
    MessagePtr message;
  };
  // This rank's ends of the two rings that it shares with a local rank.
  struct Endpoint {
    uint64_t filled = 0;
    uint64_t freed = 0;  // The last value read from the ring's `taken`.
    uint64_t taken = 0;
    std::deque<Outgoing> outbox;
  };
  struct TimedMessage {
    Timer timer;
    Message* message;
    size_t moved;  // At the timer's start.
  };
  using Key = std::pair<int, uint64_t>;  // The peer, and a serial.

  Doorbell& bell_of(int local_rank) const { return layout_.rank(local_rank).message_bell; }
  BounceBuffer& buffer_of(const Message& message);
  void enqueue(Envelope::Type type, const MessagePtr& message);
  bool flush(int local_rank);
  bool drain(int local_rank);
  void receive(int peer, const Envelope& envelope, const std::byte* payload, uint64_t cell);
  void match(const MessagePtr& message, int peer, const Envelope& envelope, const std::byte* payload);
  RemoteChannel::Done ending_on_wire(const MessagePtr& message);
  MessagePtr known(std::map<Key, MessagePtr>& messages, int peer, uint64_t id);
  void add_timer(Message& message, const WaitPolicy& policy);
  void end(const MessagePtr& message, std::exception_ptr error = nullptr);
  [[noreturn]] void corrupt(int peer);

  const Topology& topology_;
  const Layout layout_;
  FirstFailure& failure_;
  BounceBuffer host_buffer_;
  RemoteChannel* remote_ = nullptr;

  mutable std::mutex mutex_;
  uint64_t posts_ = 0;
  std::vector<Endpoint> endpoints_;
  TagMatcher matcher_;
  std::map<Key, MessagePtr> open_;
  std::map<Key, MessagePtr> awaiting_cts_;
  std::map<Key, MessagePtr> awaiting_data_;
  std::map<std::pair<Duration, uint64_t>, TimedMessage> timers_;  // By deadline and serial.
  std::set<Key> waited_for_;
  std::deque<MessagePtr> ended_;
  std::atomic<bool> has_ended_{false};
};

}  // namespace myext::p2p
