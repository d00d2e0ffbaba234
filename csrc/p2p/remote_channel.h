#pragma once

#include <functional>

#include "common/bytes.h"
#include "common/envelope.h"

namespace myext::p2p {

// What messages need of the network. No call blocks, and `done` runs later on another thread.
class RemoteChannel {
 public:
  using Done = std::function<void(bool succeeded)>;
  static constexpr size_t kMaxPayload = 32 * kKiB;

  virtual ~RemoteChannel() = default;
  // Copies `payload`. Envelopes to one peer arrive in order.
  virtual void post(int peer, const Envelope& envelope, Bytes payload, Done done) = 0;
  virtual void send_bulk(int peer, uint64_t id, Bytes data, Done done) = 0;
  virtual void receive_bulk(int peer, uint64_t id, Bytes data, Done done) = 0;
  // If the peer is gone, `Liveness` soon knows.
  virtual void probe(int peer) = 0;
};

}  // namespace myext::p2p
