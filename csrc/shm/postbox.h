#pragma once

#include <deque>
#include <list>
#include <map>
#include <mutex>
#include <vector>

#include "shm/health.h"
#include "shm/message.h"

namespace myext::shm {

// The send/recv protocol: matches messages by peer and tag, in order, and moves them without ever blocking.
//
// A message that fits a cell travels whole. A larger one is offered, and streamed once a recv has accepted
// it, so that it is never buffered and never holds up messages with other tags. Thread-safe.
class Postbox {
 public:
  struct Ending {
    MessagePtr message;
    std::exception_ptr error;
  };

  explicit Postbox(Health& health);
  void connect(FarMail* far_mail) { far_mail_ = far_mail; }

  void post(const MessagePtr& message);
  // An envelope from another host.
  void deliver(int peer, const Envelope& envelope, Bytes payload);
  // Moves what can be moved, and hands over the messages that have ended. Returns whether anything happened.
  bool advance(std::vector<Ending>& endings);

  // Ends with `error` those open messages that the network is not using.
  void cancel(const std::exception_ptr& error, bool sends_too);
  std::vector<MessagePtr> open_messages() const;
  // Whether the message is open and only its peer can move it on.
  bool is_stalled(const Message& message) const;
  bool idle() const;

  // Rung whenever `advance` may have something to do.
  Doorbell& bell() const { return bell_of(roster_.seat()); }

 private:
  struct Outgoing {
    Envelope::Type type;
    MessagePtr message;
  };
  struct Early {
    int peer;
    Envelope envelope;
    std::vector<std::byte> payload;
  };
  struct Neighbour {
    uint64_t filled = 0;
    uint64_t freed = 0;  // The last value read from the ring's `taken`.
    uint64_t taken = 0;
    std::deque<Outgoing> outbox;
  };
  using Key = std::pair<int, uint64_t>;  // The peer, and the sender's id for the message.

  Doorbell& bell_of(int seat) const { return health_.layout().seat(seat).mail_bell; }
  Courier& courier_of(const Message& message);
  void enqueue(Envelope::Type type, const MessagePtr& message);
  bool flush(int seat);
  bool drain(int seat);
  void receive(int peer, const Envelope& envelope, const std::byte* payload, uint64_t cell);
  void match(const MessagePtr& message, int peer, const Envelope& envelope, const std::byte* payload);
  FarMail::Done ending_on_wire(const MessagePtr& message);
  MessagePtr known(std::map<Key, MessagePtr>& messages, int peer, uint64_t id);
  void end(const MessagePtr& message, std::exception_ptr error = nullptr);
  [[noreturn]] void corrupt(int peer);

  Health& health_;
  const Roster& roster_;
  Courier host_courier_;
  FarMail* far_mail_ = nullptr;

  mutable std::mutex mutex_;
  uint64_t next_id_ = 0;
  std::vector<Neighbour> neighbours_;
  std::map<const Message*, MessagePtr> open_;
  std::list<MessagePtr> unmatched_;
  std::list<Early> early_;
  std::map<Key, MessagePtr> offered_;
  std::map<Key, MessagePtr> accepted_;
  std::vector<Ending> endings_;
};

}  // namespace myext::shm
