#pragma once

#include "algorithms/fabric.h"
#include "transport/network/supervisor.h"

namespace myext {

// Carries this rank's data to and from other hosts, on either engine.
class Network final : public algorithms::Fabric, public p2p::RemoteChannel {
 public:
  // `hosts_meet` says that every collective begins with a round of all hosts.
  Network(ControlBlock& control, p2p::Protocol& protocol, NetworkEngine& engine, bool hosts_meet);
  ~Network() override { supervisor_.close(); }
  Network(const Network&) = delete;
  Network& operator=(const Network&) = delete;

  // Call it once all that sends through this object knows of it.
  void start();
  Supervisor& supervisor() { return supervisor_; }
  // Changes whenever data has moved.
  uint64_t progress() const { return progress_; }

  std::unique_ptr<Batch> begin_batch(Channel channel) override;
  // Call it when a collective has thrown and the group has failed. The engine lets go of its memory.
  void abandon_transfers();

  void post(int peer, const Envelope& envelope, Bytes payload, Done done) override;
  void send_bulk(const Bulk& bulk, Done done) override { move(Way::kSend, bulk, std::move(done)); }
  void receive_bulk(const Bulk& bulk, Done done) override { move(Way::kReceive, bulk, std::move(done)); }
  void probe(int peer) override { supervisor_.probe(peer); }
  bool poll() override { return engine_.poll(); }
  void stand_by() override { engine_.stand_by(); }

 private:
  class EngineBatch;
  using Way = NetworkEngine::Way;
  struct Pending {
    int peer;
    std::shared_ptr<NetworkEngine::Transfer> transfer;
  };
  struct Blocked {
    Clock::time_point start;
    WaitPolicy policy;
  };

  void move(Way way, const Bulk& bulk, Done done);
  void note_progress();
  void wait(const Pending& pending, const WaitPolicy& policy);
  // Throws if the wait is to end.
  void check(const Blocked& blocked);
  void set_blocked(std::optional<Blocked> blocked);
  void check_blocked();

  const Topology& topology_;
  ControlBlock& control_;
  NetworkEngine& engine_;
  std::atomic<uint64_t> progress_{0};
  std::vector<Pending> abandoned_;

  std::mutex mutex_;
  std::optional<Blocked> blocked_;
  Supervisor supervisor_;
};

}  // namespace myext
