#pragma once

#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "common/bytes.h"
#include "common/topology.h"
#include "control/wait.h"
#include "os/sockets.h"

namespace myext {

// A library that moves bytes between hosts. It knows nothing of calls, timeouts or failures. Thread-safe.
class NetworkEngine {
 public:
  // Runs once and with no lock held, never within the call that it was passed to.
  using Done = std::function<void(bool succeeded)>;
  static constexpr size_t kMaxNoticeBytes = 49 * kKiB;

  enum class Way : uint8_t { kSend, kReceive };
  // Those of one peer and tag pair up in order. A receive may be larger than its send.
  struct Request {
    Way way;
    int peer;
    int tag;  // Not negative.
    Bytes data;
    // Of a send: its sender also waits for data from this peer, and so cannot get far ahead of it.
    bool two_way = false;
  };

  // If it has not succeeded, it must be kept, with its memory, until the engine is cut.
  class Transfer {
   public:
    virtual ~Transfer() = default;
    // False if the connection broke or the engine was cut. An engine that polls calls `on_tick`, which may
    // throw; another one can only be cut.
    virtual bool wait(Spin spin, const std::function<void()>& on_tick) = 0;
  };

  // Its methods must not block.
  class Listener {
   public:
    virtual ~Listener() = default;
    virtual void on_notice(int peer, Bytes notice) = 0;
    // Notices that the peer sent before may still follow.
    virtual void on_connection_lost(int peer) = 0;
    // Only a cut can end a transfer of this lost peer, and give its memory back. It is said again and again.
    virtual void on_transfer_stuck(int peer) = 0;
    // A fault on this side. `what` is a predicate, such as "could not connect to".
    virtual void on_error(const std::string& what, int peer, const std::string& details) = 0;
  };

  virtual ~NetworkEngine() = default;

  virtual std::string name() const = 0;
  const std::vector<std::string>& devices() const { return devices_; }
  // Whether data moves on the threads that wait for it, rather than on the library's own.
  virtual bool polls() const = 0;
  // `listeners` are those of all ranks' engines.
  void close_on_fork(os::SocketAddresses listeners) { closed_on_fork_.emplace(std::move(listeners)); }

  virtual void start(const Topology& topology, Listener& listener) = 0;

  virtual std::shared_ptr<Transfer> begin(const Request& request) = 0;
  virtual void begin(const Request& request, Done done) = 0;
  // Notices need no receive. Those to one peer arrive in order. Nobody counts on one without `done`, so it
  // is dropped if no connection can be made.
  virtual void notify(int peer, std::vector<std::byte> notice, Done done) = 0;

  // Whether the peer would notice if this rank hung up.
  virtual bool is_connected(int peer) const = 0;
  // Whether the peer has ever been there at the other end of a connection.
  virtual bool has_answered(int peer) const = 0;
  // If the peer is gone, the listener soon knows.
  virtual void probe(int peer) = 0;
  // Call it a few times a second. It ends the transfers of lost peers.
  virtual void patrol() = 0;
  // Moves data on this thread, and returns whether any has moved.
  virtual bool poll() { return false; }
  // This thread polls no more for now.
  virtual void stand_by() {}

  // Waits until the peers have what was sent to them, for at most `limit`.
  virtual void flush(Duration limit) = 0;
  // Closes the connections, and ends all transfers, now and later. Their memory is then left alone.
  virtual void cut() = 0;
  // Cuts, and ends the threads. The listener is not called afterwards.
  virtual void stop() = 0;

 protected:
  std::vector<std::string> devices_;

 private:
  std::optional<os::ClosedOnFork> closed_on_fork_;
};

}  // namespace myext
