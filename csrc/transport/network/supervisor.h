#pragma once

#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "control/control_block.h"
#include "os/service.h"
#include "p2p/protocol.h"
#include "transport/network_engine.h"

namespace myext {

// Exchanges notices with the ranks on other hosts: envelopes, failures, departures, and how far each has
// come. A watchdog thread tells a lost connection's meaning, and hangs up when the group has failed.
class Supervisor final : private NetworkEngine::Listener {
 public:
  // `hosts_meet` says that every collective begins with a round of all hosts.
  Supervisor(ControlBlock& control, p2p::Protocol& protocol, NetworkEngine& engine, bool hosts_meet);
  ~Supervisor() override { close(); }
  Supervisor(const Supervisor&) = delete;
  Supervisor& operator=(const Supervisor&) = delete;

  // `on_patrol` runs on the watchdog, a few times a second.
  void start(std::function<void()> on_patrol);

  void post(int peer, const Envelope& envelope, Bytes payload, NetworkEngine::Done done);
  void probe(int peer);
  // Tells every host of this host's first failure.
  void announce(const Failure& failure);
  RankStatuses survey();
  // Call it when a transfer with the peer has failed. Returns once `Liveness` or the failure says why.
  void await_reason(int peer);
  // Data may be on its way for a while after its send has ended.
  void note_data_moved() { data_moved_at_.store(Clock::now(), std::memory_order_relaxed); }

  // Tells the other hosts that this process is about to end in good order.
  void announce_exit();
  void announce_departure();
  // Gets the last notices out, and cuts the engine.
  void hang_up();
  void close();

 private:
  enum class Subject : uint8_t { kMessage, kFailure, kQuery, kStatuses, kDeparture, kExit };
  struct Header {
    Subject subject;
    Cause cause{};
    uint16_t lost_count = 0;  // Of a failure, whose lost ranks precede its text.
    uint32_t length = 0;
    Envelope envelope{};
  };
  struct Report {
    int rank;
    RankStatus status;
  };
  // A connection that has broken for no known reason.
  struct Loss {
    Clock::time_point time;
    uint64_t finished;
  };

  void on_notice(int peer, Bytes notice) override;
  void on_connection_lost(int peer) override;
  void on_transfer_stuck(int peer) override;
  void on_error(const std::string& what, int peer, const std::string& details) override;

  void notify(int peer, Header header, std::span<const std::byte> payload,
              NetworkEngine::Done done = nullptr);
  void tell_of_failure(int peer, const Failure& failure);
  void tell_of_departure(Header header, std::span<const std::byte> payload, bool everybody = false);
  bool is_remote_and_here(int rank) const;
  void handle(int peer, const Header& header, Bytes payload);
  void flush();

  void note_running();
  void check_after_pause();
  void ask_for_statuses(std::unique_lock<std::mutex>& lock, bool leaders);

  void patrol();
  void take_losses_for_departures();
  void report_local_departures();
  void probe_while_held_up();
  uint64_t entered_by_whole_host() const;

  const Topology& topology_;
  FirstFailure& failure_;
  Progress& progress_;
  Liveness& liveness_;
  p2p::Protocol& protocol_;
  NetworkEngine& engine_;
  const std::atomic<Duration>& timeout_;
  const bool hosts_meet_;

  std::atomic<Clock::time_point> data_moved_at_{};
  std::atomic<Clock::time_point> ran_at_{Clock::now()};
  std::atomic<Duration> pause_{};  // One that the other hosts may not have waited out, until they are asked.
  std::atomic<bool> leaving_{false};
  std::atomic<bool> hung_up_{false};
  std::once_flag hanging_up_;
  std::mutex survey_mutex_;
  std::mutex mutex_;
  std::condition_variable heard_;
  std::map<int, std::vector<Report>> replies_;  // By the rank that sent them.
  std::map<int, Loss> losses_;
  std::set<int> exiting_;

  // The watchdog's alone.
  std::set<int> reported_;
  uint64_t watched_sequence_ = 0;
  uint64_t probes_ = 0;
  os::Ticker watchdog_;
};

}  // namespace myext
