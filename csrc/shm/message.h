#pragma once

#include <atomic>
#include <exception>
#include <functional>
#include <memory>

#include "core/bytes.h"
#include "core/clock.h"
#include "core/signature.h"
#include "shm/layout.h"
#include "shm/stores.h"

namespace myext::shm {

// Memory through which messages pass between the seats of a host: one buffer for each cell of each ring.
class Courier {
 public:
  Courier(Bytes memory, int seats)
      : memory_(memory),
        seats_(seats),
        cell_bytes_(round_down_to_line(memory.size() / (seats_ * seats_ * kCellsPerRing))) {}
  virtual ~Courier() = default;

  size_t cell_bytes() const { return cell_bytes_; }
  std::byte* cell(int from, int to, uint64_t number) const {
    return memory_.data() + ((to * seats_ + from) * kCellsPerRing + number % kCellsPerRing) * cell_bytes_;
  }
  // Both return when the bytes have arrived.
  virtual void fill(std::byte* cell, Bytes from) {
    stores_.store(from.size(), [&](bool uncached) { copy(cell, from.data(), from.size(), uncached); });
  }
  virtual void empty(const std::byte* cell, Bytes to) { copy(to.data(), cell, to.size(), false); }

 private:
  Bytes memory_;
  size_t seats_;
  size_t cell_bytes_;
  StoreChooser stores_;
};

// One send or recv. The signature's root is the peer.
struct Message {
  Signature signature;
  int tag = 0;
  Bytes data;
  Courier* device_courier = nullptr;  // Set if `data` is device memory.
  // Runs once, with no lock held, when `data` is no longer in use.
  std::function<void(const Message&, std::exception_ptr)> on_end;

  // From then on `patience` applies, although no thread of ours may be waiting for the message.
  std::atomic<Clock::time_point> wanted_since{Clock::time_point::max()};
  Patience patience;

  // The rest belongs to the mailbox.
  int peer = kNoRank;  // The actual sender, once an any-source recv is matched.
  uint64_t id = 0;
  std::atomic<size_t> moved{0};
  std::atomic<bool> ended{false};
  bool on_wire = false;  // The network holds `data`, and only it can end the message.

  bool sending() const { return signature.kind == Kind::kSend; }
};

using MessagePtr = std::shared_ptr<Message>;

// What the mailbox needs of the network. No call blocks, and `done` runs later on another thread.
class FarMail {
 public:
  using Done = std::function<void(bool succeeded)>;
  static constexpr size_t kMaxPayload = 32 * kKiB;

  virtual ~FarMail() = default;
  // Copies `payload`. Envelopes to one peer arrive in order.
  virtual void post(int peer, const Envelope& envelope, Bytes payload, Done done) = 0;
  virtual void send_bulk(int peer, uint64_t id, Bytes data, Done done) = 0;
  virtual void receive_bulk(int peer, uint64_t id, Bytes data, Done done) = 0;
  // If the peer is gone, `Health` soon knows.
  virtual void probe(int peer) = 0;
};

}  // namespace myext::shm
