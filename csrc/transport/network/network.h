#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "algorithms/fabric.h"
#include "control/control_block.h"
#include "p2p/protocol.h"
#include "transport/network/completions.h"
#include "transport/network/wire.h"

namespace myext {

// This rank's dealings with the ranks on other hosts: it carries their data, and reports their failures and
// departures.
//
// Everything but bulk data is a notice, which a listener thread takes from any rank. A watchdog thread does
// for a wait inside Gloo what the wait loop does in shared memory.
class Network final : public algorithms::Fabric, public p2p::RemoteChannel {
 public:
  // `hosts_meet` says that every collective begins with a round of all hosts.
  Network(ControlBlock& control, p2p::Protocol& protocol, c10::intrusive_ptr<c10d::Backend> gloo,
          bool hosts_meet);
  ~Network() override { close(); }
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  // Call it once all that sends through this object knows of it.
  void start();

  std::unique_ptr<Batch> begin_batch() override;

  void announce(const Failure& failure);
  RankStatuses survey();

  void post(int peer, const Envelope& envelope, Bytes payload, Done done) override;
  void send_bulk(int peer, uint64_t id, Bytes data, Done done) override;
  void receive_bulk(int peer, uint64_t id, Bytes data, Done done) override;
  void probe(int peer) override;

  // Tells the other hosts that this process is about to end in good order.
  void announce_exit();
  void announce_departure();
  void close();

 private:
  class WireBatch;
  enum class Subject : uint8_t { kMessage, kProbe, kFailure, kQuery, kStatuses, kDeparture, kExit };
  struct Header {
    Subject subject;
    Cause cause{};
    uint32_t length = 0;
    Envelope envelope{};
  };
  struct Report {
    int rank;
    RankStatus status;
  };
  struct Blocked {
    Clock::time_point start;
    WaitPolicy policy;
  };

  void notify(int peer, Header header, std::span<const std::byte> payload, Done done = nullptr);
  void notify_all(Header header, std::span<const std::byte> payload);
  void track(Wire::Transfer transfer, Done done);
  void listen();
  void take_notices(int peer);
  void handle(int peer, const Header& header, Bytes payload);
  void watch();
  void report_local_departures();
  void probe_while_held_up();
  uint64_t entered_by_whole_host() const;
  void wait(const Wire::Transfer& transfer, const WaitPolicy& policy);
  void set_blocked(std::optional<Blocked> blocked);
  void note_lost(int peer);
  void flush_notices();
  void hang_up();

  const Topology& topology_;
  FirstFailure& failure_;
  const Progress& progress_;
  Liveness& liveness_;
  FaultDetector& detector_;
  p2p::Protocol& protocol_;
  const bool hosts_meet_;
  Wire wire_;
  Completions completions_{wire_};

  std::once_flag announced_;
  std::atomic<bool> exit_announced_{false};
  std::mutex survey_mutex_;
  std::mutex mutex_;
  std::condition_variable heard_;
  std::optional<Blocked> blocked_;
  std::map<int, std::vector<Report>> replies_;
  std::set<int> probed_;
  std::set<int> exiting_;

  // The watchdog's alone.
  std::set<int> reported_;
  uint64_t watched_sequence_ = 0;
  uint64_t probes_ = 0;

  os::Service listener_;
  std::list<os::Service> peer_listeners_;
  os::Ticker watchdog_;
};

}  // namespace myext
