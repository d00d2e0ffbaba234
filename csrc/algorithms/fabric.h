#pragma once

#include <memory>

#include "common/bytes.h"
#include "control/wait.h"

namespace myext::algorithms {

// What collectives need of the network between hosts.
class Fabric {
 public:
  // Transfers that are waited for together. Both sides must post them in the same order. A send flows best
  // right after the receive from the same peer.
  class Batch {
   public:
    virtual ~Batch() = default;
    virtual void send(int peer, Bytes data) = 0;
    virtual void receive(int peer, Bytes data) = 0;
    virtual void wait(const WaitPolicy& policy) = 0;
  };

  // Transfers pair up only within a channel.
  enum class Channel : uint8_t { kData, kComparison };

  virtual ~Fabric() = default;
  virtual std::unique_ptr<Batch> begin_batch(Channel channel) = 0;
};

}  // namespace myext::algorithms
