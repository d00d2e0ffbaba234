#pragma once

#include <atomic>
#include <functional>

#include "common/bytes.h"
#include "common/envelope.h"

namespace myext::p2p {

// What messages need of the network. No call blocks, and `done` runs later, with no lock held.
class RemoteChannel {
 public:
  using Done = std::function<void(bool succeeded)>;
  static constexpr size_t kMaxPayload = 32 * kKiB;

  struct Bulk {
    int peer;
    uint64_t id;
    Bytes data;
    std::atomic<size_t>& moved;  // Grows until `done` runs.
  };

  virtual ~RemoteChannel() = default;
  // Copies `payload`. Envelopes to one peer arrive in order.
  virtual void post(int peer, const Envelope& envelope, Bytes payload, Done done) = 0;
  virtual void send_bulk(const Bulk& bulk, Done done) = 0;
  virtual void receive_bulk(const Bulk& bulk, Done done) = 0;
  // If the peer is gone, `Liveness` soon knows.
  virtual void probe(int peer) = 0;
  // Lets the network work on this thread, which holds no lock. Returns whether anything has moved.
  virtual bool poll() = 0;
  // This thread is about to sleep.
  virtual void stand_by() = 0;
};

}  // namespace myext::p2p
