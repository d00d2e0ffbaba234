#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <optional>
#include <set>

#include "net/completions.h"
#include "net/wire.h"
#include "shm/health.h"
#include "shm/postbox.h"

namespace myext::net {

// This rank's dealings with the ranks on other hosts: it carries their mail, and keeps `Health` informed.
//
// Everything but bulk data is a notice, which a listener thread takes from any rank. A watchdog thread does
// for a wait inside Gloo what the wait loop does in shared memory.
class Network final : public shm::FarRanks, public shm::FarMail {
 public:
  // `hosts_meet` says that every collective begins with a round of all hosts.
  Network(shm::Health& health, shm::Postbox& postbox, c10::intrusive_ptr<c10d::Backend> gloo,
          bool hosts_meet);
  ~Network() override { close(); }
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  // Call it once `Health` and the mailbox know of this object.
  void start();

  // Transfers of one collective that are waited for together. Both sides must post them in the same order.
  class Batch {
   public:
    explicit Batch(Network& network) : network_(network) {}
    ~Batch();
    Batch(const Batch&) = delete;
    Batch& operator=(const Batch&) = delete;

    void send(int peer, Bytes data);
    void receive(int peer, Bytes data);
    void wait(const shm::Patience& patience);

   private:
    Network& network_;
    std::vector<Wire::Transfer> transfers_;
  };

  void announce(const Failure& failure) override;
  Standings survey() override;

  void post(int peer, const shm::Envelope& envelope, Bytes payload, Done done) override;
  void send_bulk(int peer, uint64_t id, Bytes data, Done done) override;
  void receive_bulk(int peer, uint64_t id, Bytes data, Done done) override;
  void probe(int peer) override;

  // Tells the other hosts that this process is about to end in good order.
  void announce_exit();
  void announce_departure();
  void close();

 private:
  enum class Subject : uint8_t { kMail, kProbe, kFailure, kQuery, kStandings, kDeparture, kExit };
  struct Header {
    Subject subject;
    Cause cause{};
    uint32_t length = 0;
    shm::Envelope envelope{};
  };
  struct Report {
    int rank;
    Standing standing;
  };
  struct Blocked {
    Clock::time_point start;
    shm::Patience patience;
  };

  void notify(int peer, Header header, std::span<const std::byte> payload, Done done = nullptr);
  void notify_all(Header header, std::span<const std::byte> payload);
  void track(Wire::Transfer transfer, Done done);
  void listen();
  void take_notices(int peer);
  void handle(int peer, const Header& header, Bytes payload);
  void watch();
  void report_departed_neighbours();
  void probe_while_held_up();
  uint64_t entered_by_all_neighbours() const;
  void set_blocked(std::optional<Blocked> blocked);
  void note_lost(int peer);
  void flush_notices();
  void hang_up();

  shm::Health& health_;
  const Roster& roster_;
  shm::Postbox& postbox_;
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

}  // namespace myext::net
